"""Videos from a file or from a list of images, and the frames of one that an example uses."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from transformers.video_utils import VideoMetadata

from hf_cp_trainer.data.conversation import Part
from hf_cp_trainer.data.decoding import fetched, named_in_errors, read_image

DEFAULT_FPS = 2  # of a list of frames, and the rate of sampling for a processor that has no rule


class Video(Protocol):
    """Frames of one `size`, as height and width, at a steady rate."""

    fps: float
    num_frames: int
    size: tuple[int, int]

    def read(self, numbers: Sequence[int], receive: Callable[[int, np.ndarray], None] | None) -> None:
        """Call `receive` once with each frame's number and its RGB pixels, on any thread. `None` only checks them."""

    def sound(self, start: float, duration: float, rate: int) -> np.ndarray:
        """Return mono samples for these seconds, which are silent where the video has no sound."""


class FrameList:
    """A video that is given as images. They are scaled to the first one's size."""

    def __init__(self, images: list[Any], fps: float) -> None:
        self.images = images
        self.fps = fps
        self.num_frames = len(images)
        self.size = read_image(images[0]).size[::-1]

    def read(self, numbers: Sequence[int], receive: Callable[[int, np.ndarray], None] | None) -> None:
        for number in sorted(set(numbers)):
            image = read_image(self.images[number])
            if receive is not None:
                receive(number, np.array(image.resize(self.size[::-1])))

    def sound(self, start: float, duration: float, rate: int) -> np.ndarray:
        return np.zeros(round(duration * rate), np.float32)


@dataclass
class Clip:
    """Frames of a span of a video. The span counts as a video of its own, whose time starts at zero.

    Attributes:
        item: What the row gave, for messages.
        video: The whole video.
        span: The video's frames that lie in the span.
        indices: The chosen frames, counted from the span's start.
        was_read: Whether they have been decoded, and so need no check.
    """

    item: object
    video: Video
    span: range
    indices: Sequence[int]
    was_read: bool = False

    @classmethod
    def open(cls, part: Part) -> "Clip":
        """Open all the frames between the part's `video_start` and `video_end`. Only the first is decoded."""
        item = part["video"]
        video: Video
        with named_in_errors("video", item):
            if isinstance(item, list):
                video = FrameList(item, part.get("fps", DEFAULT_FPS))
            else:
                from hf_cp_trainer.data.video import open_video  # which needs PyAV

                video = open_video(fetched(item))
        span = range(video.num_frames)
        first = math.floor(part.get("video_start", 0) * video.fps + 1e-6)
        stop = math.ceil(part["video_end"] * video.fps - 1e-6) if "video_end" in part else None
        if not (span := span[first:stop]):
            seconds = video.num_frames / video.fps
            raise ValueError(f"its `video_start` and `video_end` hold no frame of a video of {seconds:.1f} seconds.")
        return cls(item, video, span, range(len(span)))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (len(self.indices), 3, *self.video.size)

    @property
    def duration(self) -> float:
        return len(self.span) / self.video.fps

    def metadata(self) -> VideoMetadata:
        """Return the span's metadata, as a new object each time, since processors change it."""
        height, width = self.video.size
        return VideoMetadata(len(self.span), self.video.fps, width, height, self.duration, "pyav", list(self.indices))

    def read(self, receive: Callable[[list[int], np.ndarray], None]) -> None:
        """Call `receive` with the pixels of each distinct frame, and the places that it has in `indices`."""
        places: dict[int, list[int]] = defaultdict(list)
        for place, index in enumerate(self.indices):
            places[self.span[index]].append(place)
        with named_in_errors("video", self.item):
            self.video.read(list(places), lambda number, pixels: receive(places[number], pixels))
        self.was_read = True

    def check(self) -> None:
        """Raise if the frames cannot be decoded."""
        if not self.was_read:
            with named_in_errors("video", self.item):
                self.video.read([self.span[index] for index in self.indices], None)
            self.was_read = True

    def sound(self, rate: int) -> np.ndarray:
        """Return the span's mono samples at this rate."""
        with named_in_errors("video", self.item):
            return self.video.sound(self.span.start / self.video.fps, self.duration, rate)
