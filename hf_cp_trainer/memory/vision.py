"""Estimating the memory that a vision tower takes on each rank, from its config alone."""

from typing import NamedTuple

from transformers import PreTrainedConfig

from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.model.parts import ModelParts

ITEMSIZE = 2  # bf16


class VisionBytes(NamedTuple):
    """A vision tower's part of a step's memory.

    Args:
        chunk: The pixels and the tower's checkpoints, for one chunk of patches.
        kept: What of that stays allocated while the decoder runs. It is all if there is one chunk, and else nothing.
        features: The features of this rank's tokens, or their gradients.
    """

    chunk: float = 0
    kept: float = 0
    features: float = 0


def vision_bytes(parts: ModelParts, image_tokens: float, cp: int) -> VisionBytes:
    """Estimate the tower's memory for a batch in which that many tokens come from images."""
    config = parts.outer.config
    vision = getattr(config, "vision_config", None)
    if vision is None:
        return VisionBytes()
    patch_size = _first_number(vision, "patch_size") or 16
    hidden_size = _first_number(vision, "embed_dim", "hidden_size") or 1024
    num_layers = _first_number(vision, "depth", "num_hidden_layers") or 24
    pixel_values_per_patch = 3 * patch_size**2 * (_first_number(vision, "temporal_patch_size") or 1)

    local_patches = image_tokens * _merge_size(config, patch_size) ** 2 / cp
    chunk_patches = min(local_patches, Thresholds.tower_chunk_values / pixel_values_per_patch)
    chunk = ITEMSIZE * chunk_patches * (pixel_values_per_patch + hidden_size * num_layers)
    is_one_chunk = chunk_patches == local_patches

    features_per_token = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
    features = ITEMSIZE * image_tokens / cp * parts.width * features_per_token
    return VisionBytes(chunk, chunk if is_one_chunk else 0, features)


def _merge_size(config: PreTrainedConfig, patch_size: float) -> float:
    """Return the side of the square of patches that becomes one token. Model families state it in different ways."""
    vision = config.vision_config
    if size := _first_number(vision, "spatial_merge_size", "pooling_kernel_size"):
        return size
    if size := _first_number(config, "scale_factor", "spatial_merge_size"):
        return size
    tokens_per_image = _first_number(config, "mm_tokens_per_image", "image_seq_length")
    image_size = _first_number(vision, "image_size")
    if tokens_per_image and image_size:
        tokens_per_side: float = tokens_per_image**0.5
        return image_size / patch_size / tokens_per_side
    return 1 / (_first_number(config, "downsample_ratio") or 1)


def _first_number(config: PreTrainedConfig, *names: str) -> float | None:
    """Return the first of these attributes that is a number."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, int | float):
            return value
    return None
