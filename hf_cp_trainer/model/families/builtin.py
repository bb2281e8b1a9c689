"""The families of transformers that need a description."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.model.families.registry import Family, register_family
from hf_cp_trainer.model.families.splitters import (
    any_resolution,
    frames_as_images,
    images_by_row,
    packed,
    packed_frames,
    stacked,
    stacked_frames,
)

IMAGE, VIDEO, AUDIO = "get_image_features", "get_video_features", "get_audio_features"


def _phi4_embed(decoder: Any, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    media = {name: value for name, value in arguments.items() if name.startswith(("image_", "audio_"))}
    rest = {name: value for name, value in arguments.items() if name not in media}
    if (ids := rest.pop("input_ids", None)) is not None:
        rest["inputs_embeds"] = decoder.embed_tokens_extend(ids, decoder.embed_tokens(ids), **media)
    return rest


def _llama4_temperature(attention: Any, numbers: Tensor) -> Tensor | None:
    if not attention.attn_temperature_tuning or attention.use_rope:
        return None
    return torch.log1p(torch.floor((numbers.float() + 1) / attention.floor_scale)) * attention.attn_scale + 1


def _inkling_temperature(attention: Any, numbers: Tensor) -> Tensor | None:
    config = attention.config
    if attention.is_sliding or config.log_scaling_n_floor is None:
        return None
    return ((numbers.float() + 1) / config.log_scaling_n_floor).clamp(min=1).log() * config.log_scaling_alpha + 1


def _zaya_halo(module: Any) -> int:
    """Its projection has two convolutions in a row, and shifts half of the values by one token."""
    return max(1, module.conv_kernel_size) if hasattr(module, "conv_qk_grouped") else 0


def _ngram_halo(module: Any) -> int:
    return module.context_len if hasattr(module, "ngram_embedding") else 0


def _dynamic_convolution_halo(module: Any) -> int:
    return module.conv_kernel_size - 1 if hasattr(module, "static_weight") else 0


_QWEN = {
    IMAGE: packed_frames("pixel_values", "image_grid_thw"),
    VIDEO: packed_frames("pixel_values_videos", "video_grid_thw"),
}
_OMNI_AUDIO = stacked(
    "input_features", "feature_attention_mask", "audio_feature_lengths",
    cost=lambda arguments: arguments["feature_attention_mask"].sum(1), outputs=("last_hidden_state",),
)  # fmt: skip
_PIXTRAL = stacked(
    "pixel_values", "image_sizes", cost=lambda arguments: torch.as_tensor(arguments["image_sizes"]).prod(1)
)
_GEMMA4 = {
    IMAGE: stacked("pixel_values", "image_position_ids"),
    VIDEO: frames_as_images,
    AUDIO: stacked("input_features", "input_features_mask", outputs=("pooler_output", "attention_mask")),
}
_KIMI = {IMAGE: packed("pixel_values", "image_grid_thw"), VIDEO: packed("pixel_values_videos", "video_grid_thw")}

for _names, _family in {
    "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp": Family(towers=_QWEN),
    "qwen2_5_omni_thinker": Family(towers=_QWEN | {AUDIO: _OMNI_AUDIO}),
    "llava gemma3 internvl": Family(towers={IMAGE: stacked("pixel_values", "image_sizes")}),
    "llava_onevision": Family(towers={IMAGE: any_resolution}),
    "smolvlm idefics3": Family(towers={IMAGE: images_by_row}),
    "mistral3": Family(towers={IMAGE: _PIXTRAL}),
    "gemma4": Family(towers=_GEMMA4),
    "kimi_k25": Family(towers=_KIMI),  # its frames are pooled over time, so a video is one item
    "nemotron_h_omni": Family(
        towers={IMAGE: packed("pixel_values", "image_grid_hw"), VIDEO: stacked_frames("pixel_values_videos")}
    ),
    "phi4_multimodal": Family(embed=_phi4_embed),
    "llama4_text": Family(query_scale=_llama4_temperature),
    "inkling_text": Family(query_scale=_inkling_temperature),
    "inkling2_text inkling2_loop_text": Family(halo=_dynamic_convolution_halo),
    "qwen4_moe_text qwen4_exp_text": Family(halo=_ngram_halo),
    "zaya": Family(halo=_zaya_halo),
    "qwen2_audio": Family(inline_loss=True),
}.items():
    for _name in _names.split():
        register_family(_name, _family)
