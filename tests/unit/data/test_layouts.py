"""One conversation gives the same ids and labels in every layout, and a bad row is named with its remedy."""
# ruff: noqa: E501 (a row of a table stays on one line)

import json

import chats
import PIL.Image
import pytest
from chats import marked, said, write

from hf_cp_trainer import ChatCollator, read_chats

HI, HELLO, ASK, THREE = (
    said("user", "Hi"),
    said("assistant", "Hello"),
    said("user", "Add.\n1, 2"),
    said("assistant", "3"),
)
BRIEF, TURNS = said("system", "Be brief."), [HI, HELLO, ASK, THREE]
SCHEMA = {"name": "f", "description": "g", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOL, CALL = {"type": "function", "function": SCHEMA}, {"name": "f", "arguments": {"a": 1}}
TEXT_CALL, WHO, ME = {"name": "f", "arguments": '{"a": 1}'}, {"type": "text", "text": "Who?"}, said("assistant", "Me")


def share(*turns):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names.get(x["role"], x["role"]), "value": x["content"]} for x in turns]


def calling(call, **content):
    return {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}], **content}


SAME = {
    "<s>system Be brief.</s><s>user Hi</s><s>assistant {Hello</s>}<s>user Add.\n1, 2</s><s>assistant {3</s>}": [
        {"messages": [BRIEF, *TURNS], "id": 7, "tools": "[]", "images": None, "parallel_tool_calls": False},
        {"messages": [said("developer", "Be brief."), HI, HELLO | {"weight": 1}, ASK, THREE]},
        {"messages": [said(x["role"], [{"type": "text", "text": x["content"]}]) for x in (BRIEF, *TURNS)]},
        {"system": "Be brief.", "messages": TURNS},
        {"system": "Be brief.", "conversations": share(*TURNS)},
        {"conversations": share(BRIEF, *TURNS), "system": ""},
        {"conversations": [BRIEF, *TURNS]},
        {"messages": {key: [x[key] for x in (BRIEF, *TURNS)] for key in ("role", "content")}},
        {"conversations": share(BRIEF, *TURNS), "messages": [BRIEF, *TURNS]},
        {"system": "Be brief.", "conversation": [{"human": "Hi", "assistant": "Hello"}, {"human": "Add.\n1, 2", "assistant": "3"}]},
        {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Hello"]]},
        {"query": "Add.\n1, 2", "response": "3", "system": "Be brief.", "history": [["Hi", "Hello"]]},
        {"prompt": [BRIEF, HI], "completion": [HELLO, ASK, THREE]},
        {"system_prompt": "Be brief.", "conversations": share(*TURNS)},
        {"system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}], "messages": TURNS},
        {"MESSAGES": [{"Role": x["role"].upper(), "Content": [{"Type": "Text", "Text": x["content"]}]} for x in (BRIEF, *TURNS)]},
        {"messages": [said(x["role"], [{"type": "text", "value": x["content"]}]) for x in (BRIEF, *TURNS)]},
    ],
    "<s>user Hi</s><s>assistant Hello</s><s>user Add.\n1, 2</s><s>assistant {3</s>}": [
        *({"messages": [HI, HELLO | {"weight": off}, ASK, THREE]} for off in (0, 0.0, "0", "False")),
        *({"messages": [HI, HELLO | {key: False}, ASK, THREE]} for key in ("loss", "train", "loss_weight", "step_loss_mask")),
        {"prompt": [HI, HELLO, ASK], "completion": [THREE]},
    ],
    f"<s>tools {json.dumps([TOOL])}</s>"
    '<s>user Hi</s><s>assistant {(f {"a": 1})</s>}<s>tool 2</s><s>assistant {3</s>}': [
        {"tools": [TOOL], "messages": [HI, calling(TEXT_CALL, content=None), said("tool", "2", tool_call_id="1"), THREE]},
        {"tools": [TOOL], "messages": [HI, calling(CALL), said("tool", "2", name="f"), THREE]},
        {"functions": [SCHEMA], "messages": [HI, said("assistant", "", function_call=TEXT_CALL), said("function", "2"), THREE]},
        {"tools": json.dumps([TOOL]), "messages": [HI, said("tool_call", json.dumps(CALL)), said("tool_response", "2"), THREE]},
        {"tools": json.dumps([SCHEMA]), "conversations": share(HI, said("function_call", json.dumps(CALL)), said("observation", "2"), THREE)},
        {"tools": [{"name": "f", "description": "g", "input_schema": SCHEMA["parameters"], "cache_control": {"type": "ephemeral"}}], "messages": [HI, said("assistant", [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]), said("user", [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "2"}]}]), THREE]},
        {"tools": [TOOL], "messages": [HI, said("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]), said("tool", [{"type": "text", "value": "2"}]), THREE]},
    ],
    '<s>user Hi</s><s>assistant {Hello(f {"a": 1})(f {"a": 1})</s>}': [
        {"messages": [HI, HELLO | {"tool_calls": [CALL, TEXT_CALL]}]},
        {"messages": [HI, said("tool_call", json.dumps(CALL)), HELLO, said("tool_call", '{"name": "f", "parameters": {"a": 1}}')]},
        {"messages": [HI, HELLO, *[said("tool_call", json.dumps(CALL))] * 2]},
    ],
    "<s>user Hi</s><s>assistant {<think>\n1 + 2\n</think>\n\n3</s>}": [
        *({"messages": [HI, THREE | {key: "1 + 2"}]} for key in ("reasoning_content", "thinking", "reasoning")),
        {"messages": [HI, said("assistant", "<think>\n1 + 2\n</think>\n\n3")]},
        *({"messages": [HI, said("assistant", [part, {"type": "text", "text": "3"}])]} for part in ({"type": "thinking", "thinking": "1 + 2", "signature": "Zm9v"}, {"type": "reasoning", "value": "1 + 2"}, {"type": "reasoning", "summary": [{"type": "summary_text", "text": "1 + 2"}]}, {"type": "thinking", "thinking": [{"type": "text", "text": "1 + 2"}]})),
    ],
    "<s>user Hi</s><s>assistant {[]</s>}": [{"instruction": "Hi", "input": float("nan"), "output": "[]", "history": "[]"}],
    "Ice is{ cold.</s>}": [{"prompt": "Ice is", "completion": " cold."}],
    "{Ice is cold.</s>}": [{"text": "Ice is cold."}, {"text": "Ice is cold.</s>"}, {"response": "Ice is cold."}, {"messages": [said("assistant", "Ice is cold.")]}],
    "<s>user Is <audio> a tag?</s><s>assistant {<video>, <bbox> and <img>p.png</img> are.</s>}": [{"instruction": "Is <audio> a tag?", "output": "<video>, <bbox> and <img>p.png</img> are."}],
    "<s>user <image><image><image><image>Who?</s><s>assistant {Me</s>}": [
        {"messages": [said("user", [{"type": "image"}, WHO]), ME], "images": ["p.png"]},
        {"messages": [said("user", [{"type": "image", "path": "p.png"}, WHO]), ME]},
        {"messages": [said("user", [{"type": "image_url", "image_url": {"url": "p.png"}}, WHO]), ME]},
        {"messages": [said("user", "<image>Who?"), ME], "images": ["p.png"]},
        {"instruction": "<image>Who?", "output": "Me", "images": ["p.png"]},
        {"instruction": "<image>Who?", "output": "Me", "images": [".\\p.png"]},
        {"query": "<img>p.png</img>Who?", "response": "Me"},
        {"messages": [said("user", [{"type": "image_url", "value": "p.png"}, WHO]), ME]},
        {"image": "p.png", "conversations": share(said("user", "<image>\nWho?"), ME)},
        {"image": "p.png", "conversations": share(said("user", "Who?\n<image>"), ME)},
        {"conversation": [{"human": "<image>Who?", "assistant": "Me"}], "images": ["p.png"]},
        {"prompt": [said("user", [{"type": "image"}, WHO])], "completion": [ME], "images": ["p.png"]},
    ],
    "<s>user A<image><image><image><image>B<image><image><image><image></s><s>assistant {Me</s>}": [
        {"messages": [said("user", "A<image>B<image>"), ME], "images": ["p.png", "p.png"]},
        {"messages": [said("user", "A<image>B<IMG>p.png</IMG>"), ME], "images": ["p.png"]},
        {"conversations": share(said("user", "A<image>\nB\n<image>"), ME), "image": ["p.png", "p.png"]},
    ],
}  # fmt: skip
BAD = [
    ({"prompt": "Ice is", "chosen": " cold.", "rejected": " hot."}, "--method dpo"),
    ({"messages": TURNS, "rejected_response": "4"}, "preference"),
    ({"messages": TURNS, "label": False}, "--method kto"),
    ({"messages": TURNS, "kto_tag": True}, "--method kto"),
    ({"prompt": "Ice is"}, "nothing to label"),
    ({"prompt": [HI]}, "nothing to label"),
    ({"messages": [HI, HELLO | {"weight": 0}]}, "nothing to label"),
    ({"messages": [HI, HELLO | {"weight": 0.5}]}, "Give 0 or 1"),
    ({"messages": [HI, HELLO | {"loss_scale": 2}]}, "Give 0 or 1"),
    ({"messages": [HI, HELLO | {"weight": 1, "loss": False}]}, "disagree"),
    ({"messages": [HI | {"loss": True}, HELLO]}, "in a user turn"),
    ({"messages": TURNS, "conversations": share(HI, THREE)}, "Keep one layout"),
    ({"prompt": "Hi", "completion": [HELLO]}, "in the same way"),
    ({"system": "Be long.", "messages": [BRIEF, *TURNS]}, "Keep one of them"),
    ({"messages": [said("robot", "Hi"), HELLO]}, "the role is 'robot'"),
    ({"messages": [HI, calling({"name": "f", "arguments": "{a"})]}, "`arguments` is not JSON"),
    ({"messages": TURNS, "tools": "[f"}, "`tools` is not JSON"),
    ({"messages": [said("user", "<image><image>"), ME], "images": ["p.png"]}, "one item for each"),
    ({"messages": [said("user", "<image>"), ME]}, "one item for each"),
    ({"messages": [HI, said("assistant", "<image>")], "images": ["p.png"]}, "one item for each"),
    ({"messages": [HI, said("assistant", [{"type": "image", "path": "p.png"}])]}, "nothing to label"),
    ({"messages": [HI, said("assistant", [{"type": "image", "path": "p.png"}, WHO])]}, "an answer holds media"),
    ({"messages": [said("user", "Who?\n<image>"), ME], "images": []}, "one item for each"),
    ({"messages": [said("user", "<image>"), ME], "images": ["q.png"]}, "q.png does not exist"),
    ({"messages": [said("user", "<image>"), ME], "images": ["rows.jsonl"]}, "cannot identify"),
    ({"messages": [said("user", "<video>"), ME], "videos": ["p.png"]}, "takes no video"),
    ({"query": "<video>p.mp4</video>Who?", "response": "Me"}, "takes no video"),
    (
        {"query": "<image>Who?", "response": "Me", "image": "p.png", "second_file": "q.png"},
        "`second_file` would be left out",
    ),
    ({"messages": TURNS, "objects": {"bbox": [[1, 2, 3, 4]]}}, "Write the boxes"),
    ({"messages": [said("user", "<image>"), said("assistant", "<bbox>")], "images": ["p.png"]}, "Write the boxes"),
    ({"text": "<s>user Hi</s><s>assistant Hello</s>"}, "template may have been applied"),
    ({"messages": [said("user", "Hi"), ME], "images": ["p.png"]}, "--media_first"),
    ({"text": "<image> Rain", "images": ["p.png"]}, "`images` would be left out"),
    ({"question": "2 + 2?", "response": "4", "system_prompt": "Be brief."}, "`question` would be left out"),
    ({"text": "Hi", "output": "Hello"}, "`output` would be left out"),
    ({"text": "\ud83d"}, "half a character"),
    ({"messages": TURNS, "history": [["a", "b"]]}, "`history` would be left out"),
    ({"messages": TURNS, "weight": 0.5}, "rows have no weights"),
    ({"messages": TURNS, "chat_template_kwargs": {"enable_thinking": False}}, "--chat-template"),
    ({"messages": TURNS, "prompt": "Hi", "completion": "Bye"}, "`completion` would be left out"),
    ({"messages": [BRIEF, *TURNS], "conversations": share(said("system", "Be long."), *TURNS)}, "Keep one layout"),
    ({"instruction": "Hi", "output": ["good", "bad"]}, "is no text"),
    ({"instruction": "Hi", "output": "3", "response": "4"}, "disagree"),
    ({"instruction": "Hi", "history": [["a", "b"]]}, "nothing to label"),
    ({"messages": [said("user", [{"type": "file", "file": "a.pdf"}]), ME]}, "is unknown"),
    ({"prompt": str([HI]), "completion": str([HELLO])}, "is not JSON"),
    ({"question": "Hi"}, "layout is unknown"),
    ("Hi", "no JSON object"),
]


@pytest.fixture
def folder(tmp_path):
    PIL.Image.new("RGB", (16, 16), "red").save(tmp_path / "p.png")
    return tmp_path


@pytest.mark.parametrize("text", SAME, ids=range(len(SAME)))
def test_layouts_agree(folder, text):
    for reader in [chats.processor()] + [chats.tokenizer()] * ("<image>" not in text):
        assert marked(write(folder, *SAME[text]), reader) == [text] * len(SAME[text])


@pytest.mark.parametrize(("row", "cause"), BAD)
def test_a_bad_row_is_named(folder, row, cause):
    with pytest.raises(ValueError, match=f"Row 2 of .*rows.jsonl: .*{cause}"):
        marked(write(folder, {"messages": TURNS}, row), chats.processor())


def test_a_photo_is_upright_from_a_file_and_from_its_bytes(folder):
    photo, turned = PIL.Image.linear_gradient("L"), PIL.Image.Exif()
    turned[PIL.Image.ExifTags.Base.Orientation] = 3
    photo.rotate(180).save(folder / "p.png", exif=turned)
    items = [photo, "p.png", {"bytes": (folder / "p.png").read_bytes()}]
    rows = read_chats([{"instruction": "<image>", "output": "Me", "images": [x]} for x in items], media_dir=folder)
    upright, *others = (example["pixel_values"] for example in map(ChatCollator(chats.processor()).encode, rows))
    assert all(map(upright.equal, others))


def test_untagged_media_open_the_first_question_when_asked(folder):
    rows = [{"messages": [BRIEF, said("user", text), ME], "images": ["p.png"]} for text in ("Who?", "<image>Who?")]
    untagged, tagged = marked(write(folder, *rows), chats.processor(), media_first=True)
    assert untagged == tagged


def test_a_long_row_is_cut_only_when_asked_and_never_through_media(folder):
    file = write(folder, {"messages": [HI, HELLO, said("user", "<image>"), ME], "images": ["p.png"]})
    with pytest.raises(ValueError, match=r"Row 1 .* the limit is 30"):
        marked(file, chats.processor(), max_length=30)
    with pytest.raises(ValueError, match="A cut would lose media"):
        marked(file, chats.processor(), max_length=34, truncate=True)
    assert marked(write(folder, {"messages": TURNS}), max_length=23, truncate=True) == [
        "<s>user Hi</s><s>assistant {Hel}"
    ]
