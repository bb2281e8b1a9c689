"""Choosing a video's frames, and keeping it within a budget of tokens.

A choice is made through the video processor's own settings wherever those can express it. It is then saved with the
model, and inference samples as training did. Processors read their settings in different ways, so each way is tried.
"""

import copy
import math
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import ProcessorMixin
from transformers.video_processing_utils import VideoProcessorMixin
from transformers.video_utils import VideoMetadata

from hf_cp_trainer.data.clips import DEFAULT_FPS, Clip, FrameList
from hf_cp_trainer.data.conversation import Part
from hf_cp_trainer.data.processing import ProcessorCall, media_token_ids

MAX_DEFAULT_FRAMES = 768  # for a processor that has no rule
_TRIAL_FRAMES = 24
_EVERY_FRAME = 1000  # a rate for processors that need one beside their count of frames


@dataclass(frozen=True)
class _Rule:
    """A count of frames or a rate. With neither, the processor's settings stay as they are.

    Attributes:
        video_processor: With the settings for that, if `is_own`.
        is_own: Whether the processor's `sample_frames` follows the rule. Otherwise frames are evenly spaced.
    """

    video_processor: VideoProcessorMixin
    frames: int | None = None
    fps: float | None = None
    is_own: bool = True

    @classmethod
    def of(cls, video_processor: VideoProcessorMixin, frames: int | None, fps: float | None) -> "_Rule":
        """Find the settings by which the processor follows the count or the rate, by trying them."""
        ways: list[dict[str, float | None]]
        if frames:
            ways = [{"num_frames": frames, "fps": None}, {"num_frames": frames, "fps": _EVERY_FRAME}]
            trial = _metadata(seconds=frames / 3 + 1, fps=30)
        else:
            assert fps
            ways = [{"fps": fps, "num_frames": None}, {"fps": fps}]
            trial = _metadata(seconds=_TRIAL_FRAMES / fps, fps=15 * fps)
        for settings in ways:
            changed = _changed(video_processor, do_sample_frames=True, **settings)
            if abs(len(_sample(changed, trial)) - (frames or _TRIAL_FRAMES)) <= 1:  # some round to pairs of frames
                return cls(changed, frames, fps)
        return cls(video_processor, frames, fps, is_own=False)

    def indices(self, metadata: VideoMetadata) -> list[int]:
        """Return the frames to take of such a video."""
        total = metadata.total_num_frames
        if self.is_own and (indices := _sample(self.video_processor, metadata)):
            if self.frames is None or len(indices) == self.frames <= total:
                return indices
        if self.frames or self.fps:
            return _evenly_spaced(total, self.frames or int(metadata.duration * self.fps))
        return _evenly_spaced(total, MAX_DEFAULT_FRAMES)  # the video is too short for the processor's own rule


class VideoSampler:
    """Chooses the frames of each video for a processor.

    Args:
        processor: The model's. It is not changed.
        frames: How many frames to take, if not the processor's own choice.
        fps: How many to take for each second, instead.
        tokens: The most tokens for a video. Frames get smaller if the processor can do that, and otherwise fewer.

    Attributes:
        processor: A copy that holds these settings, or the processor itself if they change nothing.
    """

    def __init__(self, processor: ProcessorMixin, frames: int | None, fps: float | None, tokens: int | None) -> None:
        if frames and fps:
            raise ValueError("`--video_frames` and `--video_fps` both choose a video's frames. Give one of them.")
        if fps is not None and not 0 < fps < math.inf:
            raise ValueError(f"`--video_fps` is {fps}. Give a positive number.")
        self._tokens = tokens
        if getattr(processor.video_processor, "cap_pixels_per_frame", False) is None:  # a default that is to change
            uncapped = _changed(processor.video_processor, cap_pixels_per_frame=False)
            processor = _with_video_processor(processor, uncapped)
        if tokens:
            processor = _with_budget(processor, tokens)
        self._unsampled = processor.video_processor
        trial = _metadata(seconds=60, fps=30)
        has_rule = 0 < len(_sample(self._unsampled, trial)) < trial.total_num_frames
        if not (frames or fps or has_rule):  # some processors have a count that their own rate stands against
            frames = getattr(self._unsampled, "num_frames", None)
        self._is_default = not (frames or fps or has_rule)
        if frames or fps or not has_rule:
            self._rule = _Rule.of(self._unsampled, frames, None if frames else fps or DEFAULT_FPS)
            processor = _with_video_processor(processor, self._rule.video_processor)
        else:
            self._rule = _Rule(self._unsampled)
        self.processor = processor

    def clip(self, part: Part) -> Clip:
        """Open a part's video and choose its frames. The part's `nframes` or `fps` come before the settings."""
        clip = Clip.open(part)
        is_list = isinstance(clip.video, FrameList)
        if "nframes" in part or ("fps" in part and not is_list):
            indices = _Rule.of(self._unsampled, part.get("nframes"), part.get("fps")).indices(clip.metadata())
        elif is_list and not self._rule.frames:  # whose frames have been chosen already
            indices = list(clip.indices)
        else:
            indices = self._indices(clip.metadata())
        indices += indices[-1:] * (self._frames_per_step - len(indices))
        return self._within_budget(replace(clip, indices=indices))

    def describe(self) -> str:
        """Return the sampling and the budget, in words."""
        fps = self._rule.fps or getattr(self.processor.video_processor, "fps", None)
        if self._rule.frames:
            sampling = f"{self._rule.frames:,} frames"
        else:
            rate = f"{fps:g} frame(s) a second" if fps else "the processor's choice of frames"
            sampling = f"{rate}, and {len(self._indices(_metadata(seconds=3600, fps=30))):,} of an hour"
        if budget := self._tokens or self._own_budget:
            return f"{sampling}; at most {budget:,} tokens for each video, which `--video_tokens` sets"
        return f"{sampling}; no budget of tokens, which `--video_tokens` would set"

    def _indices(self, metadata: VideoMetadata) -> list[int]:
        indices = self._rule.indices(metadata)
        if self._is_default and len(indices) > MAX_DEFAULT_FRAMES:
            return _evenly_spaced(metadata.total_num_frames, MAX_DEFAULT_FRAMES)
        return indices

    @property
    def _frames_per_step(self) -> int:
        return getattr(self.processor.video_processor, "temporal_patch_size", None) or 1

    @cached_property
    def _own_budget(self) -> int | None:
        pixels_per_token = _pixels_per_token(self.processor)
        return pixels_per_token and self.processor.video_processor.size["longest_edge"] // pixels_per_token

    def _within_budget(self, clip: Clip) -> Clip:
        """Keep as many of the clip's frames as fit."""
        if self._tokens is None or _count_tokens(self.processor, clip) <= self._tokens:
            return clip

        def thinned(count: int) -> Clip:
            return replace(clip, indices=[clip.indices[x] for x in _evenly_spaced(len(clip.indices), count)])

        counts = range(self._frames_per_step, len(clip.indices), self._frames_per_step)
        fitting = bisect_right(counts, self._tokens, key=lambda count: _count_tokens(self.processor, thinned(count)))
        if not fitting:
            raise ValueError(f"one frame of its video takes more than {self._tokens:,} tokens. Raise `--video_tokens`.")
        return thinned(counts[fitting - 1])


