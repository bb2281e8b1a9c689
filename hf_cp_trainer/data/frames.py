"""Tensors that stand for a video's frames in a processor, so that the frames are never all held at full size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import hollow_tensor, no_torch_function
from hf_cp_trainer.data.clips import Clip
from hf_cp_trainer.tensors import on_threads

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten.select.int, aten.slice.Tensor, aten.unsqueeze.default, aten.alias.default)


@dataclass
class _Frames:
    """The frames of clips of one size, one clip after the other. The views of a `LazyFrames` share them."""

    clips: list[Clip]
    dtype: torch.dtype
    is_held: bool = False

    @cached_property
    def held(self) -> Tensor:
        self.is_held = True
        return self.map(lambda frame: frame)

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function to each frame as it is decoded, as `[1, 3, height, width]`, and join the results."""
        sample = function(torch.zeros(1, *self.clips[0].shape[1:], dtype=self.dtype))
        counts = [len(clip.indices) for clip in self.clips]
        results = sample.new_empty(sum(counts), *sample.shape[1:])
        for clip, outputs in zip(self.clips, results.split(counts), strict=True):

            def receive(places: list[int], pixels: np.ndarray, outputs: Tensor = outputs) -> None:
                torch.get_num_threads()  # which sets a new thread's count, and so must come before the limit
                with on_threads(1), torch.inference_mode():
                    frame = torch.from_numpy(pixels).permute(2, 0, 1)[None]
                    if self.dtype != torch.uint8:  # bytes give the same in any layout, and are faster in this one
                        frame = frame.to(self.dtype, memory_format=torch.contiguous_format)
                    result = function(frame)[0]
                    for place in places:
                        outputs[place] = result

            clip.read(receive)
        return results


class LazyFrames(Tensor):
    """A clip's frames as `[frames, 3, height, width]`, which are decoded when their values are first needed.

    A processor may take views, stack clips and cast them. If it then resizes, its own operation runs on each frame
    as that is decoded, so the pixels are the processor's. Any other operation gets all the frames at full size.
    """

    frames: _Frames
    view_of_frames: Tensor  # on the meta device: only its shape, strides and offset count
    __torch_function__ = no_torch_function

    @classmethod
    def of(cls, clip: Clip) -> "LazyFrames":
        return cls._over(_Frames([clip], torch.uint8), torch.empty(clip.shape, dtype=torch.uint8, device="meta"))

    @classmethod
    def _over(cls, frames: _Frames, view: Tensor) -> "LazyFrames":
        self = hollow_tensor(cls, view.shape, view.dtype, torch.device("cpu"), strides=view.stride())
        self.frames = frames
        self.view_of_frames = view
        return self

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return _decoded(self).numpy()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *rest = args
        if func in _VIEWS:
            return cls._over(first.frames, func(first.view_of_frames, *rest, **kwargs))
        if func is aten.stack.default and all(map(_is_whole, first)) and rest in ([], [0]):
            frames = _Frames([clip for video in first for clip in video.frames.clips], first[0].dtype)
            return cls._over(frames, torch.stack([video.view_of_frames for video in first]))
        if func is aten._to_copy.default and _is_whole(first) and first.dtype == torch.uint8 and _is_cast(kwargs):
            return cls._over(_Frames(first.frames.clips, kwargs["dtype"]), first.view_of_frames.to(kwargs["dtype"]))
        if "upsample" in func.name() and _is_whole(first) and first.ndim == 4:
            return first.frames.map(lambda frame: func(frame, *rest, **kwargs))
        return func(*_mapped(_decoded, args), **{name: _mapped(_decoded, value) for name, value in kwargs.items()})


class ShapeOnly(Tensor):
    """A tensor with no values, on which a processor shows how many tokens a video takes at almost no cost.

    It lies on the meta device, and moves there the real tensors that it meets. It names the CPU as its device, so
    that a processor takes the path that it would take for real frames.
    """

    device = torch.device("cpu")

    @classmethod
    def of(cls, clip: Clip) -> "ShapeOnly":
        return torch.empty(clip.shape, dtype=torch.uint8, device="meta").as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*_mapped(_on_meta, args), **{name: _mapped(_on_meta, x) for name, x in (kwargs or {}).items()})
        return _mapped(lambda tensor: tensor.as_subclass(cls), result)


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The value with `function` applied to its tensors, also inside lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _on_meta(x: Tensor) -> Tensor:
    return x.as_subclass(Tensor).to("meta")


def _is_whole(x: object) -> bool:
    """Whether it is all of some frames that are not decoded yet, with only their leading axes regrouped."""
    if not isinstance(x, LazyFrames) or x.frames.is_held or not x.is_contiguous():
        return False
    clips = x.frames.clips
    return x.shape[-3:] == clips[0].shape[1:] and x.shape[:-3].numel() == sum(len(clip.indices) for clip in clips)


def _is_cast(options: dict[str, Any]) -> bool:
    """Whether a copy with these options only changes the type."""
    is_on_host = options.get("device") in (None, torch.device("cpu"))
    return "dtype" in options and is_on_host and options.get("memory_format") in (None, torch.preserve_format)


def _decoded(x: Tensor) -> Tensor:
    if not isinstance(x, LazyFrames):
        return x
    view = x.view_of_frames
    return x.frames.held.as_strided(view.shape, view.stride(), view.storage_offset())
