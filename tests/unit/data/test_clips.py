"""Videos and sounds reach the model whole and in their places, from each layout."""

import chats
import footage
import PIL.Image
import pytest
import torch
import transformers
from chats import said, write
from files import write_media

from hf_cp_trainer import ChatCollator, read_chats


def processor(kind):
    template = chats.TEMPLATE.replace("'<image>'", "'<' + p.type + '>'")
    tokenizer = chats.tokenizer(template)
    tokenizer.add_tokens(["<video>", "<audio>", "<a>", "</a>"], special_tokens=True)
    if kind == "audio":
        tokens = {"audio_token": "<audio>", "audio_bos_token": "<a>", "audio_eos_token": "</a>"}
        return transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(), tokenizer, template, **tokens)
    sizes = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
    videos, images = transformers.LlavaNextVideoVideoProcessor(**sizes), transformers.LlavaNextImageProcessor()
    return transformers.LlavaNextVideoProcessor(videos, images, tokenizer, template, patch_size=4)


@pytest.mark.parametrize(("kind", "file"), [("video", "a.mp4"), ("audio", "a.wav")])
def test_layouts_agree(tmp_path, kind, file):
    write_media(tmp_path)
    who, me = {"type": "text", "text": "Who?"}, said("assistant", "Me")
    rows = write(
        tmp_path,
        {"messages": [said("user", [{"type": kind, "path": file}, who]), me]},
        {"messages": [said("user", [{"type": kind}, who]), me], f"{kind}s": [file]},
        {"messages": [said("user", f"<{kind}>Who?"), me], f"{kind}s": [file]},
        {"instruction": f"<{kind}>Who?", "output": "Me", f"{kind}s": [file]},
        {"query": f"<{kind}>{file}</{kind}>Who?", "response": "Me"},
    )
    collator = ChatCollator(processor(kind), video_frames=3)
    first, *others = map(collator.encode, read_chats(rows))
    torch.testing.assert_close(others, [first] * 4, rtol=0, atol=0)
    assert collator.tokenizer.decode(first["labels"][first["labels"] != -100]) == "Me</s>"
    assert collator.tokenizer.decode(first["input_ids"]).count(f"<{kind}>") > 1


def test_a_folder_of_frames_is_a_video_in_the_order_of_their_numbers(tmp_path):
    for number in (8, 9, 10, 11):
        PIL.Image.fromarray(footage.clock(number)).save(tmp_path / f"{number}.png")
    collator = ChatCollator(footage.processor("qwen2_5_vl"))
    assert footage.times_shown(collator.encode(footage.asking(str(tmp_path)))) == [8, 9, 10, 11]
    listed = footage.asking([str(tmp_path / "8.png")] * 2, sample_fps="0.5")
    assert collator.encode(listed)["second_per_grid_ts"].tolist() == [4]
