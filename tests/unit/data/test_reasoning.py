"""Each answer is trained once, with its reasoning, on the context that it would have had at inference."""

import random

import chats
import PIL.Image
import pytest
import torch
from chats import reader, said

from hf_cp_trainer import ChatCollator, PackingCollator, read_chats
from hf_cp_trainer.data.amounts import DataName
from hf_cp_trainer.data.mixture import Ingredient, Mixture, examples_of
from hf_cp_trainer.data.survey import Survey, Surveyor

Q, A = said("user", "Q"), said("assistant", "A")
THOUGHT = A | {"reasoning_content": "R"}
TWICE = {"messages": [Q, THOUGHT, Q, THOUGHT]}


def conversation(draw, calls):
    messages = []
    for _ in range(draw.randint(2, 4)):
        messages.append(said("user", f"Q{len(messages)}."))
        while calls and draw.random() < 0.5:
            call = {"id": f"c{len(messages)}", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
            messages.append(said("assistant", "", reasoning_content=f"R{len(messages)}.", tool_calls=[call]))
            messages.append(said("tool", "T", name="f", tool_call_id=call["id"]))
        messages.append(said("assistant", f"A{len(messages)}.", reasoning_content=f"R{len(messages)}."))
    return messages


@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "glm4_7", "nemotron_3_nano"])
def test_each_answer_has_its_reasoning_and_its_own_prompt(template, calls):
    tokenizer = reader(template)
    messages = conversation(random.Random(template), calls)
    found = []
    for _, example in ChatCollator(tokenizer).examples({"messages": messages}):
        is_on = (example["labels"] != -100).int()
        starts, ends = torch.diff(is_on, prepend=is_on[:1], append=0 * is_on[:1]).nonzero().view(-1, 2).T
        ids = example["input_ids"]
        found += [(tokenizer.decode(ids[:a]), tokenizer.decode(ids[a:b])) for a, b in zip(starts, ends, strict=True)]
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    for number, (context, answer) in zip(answers, found, strict=True):
        assert context == tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True, tokenize=False)
        assert f"R{number}." in answer and messages[number]["content"] in answer


@pytest.mark.parametrize(
    ("template", "messages", "count"),
    [
        ("qwen3", [Q, A, Q, A, Q, THOUGHT], 1),
        ("qwen3", [Q, THOUGHT | {"weight": 0}, Q, THOUGHT], 1),
        ("qwen3", [Q, said("assistant", "<think>\n\n</think>\n\nA"), Q, A], 1),
        ("qwen3", [Q, A, Q, said("assistant", "<think>\nR\n</think>\n\nA"), Q, A, Q, A], 2),
        (chats.TEMPLATE, [Q, THOUGHT] * 3, 1),
    ],
)
def test_a_conversation_is_split_only_where_reasoning_would_be_lost(template, messages, count):
    assert len(ChatCollator(reader(template)).cuts({"messages": messages})) == count


def test_a_script_gets_each_example_as_a_sequence_or_a_document():
    padding, packing = (ChatCollator(reader("qwen3"), packing=x) for x in (False, True))
    lengths = padding([TWICE])["attention_mask"].sum(1).tolist()
    pack = packing([TWICE])
    assert len(lengths) == 2 and pack["position_ids"].tolist() == [[*range(lengths[0]), *range(lengths[1])]]
    assert packing.lengths([TWICE]) == [sum(lengths)]
    torch.testing.assert_close(PackingCollator()([packing.encode(TWICE)]), pack)
    apart = packing.split([{"text": "a"}, TWICE])[1:]
    assert packing.lengths(apart) == lengths
    torch.testing.assert_close(packing(apart), pack)


def test_each_example_has_the_media_before_its_end():
    template = chats.TEMPLATE.replace("if m.reasoning_content", "if m.reasoning_content and loop.last")
    row = {
        "messages": [said("user", "<image>"), THOUGHT] * 2,
        "images": [PIL.Image.new("RGB", (8, 8), x) for x in ("red", "blue")],
    }
    red, again, blue = ChatCollator(chats.processor(template))([row])["pixel_values"]
    assert red.equal(again) and not red.equal(blue)


def test_truncation_leaves_out_the_examples_beyond_the_limit():
    (first, _) = ChatCollator(reader("qwen3")).split([TWICE])
    limit = ChatCollator(reader("qwen3")).lengths([first])[0] // 4 * 3
    assert ChatCollator(reader("qwen3"), max_length=limit, truncate=True).lengths([TWICE]) == [limit]


def test_held_out_examples_share_no_conversation_with_the_others():
    rows = read_chats([TWICE] * 4)
    collator = ChatCollator(reader("qwen3"))
    survey = Survey.joined([Surveyor(rows, collator).part(range(4))])
    (portion,) = Mixture([Ingredient(DataName("rows"), 4)], eval_rows=1, seed=0).portions(rows, survey.lengths)
    train, evaluation = examples_of(portion.train), examples_of(portion.evaluation)
    assert [x.row for x in train] == [0, 0, 1, 1, 2, 2] and [x.row for x in evaluation] == [3, 3]
    assert collator.lengths(rows.select(train)) == [survey.lengths[x] for x in train]
