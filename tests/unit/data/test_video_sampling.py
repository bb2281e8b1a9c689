"""A model sees the frames that were asked for, at the times that its prompt gives."""

import re

import footage
import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from chats import said
from footage import asking, clock, film, times_shown

from hf_cp_trainer import ChatCollator

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "smolvlm2", "nemotron_omni"]
BUSY_THEN_STILL = [*np.arange(0, 2, 0.05), *range(2, 10), 9.95]


def encode(family, row, **options):
    return ChatCollator(footage.processor(family), **options).encode(row)


def stamps(family, example):
    """The time that the model is told for each frame."""
    text = footage.processor(family).tokenizer.decode(example["input_ids"])
    if family == "qwen2_5_vl":
        return np.arange(2 * int(example["video_grid_thw"][0, 0])) * float(example["second_per_grid_ts"][0]) / 2
    pattern = {"qwen3_vl": r"<([\d.]+) seconds>", "smolvlm2": r"from 00:(\d\d):", "nemotron_omni": r"at ([\d.]+) sec"}
    return np.array(re.findall(pattern[family], text), float)


@pytest.mark.parametrize("times", [np.arange(0, 10, 0.05), BUSY_THEN_STILL], ids=["steady", "variable"])
@pytest.mark.parametrize(("family", "count"), list(zip(FAMILIES, [20, 20, 10, 20], strict=True)))
def test_frames_and_stamps_agree_with_default_flags(tmp_path, family, count, times):
    example = encode(family, asking(film(tmp_path / "a.mp4", times=np.array(times), fps=20)))
    shown = times_shown(example)
    assert len(shown) == count and shown[0] == 0 and shown[-1] >= 9
    ticks = np.arange(count) / 2 if family in ("qwen2_5_vl", "nemotron_omni") else np.linspace(0, 199, count)
    if family in ("qwen3_vl", "smolvlm2"):
        ticks = (ticks.round() if family == "qwen3_vl" else ticks // 1) / 20
    assert shown == pytest.approx([max(x for x in times if x < tick + 1e-6) for tick in ticks])
    told = {"qwen3_vl": ticks.reshape(-1, 2).mean(1), "smolvlm2": ticks // 1}.get(family, ticks)
    assert stamps(family, example) == pytest.approx(told, abs=0.051)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("options", "count"), [({"video_frames": 6}, 6), ({"video_fps": 4}, 16), ({}, None)])
def test_the_saved_processor_samples_as_training_did(tmp_path, family, options, count):
    original = footage.processor(family)
    settings = original.to_json_string()
    collator = ChatCollator(original, **options)
    shown = times_shown(collator.encode(asking(film(tmp_path / "a.mp4"))))
    assert len(shown) == (count or len(shown)) and original.to_json_string() == settings
    collator.processor.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoProcessor.from_pretrained(tmp_path / "saved").video_processor
    whole = np.stack([clock(number / 10) for number in range(40)])
    metadata = {"total_num_frames": 40, "fps": 10, "duration": 4}
    sampling = {"do_sample_frames": True} if family == "smolvlm2" else {}  # as its `apply_chat_template` does
    assert times_shown(saved([whole], video_metadata=[metadata], return_tensors="pt", **sampling)) == shown


@pytest.mark.parametrize("family", FAMILIES)
def test_a_part_chooses_its_span_and_its_frames(tmp_path, family):
    path = film(tmp_path / "a.mp4", seconds=6)
    cut = film(tmp_path / "cut.mp4", frames=[clock(number / 10) for number in range(20, 50)])
    span = encode(family, asking(path, video_start=2, video_end=5))
    torch.testing.assert_close(span, encode(family, asking(cut)), rtol=0, atol=0)
    assert len(times_shown(encode(family, asking(path, nframes=4), video_fps=5))) == 4
    assert len(times_shown(encode(family, asking(path, fps=3), video_frames=2))) == 18


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"video_start": 9}, "hold no frame"),
        ({"nframes": 0}, "whole number"),
        ({"max_pixels": 9}, "`max_pixels` would"),
    ],
)
def test_a_part_that_cannot_be_followed_is_refused(tmp_path, keys, cause):
    with pytest.raises(ValueError, match=cause):
        encode("qwen3_vl", asking(film(tmp_path / "a.mp4"), **keys))


