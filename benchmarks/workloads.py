"""The models and the batches that the benchmarks train on."""

import random

import torch
import transformers
from torch import Tensor

WORKLOADS = {
    "dense": "Llama, one document",
    "packed": "Llama, packed documents with log-normal lengths",
    "mixed": "Llama, by turns: packed documents, one document, and two padded sequences",
    "shared": "Llama, eight sequences whose first 94% are the same, and not labelled",
    "window": "Gemma 3 layers: five with a window of 1,024 tokens, then one with full attention",
    "frames": "Qwen3-VL, with 90% of the sequence taken by 512-pixel images",
    "video": "Qwen3-VL, the same frames as one video",
}
NEMOTRON_LAYERS = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
# Each has a config's defaults, and these sizes.
MODELS = {
    "qwen3_5": (transformers.Qwen3_5TextConfig, {"num_hidden_layers": 32}),
    "qwen3_moe": (transformers.Qwen3MoeConfig, {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}),
    "gpt_oss": (transformers.GptOssConfig, {"num_hidden_layers": 24, "num_local_experts": 32}),
    "gemma3": (transformers.Gemma3TextConfig, {
        "num_hidden_layers": 48, "hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16,
        "num_key_value_heads": 8, "sliding_window": 1024,
    }),
    "gemma4": (transformers.Gemma4TextConfig, {  # 31B: every sixth layer has full attention, with heads of 512
        "num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32,
        "num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": True, "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }),
    "nemotron_h": (transformers.NemotronHConfig, {
        "num_hidden_layers": len(NEMOTRON_LAYERS), "hidden_size": 2688, "num_key_value_heads": 2, "mamba_num_heads": 64,
        "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    }),
    "deepseek_v32": (transformers.DeepseekV32Config, {"num_hidden_layers": 61}),
    "qwen4": (transformers.Qwen4TextConfig, {"num_hidden_layers": 40}),
}  # fmt: skip
FRAME_PATCHES = 32 * 32
PATCH_VALUES = 3 * 2 * 16 * 16
SIBLINGS = 8
PREFIX_FRACTION = 0.94


def model_config(model: str, layers: int | None = None) -> transformers.PreTrainedConfig:
    kind, sizes = MODELS[model]
    sizes = sizes | {"use_cache": False, "max_position_embeddings": 2**23}
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    if model == "nemotron_h":
        names = {"M": "linear_attention", "E": "moe", "*": "full_attention"}
        sizes["layers_block_type"] = [names[letter] for letter in NEMOTRON_LAYERS[: sizes.pop("num_hidden_layers")]]
    return kind(**sizes)


def make_config(workload: str, layers: int, shrink: int = 1) -> transformers.PreTrainedConfig:
    """`shrink` divides the widths, to try the script without a GPU."""
    text = {
        "hidden_size": 4096 // shrink, "intermediate_size": 14336 // shrink, "head_dim": max(16, 128 // shrink),
        "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": layers, "use_cache": False,
        "max_position_embeddings": 2**23,
    }  # fmt: skip
    if workload == "window":
        return transformers.Gemma3TextConfig(**text, vocab_size=128256, sliding_window=1024)
    if workload not in ("frames", "video"):
        return transformers.LlamaConfig(**text, vocab_size=128256)
    tower = {"out_hidden_size": text["hidden_size"]} | ({"depth": 1} if shrink > 1 else {})
    text |= {"intermediate_size": 12288 // shrink, "head_dim": 128}
    return transformers.Qwen3VLConfig(text_config=text, vision_config=tower)


def batch_length(length: int, least_share: float, step: int) -> int:
    """Draw a step's length, from `least_share` of `length` up to all of it."""
    return round(length * least_share ** random.Random(step).random())


def document_lengths(workload: str, length: int, step: int) -> list[int]:
    """Packed documents have log-normal lengths with a median of about 3,000 tokens, and are new at each step."""
    shape = _shape(workload, step)
    if shape == "padded":
        return [length // 2, length // 3]
    if shape == "shared":
        return [length // SIBLINGS] * SIBLINGS
    if shape != "packed":
        return [length]
    rng = torch.Generator().manual_seed(step)
    sizes = torch.empty(length).log_normal_(8.0, 1.3, generator=rng).clamp(16, length // 2)
    ends = [end for end in sizes.long().cumsum(0).tolist() if end < length]
    return [stop - start for start, stop in zip([0, *ends], [*ends, length], strict=True)]


def _shape(workload: str, step: int) -> str:
    return ("packed", "dense", "padded")[step % 3] if workload == "mixed" else workload


def make_batch(workload: str, config: transformers.PreTrainedConfig, length: int, step: int) -> dict[str, Tensor]:
    ids = torch.randint(10, 100_000, (1, length), generator=torch.Generator().manual_seed(step))
    batch = {"input_ids": ids, "labels": ids.clone()}
    documents = document_lengths(workload, length, step)
    if _shape(workload, step) == "packed":
        batch["position_ids"] = torch.cat([torch.arange(n) for n in documents])[None]
        batch["labels"][batch["position_ids"] == 0] = -100
    if _shape(workload, step) == "padded":
        ids = ids[0, : 2 * documents[0]].view(2, -1)
        mask = torch.arange(documents[0]) < torch.tensor(documents)[:, None]
        batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    if workload == "shared":
        ids = ids[0, : sum(documents)].view(SIBLINGS, -1)
        is_prefix = torch.arange(documents[0]) < PREFIX_FRACTION * documents[0]
        ids = torch.where(is_prefix, ids[:1], ids)
        batch = {"input_ids": ids, "labels": ids.masked_fill(is_prefix, -100)}
    if workload in ("frames", "video"):
        is_video = workload == "video"
        token = config.video_token_id if is_video else config.image_token_id
        span = torch.tensor([config.vision_start_token_id, *[token] * (FRAME_PATCHES // 4), config.vision_end_token_id])
        count = int(0.9 * length) // len(span)
        ids[0, : count * len(span)], batch["labels"][0, : count * len(span)] = span.repeat(count), -100
        batch["mm_token_type_ids"] = (ids == token).int() * (1 + is_video)
        pixels = torch.randn(FRAME_PATCHES, PATCH_VALUES, dtype=torch.bfloat16).repeat(count, 1)
        if is_video:
            batch |= {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([[count, 32, 32]])}
        else:
            batch |= {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 32, 32]] * count)}
    return batch
