"""Seeking gives the frames that a player shows, and resizing each as it is decoded gives the processor's pixels."""

import random
from pathlib import Path

import av
import footage
import numpy as np
import pytest
import torch
from footage import asking, clock, film, time_on

from hf_cp_trainer import ChatCollator
from hf_cp_trainer.data import frames, video
from hf_cp_trainer.data.clips import Clip
from hf_cp_trainer.data.video import VideoFile

H264 = ("libx264", {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"})
OPEN_GOP = ("libx264", {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"})
SCENE = np.random.default_rng(0).integers(0, 255, (30, 80, 3), np.uint8).repeat(4, 0).repeat(4, 1)
MOVING = [SCENE[i : i + 48, 3 * i : 3 * i + 64] for i in range(50)]


def read(source, numbers=None):
    file = VideoFile(source)
    found = {}
    file.read(numbers or range(file.num_frames), found.__setitem__)
    return np.stack([found[number] for number in sorted(found)])


def times(source):
    return [time_on(*frame[-1, -1, :2]) for frame in read(source)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((name, H264) for name in ("a.mp4", "a.mkv", "a.ts", "a.avi", "a.flv", "a.h264")),
        ("open.mp4", OPEN_GOP),
        ("open.ts", OPEN_GOP),
        ("refresh.mp4", ("libx264", {"g": "12", "x264-params": "intra-refresh=1:scenecut=0"})),
        ("hevc.mp4", ("libx265", {"x265-params": "keyint=12:log-level=0"})),
        ("a.webm", ("libvpx-vp9", {"g": "12", "deadline": "realtime"})),
        ("a.mpg", ("mpeg2video", {"g": "12", "bf": "2"})),
        ("mpeg4.avi", ("mpeg4", {"g": "12", "bf": "2"})),
    ],
)
def test_seeking_gives_the_frames_of_a_plain_decoding(tmp_path, monkeypatch, name, codec):
    path = film(tmp_path / name, frames=MOVING, fps=25, codec=codec)
    with av.open(path) as file:
        plain = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    assert (VideoFile(path).num_frames, VideoFile(path).fps) == (50, 25)
    draw = random.Random(name)
    for count in (1, 3, 10, 50):
        monkeypatch.setattr(video, "decoding_threads", lambda: draw.randint(1, 4))
        numbers = sorted(draw.sample(range(50), count))
        assert np.array_equal(read(draw.choice([path, Path(path).read_bytes()]), numbers), plain[numbers]), numbers


def test_few_frames_take_few_packets(tmp_path, monkeypatch):
    path = film(tmp_path / "a.mp4", seconds=60)
    decoded = []
    decode = video._Decoder._decode
    monkeypatch.setattr(video._Decoder, "_decode", lambda *args: (decoded.append(x) or x for x in decode(*args)))
    assert len(read(path, [5, 305, 595])) == 3 and len(decoded) < 30


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_turned_video_is_upright(tmp_path, rotation):
    path = film(tmp_path / "a.mp4", frames=[np.rot90(clock(0), -rotation // 90)] * 2, rotation=rotation)
    assert np.array_equal(read(path)[1], clock(0))


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_mirrored_video_is_shown_as_it_asks(tmp_path, rotation):
    path = film(tmp_path / "a.mp4", frames=[clock(0)] * 2, rotation=rotation, is_mirrored=True)
    assert np.array_equal(read(path)[1], np.rot90(clock(0), rotation // 90)[:, ::-1])


def test_a_cut_by_stream_copy_starts_where_it_is_shown(tmp_path):
    with av.open(film(tmp_path / "a.mp4")) as whole, av.open(tmp_path / "cut.mp4", "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in whole.demux():
            if packet.size:
                shift = round(2.7 / packet.time_base)
                packet.pts -= shift
                packet.dts -= shift
                packet.stream = stream
                cut.mux(packet)
    assert times(str(tmp_path / "cut.mp4")) == pytest.approx(np.arange(27, 40) / 10)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_shows_each_frame_until_the_next(tmp_path, name):
    path = film(tmp_path / name, times=[0, 0.05, 0.1, 0.3, 0.35], fps=20)
    assert VideoFile(path).fps == 20
    assert times(path)[:8] == pytest.approx([0, 0.05, 0.1, 0.1, 0.1, 0.1, 0.3, 0.35])


@pytest.mark.parametrize("second_start", [1, 0])
def test_joined_recordings_of_two_sizes_get_the_first(tmp_path, second_start):
    first = film(tmp_path / "1.ts", frames=[clock(1)] * 10)
    second = film(tmp_path / "2.ts", frames=[clock(2, (28, 42))] * 10, times=second_start + np.arange(10) / 10)
    joined = Path(first).read_bytes() + Path(second).read_bytes()
    assert read(joined).shape == (20, *footage.SIZE, 3)
    assert times(joined) == pytest.approx([1] * 10 + [2] * 10, abs=0.015)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mkv", {}), ("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.avi", {}), ("a.ts", {})],
)
def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path, name, options):
    path = Path(film(tmp_path / name, frames=MOVING, options=options))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match=f"the video .*{name} cannot be read"):
        Clip.open({"video": str(path)})


def test_sound_that_outlasts_the_pictures_is_no_cut(tmp_path):
    assert VideoFile(film(tmp_path / "a.mkv", seconds=1, sound=np.zeros(48000))).num_frames == 10


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm2", "nemotron_omni"])
def test_the_pixels_are_the_processors_and_no_frames_are_held_at_full_size(tmp_path, monkeypatch, family):
    path = film(tmp_path / "a.mp4", frames=MOVING)
    collator = ChatCollator(footage.processor(family))
    with monkeypatch.context() as patch:
        patch.setattr(frames._Frames, "held", property(lambda _: pytest.fail("The frames are held.")))
        example = collator.encode(asking(path, path))
    whole = torch.from_numpy(read(path)).permute(0, 3, 1, 2).contiguous()
    monkeypatch.setattr(frames.LazyFrames, "of", lambda clip: whole[list(clip.indices)])
    torch.testing.assert_close(example, collator.encode(asking(path, path)), rtol=0, atol=0)
    ((_, tokens),) = collator.examples(asking(path, path), "check")
    assert tokens["input_ids"].equal(example["input_ids"]) and tokens["labels"].equal(example["labels"])


def test_any_other_operation_gets_the_frames_themselves(tmp_path):
    path = film(tmp_path / "a.mp4", frames=MOVING[:4])
    lazy = frames.LazyFrames.of(Clip.open({"video": path}))
    whole = torch.from_numpy(read(path)).permute(0, 3, 1, 2).contiguous()
    for x in (lazy, whole):
        x[1, :, :8] = 0
    assert np.array_equal(np.asarray(lazy[1:]), whole[1:])
    assert torch.nn.functional.interpolate(lazy, (8, 8)).equal(torch.nn.functional.interpolate(whole, (8, 8)))


def test_forked_workers_collate_after_their_parent_has(tmp_path):
    rows = [asking(film(tmp_path / "a.mp4", frames=MOVING))] * 2
    collator = ChatCollator(footage.processor("qwen3_vl"))
    batch = collator(rows[:1])
    loader = torch.utils.data.DataLoader(
        rows, collate_fn=collator, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(list(loader), [batch] * 2, rtol=0, atol=0)