@pytest.mark.parametrize("family", FAMILIES)
def test_one_frame_is_a_video(tmp_path, family):
    assert set(times_shown(encode(family, asking(film(tmp_path / "a.mp4", frames=[clock(7)]))))) == {7}


def test_a_list_of_frames_is_one_video_at_two_frames_a_second(tmp_path):
    names = [str(tmp_path / f"{number}.png") for number in range(4)]
    for number, name in enumerate(names):
        PIL.Image.fromarray(clock(number / 2)).save(name)
    want = encode("qwen3_vl", asking(film(tmp_path / "a.mp4", seconds=2, fps=2)))
    turns = [said("user", "<video>When?"), said("assistant", "Now")]
    for row in (asking(names), {"messages": turns, "videos": [names]}, {"messages": turns, "video": names}):
        torch.testing.assert_close(encode("qwen3_vl", row), want, rtol=0, atol=0)
    assert list(stamps("qwen3_vl", encode("qwen3_vl", asking(names, fps=0.5)))) == [1, 5]


def test_llava_videos_image_tag_takes_the_video(tmp_path):
    path = film(tmp_path / "a.mp4")
    row = {
        "video": path,
        "conversations": [{"from": "human", "value": "<image>\nWhen?"}, {"from": "gpt", "value": "Now"}],
    }
    torch.testing.assert_close(encode("qwen3_vl", row), encode("qwen3_vl", asking(path)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "budget", "count"),
    [("qwen3_vl", 64, 8), ("qwen2_5_vl", 64, 8), ("smolvlm2", 9, 2), ("nemotron_omni", 7, 6), ("qwen2_5_omni", 300, 4)],
)
def test_a_budget_makes_frames_smaller_or_else_fewer(tmp_path, family, budget, count):
    path = film(tmp_path / "a.mp4", frames=[clock(number / 10, (280, 420)) for number in range(40)])
    collator = ChatCollator(footage.processor(family), video_tokens=budget)
    example = collator.encode(asking(path))
    assert budget / 2 < torch.isin(example["input_ids"], collator.media_ids).sum() <= budget
    assert len(times_shown(example)) == count and f"at most {budget} tokens" in collator.videos.describe()


def test_a_count_in_the_processors_settings_is_followed(tmp_path):
    processor = footage.processor("qwen3_vl")
    processor.video_processor.num_frames = 6
    assert len(times_shown(ChatCollator(processor).encode(asking(film(tmp_path / "a.mp4"))))) == 6


def test_qwen3_vls_own_budget_is_shown_and_can_be_raised():
    assert "at most 12,288 tokens" in ChatCollator(footage.processor("qwen3_vl")).videos.describe()
    raised = ChatCollator(footage.processor("qwen3_vl"), video_tokens=100_000).processor
    assert "at most 100,000 tokens" in ChatCollator(raised).videos.describe()
    assert "no budget" in ChatCollator(footage.processor("qwen2_5_vl")).videos.describe()


def test_qwen_omni_gets_each_videos_true_time_step(tmp_path):
    row = asking(film(tmp_path / "a.mp4", seconds=4), film(tmp_path / "b.mp4", seconds=10))
    assert encode("qwen2_5_omni", row, video_frames=4)["video_second_per_grid"].tolist() == [2, 5]


@pytest.mark.parametrize("family", ["qwen2_5_omni", "nemotron_omni"])
def test_the_sound_track_of_the_span_is_heard_when_asked_for(tmp_path, family):
    sound = np.sin(np.arange(9 * 16000) ** 1.5 / 3000).astype(np.float32)
    row = asking(film(tmp_path / "a.mov", seconds=9, sound=sound), video_start=6, video_end=8)
    assert "input_features" not in encode(family, row)
    processor = footage.processor(family)
    processor.load_audio_from_video = True
    collator = ChatCollator(processor)
    batch = collator([row])
    want = processor.feature_extractor([sound[6 * 16000 : 8 * 16000]], sampling_rate=16000, return_tensors="pt")
    torch.testing.assert_close(batch["input_features"], want["input_features"], rtol=0, atol=0)
    assert (batch["input_ids"] == processor.audio_token_id).sum() > 20
    assert batch.get("use_audio_in_video", False) == (family == "qwen2_5_omni")
    assert collator.tokenizer.decode(batch["labels"][batch["labels"] != -100]) == "Now</s>"
    assert collator.lengths([row]) == [batch["input_ids"].shape[1]]
    assert "input_features" in collator.encode(asking(film(tmp_path / "silent.mp4")))
