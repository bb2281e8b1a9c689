"""Small random checkpoints with the files and keys of published ones."""

import json

import nemotron_omni
import tiny
import torch
from safetensors.torch import load_file, save_file
from zoo import FAMILIES

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _save(model, folder, change, **config):
    """Save the model with the tensors that `change` makes of its file's."""
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **config)
    return model


# Each function writes a checkpoint, and returns the model that it should load as.


def head_stored_twice(folder):
    """As Qwen3-0.6B's."""
    model = FAMILIES["llama"].build(tie_word_embeddings=True)
    return _save(model, folder, lambda x: x | {"lm_head.weight": x["model.embed_tokens.weight"].clone()})


def fp8(folder):
    """As Qwen3-8B-FP8's: each block of a linear layer's weight has a scale."""
    model, stored = FAMILIES["llama"].build(), {}
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):
            scales = 2.0 ** torch.randint(-9, -6, (layer.out_features // 16, layer.in_features // 16))
            each = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
            values = (layer.weight.data / each).to(torch.float8_e4m3fn)
            layer.weight.data = values.float() * each
            stored |= {f"{name}.weight": values, f"{name}.weight_scale_inv": scales}
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    return _save(model, folder, lambda x: x | stored, quantization_config=settings)


def mxfp4(folder):
    """As gpt-oss's: the experts' values take four bits, and each 32 of them share a power of two."""
    model, stored = FAMILIES["gpt_oss"].build(), {}
    stacked = {name: x for name, x in model.named_parameters() if name.endswith(("gate_up_proj", "down_proj"))}
    for name, weight in stacked.items():
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        weight.data = (FP4_VALUES[codes] / 64).flatten(2).mT.contiguous()
        stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        stored[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 6, dtype=torch.uint8)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": plain}

    def change(tensors):
        return {name: x for name, x in tensors.items() if name not in stacked} | stored

    return _save(model, folder, change, quantization_config=settings)


def own_code(folder):
    """A model type that only the checkpoint's Python files define."""
    model = _save(
        FAMILIES["llama"].build(), folder, dict, model_type="mine",
        auto_map={"AutoConfig": "mine.MineConfig", "AutoModelForCausalLM": "mine.MineForCausalLM"},
    )  # fmt: skip
    (folder / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class MineConfig(LlamaConfig):\n    model_type = 'mine'\n"
        "class MineForCausalLM(LlamaForCausalLM):\n    config_class = MineConfig\n"
    )
    return model


def nemotron_3_nano_omni(folder):
    """Its files name Python code that is not here, so nothing can have run that."""
    model, processor = nemotron_omni.make_tiny()
    model.save_pretrained(folder)
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    own, name = model.config, "NemotronH_Nano_Omni_Reasoning_V3"
    colours = {"norm_mean": [0.5] * 3, "norm_std": [0.25] * 3}
    sizes = ("hidden_size", "num_attention_heads", "num_hidden_layers")
    text = {key: x for key, x in own.text_config.to_diff_dict().items() if key != "layers_block_type"}
    sound = (*sizes, "intermediate_size", "num_mel_bins", "subsampling_conv_channels", "projection_hidden_size")
    config = colours | {
        "model_type": name, "architectures": [name], "torch_dtype": "bfloat16",
        "auto_map": {"AutoConfig": f"configuration.{name}_Config", "AutoModelForCausalLM": f"modeling.{name}"},
        "max_sequence_length": 131072, "force_image_size": 512, "patch_size": 16, "downsample_ratio": 0.5,
        "use_thumbnail": True, "ps_version": "v2", "template": "n5h_5p5_nanov2", "image_tag_type": "internvl",
        "vit_hidden_size": 64, "projector_hidden_size": 48, "video_pruning_rate": 0.7, "video_temporal_patch_size": 2,
        "img_context_token": "<image>", "img_context_token_id": own.image_token_id,
        "video_context_token": "<video>", "video_context_token_id": 131081,
        "sound_context_token": "<so_embedding>", "sound_context_token_id": own.audio_token_id,
        "llm_config": text | {
            "hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "time_step_limit": [0.0, 1e30],
            "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
        },
        "vision_config": {key: getattr(own.vision_config, key) for key in (*sizes, "max_img_size")} | {
            "architectures": ["RADIOModel"], "auto_map": {"AutoConfig": "nvidia/C-RADIOv4-H--hf_model.RADIOConfig"},
            "version": "c-radio_v4-h", "args": {"model": "vit_huge_patch16_224", "register_multiple": 10},
            "patch_size": 16, "preferred_resolution": [768, 768], "separate_video_embedder": True,
            "video_target_num_patches": 16, "video_maintain_aspect_ratio": True, "video_temporal_patch_size": 2,
        },
        "sound_config": {key: getattr(own.audio_config, key) for key in sound} | {
            "model_type": "parakeet", "projection_bias": False, "sampling_rate": 16000,
        },
    }  # fmt: skip
    images = colours | {
        "image_processor_type": f"{name}ImageProcessor", "patch_size": 16, "downsample_ratio": 0.5,
        "auto_map": {"AutoProcessor": f"processing.{name}Processor"},
        "min_num_patches": 16, "max_num_patches": 64, "max_model_len": 16384,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return model
