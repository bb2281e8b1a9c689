"""Random media in each of the layouts that processors give. `samples.py` tries them on a model in this order.

Each candidate has two items, one for each example of the sample, and its first key is the pixels or the audio.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from hf_cp_trainer.plan.batch import Inputs


class VisionSizes(NamedTuple):
    """The sizes that a vision tower's config gives its input."""

    patch: int  # the side of a patch, in pixels
    frames: int  # in a patch
    side: int  # of an image, in pixels

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "VisionSizes":
        """Read them from a multimodal model's config. Those that it lacks get usual values."""
        tower = config.vision_config
        return cls(
            patch=_first_side(first_attribute(tower, "model_patch_size", "patch_size") or 16),
            frames=first_attribute(tower, "temporal_patch_size", "patch_temporal") or 1,
            side=_first_side(first_attribute(tower, "image_size") or 224),
        )


def first_attribute(owner: object, *names: str) -> Any:
    """Return the first of these attributes that exists and is not `None`. Models name the same thing differently."""
    for name in names:
        value = getattr(owner, name, None)
        if value is not None:
            return value
    return None


def _first_side(size: int | list[int] | tuple[int, ...]) -> int:
    return size[0] if isinstance(size, list | tuple) else size


def candidate_images(config: PreTrainedConfig) -> Iterator[Inputs]:
    """Yield two images in each known layout."""
    patch, _, side = VisionSizes.of(config)
    patch_values = 3 * patch**2

    # All images' patches, concatenated
    yield from _concatenated_patches(config, "pixel_values", "image_grid_thw")
    patches = torch.randn(2 * 24, patch_values)
    grid = torch.tensor([[1, 4, 6]] * 2)
    yield {"pixel_values": patches, "image_grid_hw": grid[:, 1:]}
    yield {"pixel_values": patches, "image_grid_thw": grid, "image_merge_sizes": torch.tensor([2, 2])}
    yield {"pixel_values": torch.randn(1, 3, patch, 2 * 96 * patch), "target_sizes": torch.tensor([[8, 12]] * 2)}

    # One crop for each image, of which 20 patches are pooled into 5 tokens
    patches_per_side = side // patch
    crops = {
        "pixel_values": torch.randn(2, patches_per_side**2, patch_values),
        "image_token_pooling": torch.arange(20).view(5, 4).repeat(2, 1),
        "image_grids": torch.tensor([[1, 1, 2, 2]] * 2),
        "image_num_crops": torch.tensor([1, 1]),
    }
    yield crops
    yield crops | {"image_position_ids": _patch_positions(patches_per_side)}

    # Each image's patches, stacked
    yield {"pixel_values": torch.rand(2, 36, patch_values), "image_position_ids": _patch_positions(6)}
    yield {
        "pixel_values": torch.randn(2, 24, patch_values),
        "spatial_shapes": torch.tensor([[4, 6]] * 2),
        "pixel_attention_mask": torch.ones(2, 24, dtype=torch.long),
    }

    # Plain images. A small one is faster, if the tower takes it.
    for size in (min(side, 12 * patch), side):
        pixels = torch.randn(2, 3, size, size)
        yield {"pixel_values": pixels[:, None], "pixel_attention_mask": torch.ones(2, 1, size, size, dtype=torch.bool)}
        yield {"pixel_values": pixels[:, None], "pixel_attention_mask": torch.ones(2, 1, dtype=torch.bool)}
        yield {"pixel_values": pixels, "image_sizes": torch.tensor([[size, size]] * 2)}
        yield {"pixel_values": pixels}

    # An overview and tiles for each image
    if resolutions := getattr(config, "image_grid_pinpoints", None):
        height, width = min(resolutions, key=sum)
        tiles = torch.randn(2, 1 + height * width // side**2, 3, side, side)
        yield {"pixel_values": tiles, "image_sizes": torch.tensor([[height, width]] * 2)}


def candidate_videos(config: PreTrainedConfig) -> Iterator[Inputs]:
    """Yield two videos in each known layout."""
    yield from _concatenated_patches(config, "pixel_values_videos", "video_grid_thw")


def candidate_audio(config: PreTrainedConfig) -> Iterator[Inputs]:
    """Yield two audio clips in each known layout: waveforms, and then spectrograms."""
    for shape in ((2, 6400), (2, 1, 6400)):
        yield {"input_values": torch.randn(shape), "padding_mask": torch.ones(2, 6400, dtype=torch.bool)}
    tower = first_attribute(config, "audio_config", "encoder_config")
    num_bins = first_attribute(tower, "num_mel_bins", "input_feat_size", "feature_size", "input_dim") or 128
    whisper_frames = 2 * (first_attribute(tower, "max_source_positions") or 1500)  # it takes no other length
    for num_frames in (64, 100, whisper_frames):
        frames_first = torch.randn(2, num_frames, num_bins)
        mask = torch.ones(2, num_frames, dtype=torch.bool)
        for features in (frames_first, frames_first.mT.contiguous()):
            yield {"input_features": features, "input_features_mask": mask}
            yield {"input_features": features, "feature_attention_mask": mask.int()}
            yield {"input_features": features}


def _concatenated_patches(config: PreTrainedConfig, pixels_key: str, grid_key: str) -> Iterator[Inputs]:
    """Yield two items of 4 by 6 patches, with flat patches and then with square ones."""
    patch, frames, _ = VisionSizes.of(config)
    for patch_shape in ((3 * frames * patch**2,), (3, patch, patch)):
        yield {pixels_key: torch.randn(2 * 24, *patch_shape), grid_key: torch.tensor([[1, 4, 6]] * 2)}


def _patch_positions(patches_per_side: int) -> torch.Tensor:
    """Return `[2, patches, 2]`: the coordinates of each patch of two square images."""
    coordinates = torch.arange(patches_per_side)
    return torch.cartesian_prod(coordinates, coordinates).expand(2, -1, -1)
