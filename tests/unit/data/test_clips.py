"""Videos and sounds reach the model whole and in their places, from each layout."""

import chats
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
    )
    collator = ChatCollator(processor(kind), video_frames=3)
    first, *others = map(collator.encode, read_chats(rows))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    assert collator.tokenizer.decode(first["labels"][first["labels"] != -100]) == "Me</s>"
    assert collator.tokenizer.decode(first["input_ids"]).count(f"<{kind}>") > 1
