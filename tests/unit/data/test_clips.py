"""Videos and sounds reach the model whole and in their places, from each layout."""

from types import SimpleNamespace

import av
import chats
import numpy as np
import pytest
import torch
import transformers
from chats import said, write
from files import write_media

from hf_cp_trainer import ChatCollator, read_chats
from hf_cp_trainer.data.media import decoded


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
    )
    collator = ChatCollator(processor(kind), video_frames=3)
    first, *others = map(collator.encode, read_chats(rows))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    assert collator.tokenizer.decode(first["labels"][first["labels"] != -100]) == "Me</s>"
    assert collator.tokenizer.decode(first["input_ids"]).count(f"<{kind}>") > 1


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_frames_span_a_video_even_if_its_header_has_no_count(tmp_path, name):
    with av.open(tmp_path / name, "w") as file:
        stream = file.add_stream("mpeg4", rate=4)
        stream.width = stream.height = 32
        for shade in range(0, 220, 20):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), shade, np.uint8))))
        file.mux(stream.encode())
    facts = []
    frames = decoded({"type": "video", "video": str(tmp_path / name)}, SimpleNamespace(), 3, facts)["video"]
    assert frames.mean(axis=(1, 2, 3)) == pytest.approx([0, 100, 200], abs=5)
    assert list(facts[0].timestamps) == [0, 1.25, 2.5]
