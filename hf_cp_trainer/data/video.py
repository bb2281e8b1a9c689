"""Decoding chosen frames of a video file, by seeking and on several threads."""

import io
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from hf_cp_trainer.data.timeline import KeyFrame, Timeline, read_timeline
from hf_cp_trainer.data.workers import decoding_threads

Receiver = Callable[[int, np.ndarray], None]  # takes a frame's number and its [height, width, 3] pixels
Frames = Iterator[tuple[int, av.VideoFrame]]  # each with its `pts`
# Before release 19, PyAV raises on a title that is not UTF-8, unless it is told not to.
_OPEN_OPTIONS: dict = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
MAX_SOUND_DRIFT = 0.1  # seconds: a sound frame that is stamped later than that follows a gap
SOUND_RUN_UP = 5  # seconds that are decoded before a span


class VideoFile:
    """A video in a file or in memory, with `num_frames` upright frames of one size at `fps` frames a second.

    Raises:
        ValueError: The file has no video, or is cut short.
    """

    def __init__(self, source: str | bytes) -> None:
        self.source = source
        with open_container(source) as container:
            stream = _video_stream(container)
            self._timeline = read_timeline(container, stream)
            stretch = float(stream.sample_aspect_ratio or 1)
        self.fps = self._timeline.fps
        self.num_frames = len(self._timeline.shown)
        pts = int(self._timeline.shown[0])
        with closing(_Decoder(source, self._timeline, threads=1)) as decoder:
            _, first = next(decoder.frames([pts]))
            keys = self._timeline.key_frames
            if len(keys) > 1 and not decoder.frames_from(keys[1], []):  # the picture is refreshed strip by strip
                self._timeline = replace(self._timeline, key_frames=keys[:1])
        self._is_mirrored = _is_mirrored(first)
        self._quarter_turns = round(first.rotation / 90)
        self._stored_size = (first.height, round(first.width * stretch))
        self.size = self._stored_size[::-1] if self._quarter_turns % 2 else self._stored_size

    def read(self, numbers: Sequence[int], receive: Receiver | None) -> None:
        """Decode these frames on several threads, which call `receive` once for each. `None` only checks them."""
        numbers_of: dict[int, list[int]] = defaultdict(list)
        for number in sorted(set(numbers)):
            numbers_of[int(self._timeline.shown[number])].append(number)
        groups: dict[int, list[int]] = defaultdict(list)  # by key frame
        for pts in numbers_of:
            groups[self._timeline.key_frame_before(pts)].append(pts)
        threads = decoding_threads()
        num_shares = min(threads, len(groups))

        def read_share(share: int) -> None:
            reformatter = VideoReformatter()
            with closing(_Decoder(self.source, self._timeline, threads // num_shares)) as decoder:
                for wanted in list(groups.values())[share::num_shares]:
                    for pts, frame in decoder.frames(wanted):
                        if receive is not None:
                            pixels = self._upright(frame, reformatter)
                            for number in numbers_of[pts]:
                                receive(number, pixels)

        with ThreadPoolExecutor(num_shares) as pool:
            list(pool.map(read_share, range(num_shares)))

    def sound(self, start: float, duration: float, rate: int) -> np.ndarray:
        """Return mono samples for these seconds of the video, which are silent where it has no sound."""
        samples = np.zeros(round(duration * rate), np.float32)
        start += self._timeline.start
        resampler = av.AudioResampler("flt", "mono", rate)
        with open_container(self.source) as container:
            if not container.streams.audio:
                return samples
            with suppress(av.FFmpegError):  # then it is decoded from its start
                if start > SOUND_RUN_UP:
                    container.seek(round((start - SOUND_RUN_UP) * av.time_base))
            place = None  # of the next sample
            for frame in chain(container.decode(audio=0), [None]):
                if frame is not None:
                    due = round(((frame.time or 0) - start) * rate)
                    if place is None or due - place > MAX_SOUND_DRIFT * rate:
                        place = due
                for resampled in resampler.resample(frame):
                    place = _paste(samples, resampled.to_ndarray()[0], place or 0)
                if (place or 0) >= len(samples):
                    break
        return samples

    def _upright(self, frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
        height, width = self._stored_size
        pixels = reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        if self._is_mirrored:
            pixels = pixels[::-1]
        return np.require(np.rot90(pixels, self._quarter_turns), requirements=["C", "W"])


def open_video(source: str | bytes) -> VideoFile:
    """Open a video. The last few files are remembered, since neighbouring rows often have spans of one long video."""
    if isinstance(source, bytes):
        return VideoFile(source)
    state = os.stat(source)
    return _open_unchanged(os.path.abspath(source), state.st_size, state.st_ctime_ns)


@lru_cache(maxsize=8)
def _open_unchanged(path: str, size: int, changed_at: int) -> VideoFile:
    return VideoFile(path)


class _Decoder:
    """An open video, for one thread. FFmpeg may start `threads` of its own."""

    def __init__(self, source: str | bytes, timeline: Timeline, threads: int) -> None:
        self.source = source
        self.timeline = timeline
        self.threads = threads
        self._open()

    def close(self) -> None:
        self.container.close()

    def frames(self, wanted: list[int]) -> Frames:
        """Yield the `wanted` frames, which are in order and follow one key frame."""
        keys = self.timeline.key_frames
        if not keys:
            return _pick(wanted, enumerate(self.container.decode(self.stream)))
        key = keys[self.timeline.key_frame_before(wanted[0])]
        return _pick(wanted, self.frames_from(key, wanted) or self._decode(self._seek(keys[0]), set(wanted)))

    def frames_from(self, key: KeyFrame, wanted: list[int]) -> Frames | None:
        """Return the frames from a key frame on, or `None` if that is no whole picture."""
        frames = self._decode(self._seek(key), {key.pts, *wanted})
        first = list(islice(frames, 1))
        is_whole = any(pts <= key.pts and frame.pict_type != PictureType.P for pts, frame in first)
        return chain(first, frames) if is_whole or key == self.timeline.key_frames[0] else None

    def _open(self) -> None:
        self.container = open_container(self.source)
        self.stream = _video_stream(self.container)
        self.stream.codec_context.thread_type = "AUTO"
        self.stream.codec_context.thread_count = self.threads

    def _seek(self, key: KeyFrame) -> Iterable[av.Packet]:
        """Return the packets from a key frame on. If a seek fails or goes too far, the file is read from its start."""
        with suppress(av.FFmpegError):
            self.container.seek(key.dts, stream=self.stream)
            if packets := self._skip_to(key):
                return packets
        self.close()
        self._open()
        return self._skip_to(key) or ()

    def _skip_to(self, key: KeyFrame) -> Iterator[av.Packet] | None:
        packets = self.container.demux(self.stream)
        for packet in packets:
            if packet.is_keyframe and packet.pts is not None and packet.pts >= key.pts:
                return chain([packet], packets) if packet.pts == key.pts else None
        return None

    def _decode(self, packets: Iterable[av.Packet], wanted: set[int]) -> Frames:
        """Decode the packets. H.264's frames that no other refers to are skipped unless wanted, for half the time."""
        codec = self.stream.codec_context
        for packet in packets:
            if codec.name == "h264":
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in self.stream.decode(packet):
                if frame.pts is not None:
                    yield frame.pts, frame


def open_container(source: str | bytes) -> InputContainer:
    return av.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r", **_OPEN_OPTIONS)


def _video_stream(container: InputContainer) -> av.VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.disposition & Disposition.attached_pic:  # a song's cover
        raise ValueError("it has no video stream")
    return stream


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """Whether a player flips the frame upside down before it turns it by `frame.rotation`."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return False
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    return bool(np.linalg.det(matrix[:2, :2]) < 0)


def _pick(wanted: list[int], frames: Frames) -> Frames:
    """Yield the wanted frames. Where a packet gives no frame of its own, a player keeps showing the one before."""
    waiting = deque(wanted)
    shown = None
    for pts, frame in frames:
        while waiting and waiting[0] < pts:
            yield waiting.popleft(), shown or frame
        if waiting and waiting[0] == pts:
            yield waiting.popleft(), frame
        if not waiting:
            return
        shown = frame
    if shown is None or len(waiting) > 1:
        raise ValueError("its last frames cannot be decoded")
    yield waiting.popleft(), shown


def _paste(samples: np.ndarray, more: np.ndarray, place: int) -> int:
    """Copy what falls inside `samples` of `more`, which begins at `place`. Return where it ends."""
    inside = more[max(0, -place) : max(0, len(samples) - place)]
    samples[max(0, place) :][: len(inside)] = inside
    return place + len(more)
