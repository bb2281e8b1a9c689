"""When a player shows each frame of a video file. It is read from the file's packets, and nothing is decoded."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

JITTER = 0.25  # of a frame, by which a timestamp may be off a steady rate: containers round them
MIN_INTERVAL_MS = 10  # between frames, at the steady rate that stands in for a variable one
MISSING_SECONDS = 0.25  # by which a whole file may end before its header says, besides the length of a frame
_TS_PACKET_BYTES = (188, 192, 204)  # of which a transport stream has a whole number


class KeyFrame(NamedTuple):
    pts: int
    dts: int


@dataclass(frozen=True)
class Timeline:
    """A video at a steady rate, whatever the file's is: frame `i` is what is shown `i / fps` seconds in.

    Attributes:
        fps: That rate.
        shown: For each frame, the `pts` of the file's frame. Without `key_frames`, its place in the decoder's output.
        key_frames: Where decoding can start, in order. Empty if the timestamps do not identify the frames.
        start: The first frame's time in seconds on the file's clock, which the sound track shares.
    """

    fps: float
    shown: np.ndarray
    key_frames: list[KeyFrame]
    start: float

    def key_frame_before(self, pts: int) -> int:
        """Return the place in `key_frames` of the last one that is not shown after this frame."""
        return max(0, bisect_right(self.key_frames, pts, key=lambda key: key.pts) - 1)


class _Packet(NamedTuple):
    pts: int | None
    dts: int | None
    duration: int
    is_key: bool
    is_hidden: bool  # as the frames are that a cut by stream copy keeps only for others to refer to


def read_timeline(container: InputContainer, stream: av.VideoStream) -> Timeline:
    """Return the stream's timeline. Raises `ValueError` if the file has no frames, or is cut short."""
    packets, end = _list_packets(container, stream)
    rate = float(stream.guessed_rate or stream.average_rate or 25)
    stamps = [packet.pts for packet in packets if packet.pts is not None]
    tick = float(stream.time_base or 1)
    _check_complete(container, stream, end, longest_frame=np.diff(np.sort(stamps) * tick).max(initial=1 / rate))
    if len(set(stamps)) < len(packets):  # a raw stream, or recordings that were joined
        return Timeline(rate, np.arange(sum(not packet.is_hidden for packet in packets)), [], 0.0)

    # Frames that are shown before the first key frame refer to frames that the file does not have.
    visible = [packet for packet in packets if not packet.is_hidden and (packet.pts or 0) >= stamps[0]]
    visible.sort(key=lambda packet: packet.pts or 0)
    if not visible:
        raise ValueError("it shows no frames")
    pts = np.array([packet.pts for packet in visible])
    times = (pts - pts[0]) * tick
    fps, places = _at_a_steady_rate(times, visible[-1].duration * tick, rate)
    is_in_decoding_order = container.format.name == "avi" or stamps == sorted(stamps)
    if stream.codec_context.has_b_frames and is_in_decoding_order:  # which is then not the order of showing
        return Timeline(fps, places, [], pts[0] * tick)
    keys = [
        KeyFrame(packet.pts, packet.pts if packet.dts is None else packet.dts)
        for packet in packets
        if packet.is_key and packet.pts is not None
    ]
    return Timeline(fps, pts[places], sorted(keys), pts[0] * tick)


def _list_packets(container: InputContainer, stream: av.VideoStream) -> tuple[list[_Packet], float]:
    """Return the video's packets from its first key frame on, and the time at which the file's last stream ends."""
    packets: list[_Packet] = []
    end = 0.0
    is_torn = False
    for packet in container.demux():
        if not packet.size:
            continue
        is_torn = packet.is_corrupt
        duration = packet.duration or 0
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None and (time_base := packet.time_base):
            end = max(end, (stamp + duration) * time_base.numerator / time_base.denominator)
        if packet.stream_index == stream.index and (packets or packet.is_keyframe):
            packets.append(_Packet(packet.pts, packet.dts, duration, packet.is_keyframe, packet.is_discard))
    if is_torn:
        raise ValueError("it is cut short, inside a frame")
    if not packets:
        raise ValueError("it has no frames")
    return packets, end


def _check_complete(container: InputContainer, stream: av.VideoStream, end: float, longest_frame: float) -> None:
    """Raise if the file, whose last stream ends at `end` seconds, is shorter than it says."""
    file_size = max(0, container.size or 0)
    if container.format.name == "mpegts" and all(file_size % size for size in _TS_PACKET_BYTES):
        raise ValueError("it is cut short, inside a packet")  # it has no header that gives its length
    promised = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # whose duration FFmpeg shortens to fit the file's size
        promised = stream.frames * float(stream.time_base or 0)
    found = end - min(0, (container.start_time or 0) / av.time_base)
    if found + longest_frame + MISSING_SECONDS < promised:
        raise ValueError(f"it is cut short: it has {found:.1f} of the {promised:.1f} seconds that its header gives")


def _at_a_steady_rate(times: np.ndarray, last_duration: float, stated_rate: float) -> tuple[float, np.ndarray]:
    """Return a rate, and which of the frames at these times is shown at each of its ticks."""
    places = np.arange(len(times))
    mean_rate = places[-1] / times[-1] if len(times) > 1 else stated_rate
    for rate in (stated_rate, mean_rate):
        if np.abs(times * rate - places).max() < JITTER:
            return float(rate), places
    rate = stated_rate
    first_ticks = np.round(times * rate)
    only_drops_frames = np.abs(times * rate - first_ticks).max() < JITTER and np.diff(first_ticks).min() == 1
    if not only_drops_frames or rate > 1000 / MIN_INTERVAL_MS:
        rate = 1000 / max(MIN_INTERVAL_MS, round(1000 * np.diff(times).min()))
        first_ticks = np.ceil(times * rate - 1e-6)
    num_ticks = max(int(first_ticks[-1]) + 1, math.floor((times[-1] + last_duration) * rate + 1e-6))
    return rate, np.searchsorted(first_ticks, np.arange(num_ticks), "right") - 1
