"""The families of transformers' models that need a description. Importing this module registers them.

The functions here read the attributes of one model's modules, which no type describes.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.model.families.registry import Arguments, Family, register_family
from hf_cp_trainer.model.families.splitters import (
    any_resolution,
    frames_as_images,
    packed,
    packed_frames,
    padded_images,
    stacked,
    stacked_frames,
)

IMAGE = "get_image_features"
VIDEO = "get_video_features"
AUDIO = "get_audio_features"


def _register(model_types: Iterable[str], family: Family) -> None:
    for model_type in model_types:
        register_family(model_type, family)


# Towers whose work the ranks share


def _count_audio_frames(arguments: Arguments) -> Tensor:
    return arguments["feature_attention_mask"].sum(1)


def _count_pixels(arguments: Arguments) -> Tensor:
    return torch.as_tensor(arguments["image_sizes"]).prod(1)


_QWEN_VISION = {
    IMAGE: packed_frames("pixel_values", "image_grid_thw"),
    VIDEO: packed_frames("pixel_values_videos", "video_grid_thw"),
}
_QWEN_OMNI_AUDIO = stacked(
    "input_features",
    "feature_attention_mask",
    "audio_feature_lengths",
    cost=_count_audio_frames,
    outputs=("last_hidden_state",),
)
_GEMMA4 = {
    IMAGE: stacked("pixel_values", "image_position_ids"),
    VIDEO: frames_as_images,
    AUDIO: stacked("input_features", "input_features_mask", outputs=("pooler_output", "attention_mask")),
}
_KIMI = {
    IMAGE: packed("pixel_values", "image_grid_thw"),
    VIDEO: packed("pixel_values_videos", "video_grid_thw"),  # its frames are pooled over time, so a video is one item
}
_NEMOTRON_OMNI = {
    IMAGE: packed("pixel_values", "image_grid_hw"),
    VIDEO: stacked_frames("pixel_values_videos"),
}

_register(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], Family(towers=_QWEN_VISION))
_register(["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"], Family(towers=_QWEN_VISION))
_register(["qwen2_5_omni_thinker"], Family(towers=_QWEN_VISION | {AUDIO: _QWEN_OMNI_AUDIO}))
_register(["llava", "gemma3", "internvl"], Family(towers={IMAGE: stacked("pixel_values", "image_sizes")}))
_register(["llava_onevision"], Family(towers={IMAGE: any_resolution}))
_register(["smolvlm", "idefics3"], Family(towers={IMAGE: padded_images}))
_register(["mistral3"], Family(towers={IMAGE: stacked("pixel_values", "image_sizes", cost=_count_pixels)}))
_register(["gemma4"], Family(towers=_GEMMA4))
_register(["kimi_k25"], Family(towers=_KIMI))
_register(["nemotron_h_omni"], Family(towers=_NEMOTRON_OMNI))


# Decoders that merge media themselves


def _phi4_embed(decoder: Any, arguments: Arguments) -> Arguments:
    """Replace `input_ids` and the media with the merged `inputs_embeds`."""
    media = {name: value for name, value in arguments.items() if name.startswith(("image_", "audio_"))}
    others = {name: value for name, value in arguments.items() if name not in media}
    input_ids = others.pop("input_ids", None)
    if input_ids is not None:
        others["inputs_embeds"] = decoder.embed_tokens_extend(input_ids, decoder.embed_tokens(input_ids), **media)
    return others


_register(["phi4_multimodal"], Family(embed=_phi4_embed))


# Attention that scales each query by its token's index


def _llama4_temperature(attention: Any, indices: Tensor) -> Tensor | None:
    """Return the temperature of Llama 4's layers without RoPE."""
    if not attention.attn_temperature_tuning or attention.use_rope:
        return None
    steps = torch.floor((indices.float() + 1) / attention.floor_scale)
    return torch.log1p(steps) * attention.attn_scale + 1


def _inkling_temperature(attention: Any, indices: Tensor) -> Tensor | None:
    """Return the temperature of Inkling's layers with full attention."""
    config = attention.config
    if attention.is_sliding or config.log_scaling_n_floor is None:
        return None
    ratios = ((indices.float() + 1) / config.log_scaling_n_floor).clamp(min=1)
    return ratios.log() * config.log_scaling_alpha + 1


_register(["llama4_text"], Family(query_scale=_llama4_temperature))
_register(["inkling_text"], Family(query_scale=_inkling_temperature))


# Modules that read a few earlier tokens


def _dynamic_convolution_halo(module: Any) -> int:
    return module.conv_kernel_size - 1 if hasattr(module, "static_weight") else 0


def _ngram_embedding_halo(module: Any) -> int:
    return module.context_len if hasattr(module, "ngram_embedding") else 0


def _zaya_halo(module: Any) -> int:
    """Return the halo of Zaya's projection, which chains two convolutions and shifts half of the values by a token."""
    return max(1, module.conv_kernel_size) if hasattr(module, "conv_qk_grouped") else 0


_register(["inkling2_text", "inkling2_loop_text"], Family(halo=_dynamic_convolution_halo))
_register(["qwen4_moe_text", "qwen4_exp_text"], Family(halo=_ngram_embedding_halo))
_register(["zaya"], Family(halo=_zaya_halo))


# Models that compute their cross-entropy themselves

_register(["qwen2_audio"], Family(inline_loss=True))
