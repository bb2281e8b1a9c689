"""LoRA-tune Nemotron-Omni, a hybrid of Mamba2, attention and experts that takes images, video and audio.

    accelerate launch --config_file accelerate_configs/nemotron_omni_gpu_8.yaml examples/nemotron_omni.py \
        --dataset rows.jsonl --bf16

`Pretrained` reads the published files with transformers' own classes, so no remote code runs. `--tiny` runs the same
script on a small random model:

    accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/nemotron_omni.py --tiny

It takes the options of train.py.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import tokenizers
import train
import transformers

from hf_cp_trainer import Pretrained

MODEL = "nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16"
# Attention, Mamba2's input and the shared experts. The towers and the routed experts stay frozen.
TARGETS = r"language_model\..*\.(q_proj|k_proj|v_proj|o_proj|in_proj|up_proj|down_proj)"
TINY_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<so_embedding>' if p.type == 'audio' else '<' + p.type + '>' }}"
    "{% endfor %}<end>{% endfor %}"
)


@dataclass
class Options(train.Options):
    model: str = field(default=MODEL, metadata={"help": "A hub name or a folder."})
    tiny: bool = field(default=False, metadata={"help": "Use a small random model, which needs no download."})


def load(options: Options, args: transformers.TrainingArguments) -> tuple[Any, Any]:
    source = Pretrained(options.model)
    model = source.model(dtype="bfloat16" if args.bf16 else "float32", device_map=train.device_map(args))
    return model, source.processor(**json.loads(options.processor_options or "{}"))


def make_tiny() -> tuple[Any, Any]:
    """Return a model with each kind of layer and tower that the real one has, and a processor that reads bytes."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.add_special_tokens("<turn> <end> <image> <video> <img> </img> <so_embedding> <so_start> <so_end>".split())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")
    colours = {"norm_mean": [0.5] * 3, "norm_std": [0.25] * 3}
    processor = transformers.NemotronH_Omni_Reasoning_V3Processor(
        transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=16, max_num_patches=64),
        transformers.NemotronH_Omni_Reasoning_V3VideoProcessor(video_target_num_patches=16, **colours),
        tokenizer,
        transformers.ParakeetFeatureExtractor(feature_size=16),
        TINY_TEMPLATE,
    )
    widths = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    text = widths | {
        "num_hidden_layers": 4, "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 16, "mamba_num_heads": 8,
        "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16, "n_routed_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32,
    }  # fmt: skip
    audio = {"num_mel_bins": 16, "subsampling_conv_channels": 8, "projection_hidden_size": 48, "projection_bias": False}
    config = transformers.NemotronH_Omni_Reasoning_V3_Config(
        text_config=text,
        vision_config=widths | {"model_type": "radio", "max_img_size": 256, "video_temporal_patch_size": 2},
        audio_config=widths | audio,
        vision_hidden_size=64,
        projector_hidden_size=48,
        **{f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in ("image", "video", "audio")},
    )
    transformers.set_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config), processor


if __name__ == "__main__":
    options, args = train.parse(Options, output_dir="outputs/nemotron_omni", activation_checkpointing=True)
    options.lora_target_modules = options.lora_target_modules or TARGETS
    rows = train.read_rows(options)
    train.fine_tune(*(make_tiny() if options.tiny else load(options, args)), rows, options, args)
