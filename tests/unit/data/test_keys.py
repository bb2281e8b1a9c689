"""A key is understood, or is listed as metadata, or stops the job by name."""
# ruff: noqa: E501 (a row of a table stays on one line)

import chats
import pytest
from chats import marked, said

from hf_cp_trainer import ChatCollator, read_chats

ASK, REPLY = said("user", "Name a bird."), said("assistant", "A blackbird.")
CHAT = {"messages": [ASK, REPLY]}
ALPACA = {"instruction": "Name a bird.", "output": "A blackbird."}
CLEAN = "<s>user Name a bird.</s><s>assistant {A blackbird.</s>}"


@pytest.mark.parametrize(
    ("row", "more"),
    [
        (CHAT, {"id": 7, "prompt_id": "f0e37", "source": "Open Assistant, second release", "score": 8.5, "num_turns": 1}),
        (CHAT, {"prompt": "Name a bird.", "response": "A blackbird.", "category": "Open QA"}),
        (CHAT, {"problem": "Name a bird.", "answer": "blackbird", "context_length": 12, "video_id": "a.mp4"}),
        (CHAT, {"meta": {"note": "Written on a rainy day."}, "custom_instruction": False, "train": True, "weight": 1}),
        (CHAT, {"dialog": [ASK, REPLY], "batch": "b-17", "flags": ["short", "no code"], "settings": {"top_p": 0.9}}),
        (CHAT, {"avatarurl": "https://a.example/b.png", "modelname": "GPT 4 Turbo Preview 2", "task": "Name and Describe Garden Birds"}),
        (CHAT, {"solution": "Any bird will do, such as the wren.", "generations": ["An owl, I think."], "reasoning": "off", "tool_choice": "auto"}),
        (CHAT, {"label": {"ability": ["biology"]}, "channel": "birds", "kind": "问答", "url": "http://a.example/" + "b" * 600}),
        (ALPACA, {"train": "TRUE", "weight": "1.0", "answer_from": "human", "source": "Smith et al. 2020, made from seed tasks", "gen_input_configs": {"template": "<s>user \n"}}),
        (ALPACA, {"text": "Below is a task.\n### Instruction:\nName a bird.\n### Response:\nA blackbird.", "tags": '["a", "b"]'}),
    ],
)  # fmt: skip
def test_metadata_need_no_flag_and_are_listed(row, more):
    assert marked([row | more]) == [CLEAN]
    assert ChatCollator(chats.tokenizer()).read(row | more).ignored == set(more)


def test_a_crawls_and_a_logs_metadata_need_no_flag():
    crawl = {
        "text": "Rain",
        "url": "http://a.example/wiki/File:Rain.jpg",
        "title": "On the rain, and why it falls",
        "language_score": 0.9,
    }
    log = {"messages": [ASK | {"country": "Côte d'Ivoire", "toxic": False}, REPLY | {"name": "Ann", "refusal": None}]}
    assert marked([crawl, log]) == ["{Rain</s>}", CLEAN]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"question": "2 + 2?", "completion": "4"}, "question"),
        ({"frage": "Hallo", "response": "Tag"}, "frage"),
        ({"prompt": "Write about rain.", "text": "Rain"}, "prompt"),
        ({"text": "2 + 2", "answer": 5}, "answer"),
        (ALPACA | {"context": "Birds"}, "context"),
        (ALPACA | {"task": "Answer as a poet would."}, "task"),
        (ALPACA | {"question_title": "Which birds sing at dusk?"}, "question_title"),
        (ALPACA | {"artikel": "Die Amsel singt, und zwar am Abend."}, "artikel"),
        (ALPACA | {"背景": "乌鸫在傍晚唱歌"}, "背景"),
        (ALPACA | {"choices": ["Owl", "Wren"]}, "choices"),
        (ALPACA | {"extra": {"passage": "Owl"}}, "extra"),
        ({"title": "Which birds sing at dusk?", "response": "Blackbirds."}, "title"),
        (ALPACA | {"context": "A blackbird."}, "context"),
        (ALPACA | {"source": "The blackbird sings at dusk."}, "source"),
        (ALPACA | {"additional_info": "The reader is five years old."}, "additional_info"),
        (ALPACA | {"solution": "It is black, and it sings."}, "solution"),
        (ALPACA | {"B": "Wren"}, "b"),
        (ALPACA | {"retrievedContext": "Birds"}, "retrievedcontext"),
        (CHAT | {"systemPrompt": "Be brief"}, "systemprompt"),
        (CHAT | {"train_on_last_only": True}, "train_on_last_only"),
        (CHAT | {"trainable_turns": [0]}, "trainable_turns"),
        (CHAT | {"tools": [{"function": {"name": "f"}, "description": "It finds a bird."}]}, "description"),
        ({"messages": [ASK, REPLY | {"toolCalls": [{"name": "b"}]}]}, "toolcalls"),
        ({"messages": [ASK, REPLY | {"use": "false"}]}, "use"),
        (CHAT | {"instruction": "Answer in French."}, "instruction"),
        (CHAT | {"file_name": "bird.jpg"}, "file_name"),
        (CHAT | {"photo": {"bytes": b"\x89PNG", "path": None}}, "photo"),
        (CHAT | {"train": False}, "train"),
        (CHAT | {"sample_weight": 0.2}, "sample_weight"),
        ({"messages": [ASK, REPLY | {"masked": True}]}, "masked"),
        ({"messages": [ASK, REPLY | {"use": 0}]}, "use"),
        ({"messages": [ASK, REPLY | {"train_detail": [{"begin_offset": 0, "train": False}]}]}, "train_detail"),
        ({"messages": [ASK | {"images": ["bird.jpg"]}, REPLY]}, "images"),
        ({"messages": [said("user", [{"type": "text", "text": "Hi", "hint": "Owl"}]), REPLY]}, "hint"),
        ({"messages": [ASK, REPLY | {"tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}]}, "kwargs"),
        ({"conversation": [{"human": "Hi", "assistant": "Hello", "system": "Be brief."}]}, "system"),
    ],
)  # fmt: skip
def test_a_key_that_could_be_a_part_of_the_example_stops_until_it_is_ignored(row, key):
    with pytest.raises(ValueError, match=f"its `{key}` would be left out.*--columns {key}=.*--ignore_columns {key}"):
        marked([row])
    assert key in ChatCollator(chats.tokenizer()).read(read_chats([row], ignore_columns=[key.upper()])[0]).ignored


def test_ignoring_a_column_leaves_the_parts_key_of_that_name():
    row = {"messages": [said("user", [{"type": "text", "text": ASK["content"]}]), REPLY], "text": "On birds."}
    assert marked(read_chats([row], ignore_columns=["text"])) == [CLEAN]


def test_keys_of_rows_and_messages_can_be_renamed():
    rows = [{"Question": "Name a bird.", "answer": "A blackbird."}, {"log": [{"who": x["role"], "text": x["content"]} for x in (ASK, REPLY)]}]  # fmt: skip
    columns = {"question": "instruction", "Answer": "output", "log": "messages", "who": "role", "text": "content"}
    assert marked(read_chats(rows, columns=columns)) == [CLEAN] * 2
    with pytest.raises(ValueError, match="two of its keys are read as `output`"):
        marked(read_chats([ALPACA | {"answer": "An owl."}], columns=columns))