def _with_budget(processor: ProcessorMixin, tokens: int) -> ProcessorMixin:
    """Return the processor with the settings by which it scales a video's frames to a budget, if it has such."""
    video_processor = processor.video_processor
    if pixels_per_token := _pixels_per_token(processor):
        most = tokens * pixels_per_token
        size = {"shortest_edge": min(video_processor.size["shortest_edge"], most // 2), "longest_edge": most}
        return _with_video_processor(processor, _changed(video_processor, size=size))
    if hasattr(video_processor, "cap_pixels_per_frame"):  # Qwen2-VL's, which gives a video nine tenths of this
        capped = _changed(video_processor, cap_pixels_per_frame=True, max_video_tokens=tokens * 10 // 9)
        return _with_video_processor(processor, capped)
    return processor


def _pixels_per_token(processor: ProcessorMixin) -> int | None:
    """Return a token's pixels if the processor's `size` is a budget for the whole video, as Qwen3-VL's is."""
    import PIL.Image

    video_processor = processor.video_processor
    with suppress(AttributeError, TypeError, ValueError):
        pixels = (video_processor.patch_size * video_processor.merge_size) ** 2 * video_processor.temporal_patch_size
        tokens = 1024
        trial = _changed(video_processor, size={"shortest_edge": pixels, "longest_edge": tokens * pixels})
        blank = FrameList([PIL.Image.new("RGB", (1024, 1024))] * 16, DEFAULT_FPS)
        clip = Clip(None, blank, range(blank.num_frames), range(blank.num_frames))
        if tokens // 2 < _count_tokens(_with_video_processor(processor, trial), clip) <= tokens:
            return pixels
    return None


def _count_tokens(processor: ProcessorMixin, clip: Clip) -> int:
    """Count the tokens of the clip's frames, without its sound's."""
    silent = copy.copy(processor)
    silent.load_audio_from_video = False
    messages = [{"role": "user", "content": [{"type": "video"}]}]
    ids = ProcessorCall(silent, getattr(processor, "video_token", "<video>"), messages, [clip]).tokens()["input_ids"]
    return int(torch.isin(ids, media_token_ids(processor)).sum())


def _with_video_processor(processor: ProcessorMixin, video_processor: VideoProcessorMixin) -> ProcessorMixin:
    changed = copy.copy(processor)
    changed.video_processor = video_processor
    return changed


def _changed(video_processor: VideoProcessorMixin, **settings: Any) -> VideoProcessorMixin:
    """Return a copy with other settings, as it would be loaded after it was saved with them."""
    saved = video_processor.to_dict() | settings
    if "video_sampling" in saved:  # from which SmolVLM's sets these two again
        saved["video_sampling"] |= {"max_frames": saved.get("num_frames"), "fps": saved.get("fps")}
    return type(video_processor).from_dict(saved)


def _sample(video_processor: VideoProcessorMixin, metadata: VideoMetadata) -> list[int]:
    """Return the frames that the processor would take, or none if its settings do not work for this video."""
    settings = {name: getattr(video_processor, name, None) for name in video_processor.valid_kwargs.__annotations__}
    try:
        indices = video_processor.sample_frames(metadata=copy.copy(metadata), **settings)
    except (ValueError, TypeError, ArithmeticError, LookupError):
        return []
    return np.asarray(indices).astype(int).clip(0, metadata.total_num_frames - 1).tolist()


def _metadata(seconds: float, fps: float) -> VideoMetadata:
    return VideoMetadata(round(seconds * fps), fps, 640, 360, seconds)


def _evenly_spaced(total: int, count: int) -> list[int]:
    """Return up to `count` indices from the first to the last of `total`, with none twice."""
    return np.linspace(0, total - 1, min(total, max(1, count))).round().astype(int).tolist()
