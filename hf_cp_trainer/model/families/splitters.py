"""Splitters for the layouts in which processors usually give media.

A splitter takes the arguments of a call of a tower, and returns them as `Items`. Some of the functions here are
splitters, and the others make one from the names of the arguments.
"""

from collections.abc import Callable
from itertools import accumulate, groupby

import torch
from torch import Tensor

from hf_cp_trainer.model.families.registry import Arguments, Items, Splitter
from hf_cp_trainer.tensors import upload


def stacked(
    *names: str, cost: Callable[[Arguments], Tensor] | None = None, outputs: tuple[str, ...] = Items.outputs
) -> Splitter:
    """Return the splitter for arguments that have an entry for each item on their first axis.

    Args:
        names: Those arguments. All but the first may be missing.
        cost: Returns each item's cost from the arguments. By default the costs are equal.
        outputs: The fields of the tower's output that the model reads.
    """

    def split(arguments: Arguments) -> Items:
        given = {name: arguments[name] for name in names if arguments.get(name) is not None}
        costs = cost(arguments).tolist() if cost else [1] * len(arguments[names[0]])

        def take(start: int, stop: int) -> Arguments:
            return {name: x[start:stop] for name, x in given.items()}

        return Items(costs, take, outputs=outputs)

    return split


def packed(pixels_name: str, grid_name: str, *stacked_names: str) -> Splitter:
    """Return the splitter for items whose patches are concatenated.

    Args:
        pixels_name: The argument with the `[patches, ...]` of all items.
        grid_name: The argument with each item's size in patches: `[items, 2]`, or `[items, 3]` with the frames first.
        stacked_names: Other arguments with an entry for each item.
    """

    def split(arguments: Arguments) -> Items:
        patch_counts = arguments[grid_name].prod(-1).tolist()
        patches = _flatten_patches(arguments[pixels_name], sum(patch_counts), grid_name)
        offsets = list(accumulate(patch_counts, initial=0))

        def take(start: int, stop: int) -> Arguments:
            by_item = {name: arguments[name][start:stop] for name in (grid_name, *stacked_names)}
            return {pixels_name: patches[offsets[start] : offsets[stop]], **by_item}

        return Items(patch_counts, take)

    return split


def packed_frames(pixels_name: str, grid_name: str) -> Splitter:
    """Return the splitter for videos whose patches are concatenated, for a tower that encodes each frame alone.

    Args:
        pixels_name: The argument with the `[patches, ...]` of all videos.
        grid_name: The argument with `[videos, 3]`: each video's frames, height and width.
    """

    def split(arguments: Arguments) -> Items:
        grid = arguments[grid_name]
        videos = grid.tolist()
        frame_sizes = [(height, width) for num_frames, height, width in videos for _ in range(num_frames)]
        patch_counts = [height * width for height, width in frame_sizes]
        patches = _flatten_patches(arguments[pixels_name], sum(patch_counts), grid_name)
        offsets = list(accumulate(patch_counts, initial=0))

        def take(start: int, stop: int) -> Arguments:
            # The tower sees consecutive frames of one size as one video.
            clips = [(len(list(frames)), *size) for size, frames in groupby(frame_sizes[start:stop])]
            clip_grid = upload(torch.tensor(clips, dtype=grid.dtype, device="cpu"), grid.device)
            return {pixels_name: patches[offsets[start] : offsets[stop]], grid_name: clip_grid}

        return Items(patch_counts, take, proportional=True, entries=[num_frames for num_frames, _, _ in videos])

    return split


def _flatten_patches(pixels: Tensor, num_patches: int, grid_name: str) -> Tensor:
    """Return the pixels as `[num_patches, ...]`. Raise if they are not as many as the grid describes."""
    is_stacked_by_example = len(pixels) < num_patches == pixels.shape[:2].numel() and pixels.ndim > 2
    if is_stacked_by_example:  # as some collators do
        pixels = pixels.flatten(0, 1)
    if len(pixels) != num_patches:
        raise ValueError(
            f"`{grid_name}` describes {num_patches} patches, but there are {len(pixels)}. Check the collator."
        )
    return pixels


def stacked_frames(name: str) -> Splitter:
    """Return the splitter for an argument `[videos, frames, channels, height, width]`, whose frames are the items.

    A frame may be a tubelet of several. An argument with another number of axes is one item.
    """

    def split(arguments: Arguments) -> Items:
        videos = arguments[name]
        frame_counts = [videos.shape[1]] * len(videos) if videos.ndim == 5 else [1]

        def take(start: int, stop: int) -> Arguments:
            return {name: videos.flatten(0, 1)[None, start:stop]}

        return Items([1] * sum(frame_counts), take, entries=frame_counts)

    return split


def padded_images(arguments: Arguments) -> Items:
    """Split `pixel_values` of `[batch, images, ...]` into its images. An image of zeros is padding, and no item."""
    is_image = arguments["pixel_values"].flatten(0, 1).flatten(1).any(1)
    images = is_image.nonzero()[:, 0]
    names = [name for name in ("pixel_values", "pixel_attention_mask") if arguments.get(name) is not None]

    def take(start: int, stop: int) -> Arguments:
        return {name: arguments[name].flatten(0, 1)[images[start:stop]][None] for name in names}

    return Items([1] * len(images), take)


def any_resolution(arguments: Arguments) -> Items:
    """Split LLaVA-OneVision's images. An item is all those of one example, since only a lone image is tiled."""
    pixels = arguments["pixel_values"]
    sizes = arguments["image_sizes"]
    if pixels.ndim != 5:
        return Items([1], lambda start, stop: {})
    given_counts = arguments.get("batch_num_images")
    image_counts = torch.ones(len(sizes), dtype=torch.long) if given_counts is None else torch.as_tensor(given_counts)
    image_counts = image_counts[image_counts > 0]
    offsets = list(accumulate(image_counts.tolist(), initial=0))

    def take(start: int, stop: int) -> Arguments:
        images = slice(offsets[start], offsets[stop])
        return {
            "pixel_values": pixels[images],
            "image_sizes": sizes[images],
            "batch_num_images": image_counts[start:stop],
        }

    return Items(image_counts.tolist(), take)


def frames_as_images(arguments: Arguments) -> Items:
    """Split Gemma 4's videos into frames. All frames are stacked, and `num_frames_per_video` only groups the output."""
    frames = stacked("pixel_values_videos", "video_position_ids")(arguments)
    frame_counts = arguments.get("num_frames_per_video")

    def take(start: int, stop: int) -> Arguments:
        return {**frames.take(start, stop), "num_frames_per_video": torch.ones(stop - start, dtype=torch.long)}

    return Items(frames.costs, take, entries=None if frame_counts is None else frame_counts.tolist())
