"""How the usual layouts of processor output split into independent items."""

from collections.abc import Callable, Mapping
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.model.families.registry import Items
from hf_cp_trainer.tensors import upload

Arguments = Mapping[str, Any]
Splitter = Callable[[Arguments], Items]


def stacked(*names: str, cost: Callable[[Arguments], Tensor] | None = None, **options: Any) -> Splitter:
    """Each named argument has one entry per item on its first axis."""

    def split(arguments: Arguments) -> Items:
        present = {name: arguments[name] for name in names if arguments.get(name) is not None}
        costs = cost(arguments).tolist() if cost else [1] * len(arguments[names[0]])
        return Items(costs, lambda start, stop: {name: x[start:stop] for name, x in present.items()}, **options)

    return split


def packed(pixels: str, grid: str, *names: str) -> Splitter:
    """All items' patches lie end to end, and each row of `grid` gives one item's extent. `names` are stacked."""

    def split(arguments: Arguments) -> Items:
        costs = arguments[grid].prod(-1).tolist()
        patches, edges = _patches(costs, arguments[pixels], grid)

        def take(start: int, stop: int) -> Arguments:
            by_item = {name: arguments[name][start:stop] for name in (grid, *names)}
            return {pixels: patches[edges[start] : edges[stop]], **by_item}

        return Items(costs, take)

    return split


def packed_frames(pixels: str, grid: str) -> Splitter:
    """As `packed`, with rows of (frames, height, width), for a tower that encodes each frame on its own."""

    def split(arguments: Arguments) -> Items:
        videos = arguments[grid].tolist()
        frames = [(height, width) for count, height, width in videos for _ in range(count)]
        costs = [height * width for height, width in frames]
        patches, edges = _patches(costs, arguments[pixels], grid)

        def take(start: int, stop: int) -> Arguments:
            rows = [(len(list(run)), *size) for size, run in groupby(frames[start:stop])]
            extents = upload(torch.tensor(rows, dtype=arguments[grid].dtype, device="cpu"), arguments[grid].device)
            return {pixels: patches[edges[start] : edges[stop]], grid: extents}

        return Items(costs, take, proportional=True, entries=[count for count, _, _ in videos])

    return split


def _patches(costs: list[int], pixels: Tensor, grid: str) -> tuple[Tensor, list[int]]:
    """Return them end to end, and where each item's begin."""
    if len(pixels) < sum(costs) == pixels.shape[:2].numel() and pixels.ndim > 2:  # a collator stacked the rows' patches
        pixels = pixels.flatten(0, 1)
    if sum(costs) != len(pixels):
        raise ValueError(f"`{grid}` describes {sum(costs)} patches, but there are {len(pixels)}. Check the collator.")
    return pixels, list(accumulate(costs, initial=0))


def images_by_row(arguments: Arguments) -> Items:
    """`[rows, images, ...]`, where an image of zeros is padding."""
    real = arguments["pixel_values"].flatten(0, 1).flatten(1).any(1).nonzero()[:, 0]
    names = [name for name in ("pixel_values", "pixel_attention_mask") if arguments.get(name) is not None]
    return Items([1] * len(real), lambda a, b: {name: arguments[name].flatten(0, 1)[real[a:b]][None] for name in names})


def any_resolution(arguments: Arguments) -> Items:
    """An image is tiled only when it is alone in its row, so an item is all the images of a row."""
    pixels, sizes, counts = arguments["pixel_values"], arguments["image_sizes"], arguments.get("batch_num_images")
    if pixels.ndim != 5:
        return Items([1], lambda *_: {})
    counts = torch.ones(len(sizes), dtype=torch.long) if counts is None else torch.as_tensor(counts)
    counts = counts[counts > 0]
    edges = list(accumulate(counts.tolist(), initial=0))

    def take(start: int, stop: int) -> Arguments:
        images = slice(edges[start], edges[stop])
        return {"pixel_values": pixels[images], "image_sizes": sizes[images], "batch_num_images": counts[start:stop]}

    return Items(counts.tolist(), take)


def frames_as_images(arguments: Arguments) -> Items:
    """All videos' frames are stacked, and `num_frames_per_video` only groups the output."""
    items = stacked("pixel_values_videos", "video_position_ids")(arguments)
    counts = arguments.get("num_frames_per_video")

    def take(start: int, stop: int) -> Arguments:
        return {**items.take(start, stop), "num_frames_per_video": torch.ones(stop - start, dtype=torch.long)}

    return Items(items.costs, take, entries=None if counts is None else counts.tolist())


def stacked_frames(name: str) -> Splitter:
    """`[videos, frames or tubelets, ...]`."""

    def split(arguments: Arguments) -> Items:
        videos = arguments[name]
        frames = [videos.shape[1]] * len(videos) if videos.ndim == 5 else [1]
        return Items([1] * sum(frames), lambda a, b: {name: videos.flatten(0, 1)[None, a:b]}, entries=frames)

    return split
