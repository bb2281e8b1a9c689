"""Whatever the template, the labels are what the model would generate, and nothing is dropped unannounced."""
# ruff: noqa: E501 (a row of a table stays on one line)

import random

import chats
import PIL.Image
import pytest
from chats import PLAIN_TEMPLATE, REAL, marked, reader, said

from hf_cp_trainer import ChatCollator
from hf_cp_trainer.data.excerpts import Excerpts
from hf_cp_trainer.data.template import ChatTemplate

TOOL = {"name": "fn", "description": "g", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
Q, A, RESULT = said("user", "Q"), said("assistant", "A"), said("tool", "RESULT")
THOUGHT, CALL = A | {"thinking": "R"}, {"name": "fn", "arguments": '{"a": 1}'}
CALLING = said("assistant", None, tool_calls=[CALL])
CHAT, THINKING = {"messages": [said("developer", "S"), Q, A, Q, A]}, {"messages": [Q, THOUGHT, Q, THOUGHT]}
TOOLS, INLINE = {"tools": [TOOL], "messages": [Q, CALLING, RESULT, A]}, said("assistant", "<think>\nR\n</think>\n\nA")
QWEN_CALL = '<tool_call>\n{"name": "fn", "arguments": {"a": 1}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("template", "row", "answers"),
    [
        ("qwen2_5", CHAT, ["A<|im_end|>"] * 2),
        ("qwen2_5", TOOLS, [QWEN_CALL, "A<|im_end|>"]),
        ("qwen3", THINKING, ["<think>\nR\n</think>\n\nA<|im_end|>"] * 2),
        ("qwen3", {"messages": [Q, THOUGHT, Q]}, ["<think>\nR\n</think>\n\nA<|im_end|>"]),
        ("qwen3_5_think", THINKING, ["R\n</think>\n\nA<|im_end|>"] * 2),
        ("gemma3", CHAT, ["A<end_of_turn>"] * 2),
        ("llama3_1", TOOLS, ['{"name": "fn", "parameters": {"a": 1}}<|eot_id|>', "A<|eot_id|>"]),
        ("phi3", CHAT, ["A<|end|>"] * 2),
        ("cohere2", CHAT, ["A<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"] * 2),
        ("smolvlm", CHAT, [" A<end_of_utterance>"] * 2),
        ("gptoss", TOOLS, [' to=functions.fn<|channel|>commentary json<|message|>{"a": 1}<|call|>', "<|channel|>final<|message|>A<|return|>"]),
        ("gemma4", {"tools": [TOOL], "messages": [Q, CALLING | {"content": "T"}, RESULT]}, ["<|tool_call>call:fn{a:1}<tool_call|><|tool_response>", "T<turn|>"]),
        ("glm4_7", TOOLS, ["</think><tool_call>fn<arg_key>a</arg_key><arg_value>1</arg_value></tool_call><|observation|>", "</think>A<|user|>"]),
        ("glm4_7", CHAT, ["</think>A<|user|>"] * 2),
        ("glm4_7", {"messages": [Q, said("assistant", "A\n"), Q, A]}, ["</think>A<|user|>"] * 2),
        ("smollm2", {"messages": [Q, INLINE]}, ["<think>\nR\n</think>\n\nA<|im_end|>"]),
    ],
)  # fmt: skip
def test_real_templates(template, row, answers):
    assert chats.labelled(row, reader(template)) == answers


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("qwen2_5", {"<|im_end|>"}),
        ("phi3", {"<|end|>"}),
        ("olmo3_instruct", {"<|im_end|>", "</s>"}),
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("glm4_7", {"<|user|>", "<|observation|>"}),
    ],
)
def test_stop_tokens(template, stops):
    assert ChatTemplate(reader(template)).stop_tokens == stops


def test_a_template_without_any_token_teaches_eos_after_the_last_answer():
    bare = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    assert chats.labelled(CHAT, chats.tokenizer(bare)) == ["A", "A</s>"]


def test_the_next_turns_opening_is_labelled_after_media_and_after_blanks():
    unclosed = chats.TEMPLATE.replace("{% endfor %}</s>", "{% endfor %}")
    row = {"messages": [said("user", "<image>Q"), said("assistant", "A\n")] * 2, "images": [PIL.Image.new("RGB", (8, 8))] * 2}  # fmt: skip
    assert chats.labelled(row, chats.processor(unclosed)) == ["A\n<s>", "A<s>"]


def test_an_end_of_turn_that_is_no_token_is_labelled():
    assert chats.labelled(CHAT, reader("gemma3", has_tokens=False)) == ["A<end_of_turn>"] * 2
    assert chats.labelled(TOOLS, reader("qwen2_5", has_tokens=False)) == [QWEN_CALL, "A<|im_end|>"]


def test_a_template_that_wants_arguments_as_text_gets_json():
    first, last = chats.labelled({"messages": TOOLS["messages"]}, reader("deepseekv3"))
    assert '\n{"a": 1}\n' in first and "RESULT" not in first + last and last.startswith("A<")
    printing = chats.TEMPLATE.replace("arguments | tojson", "arguments")
    assert chats.labelled(TOOLS, reader(printing)) == ['(fn {"a": 1})</s>', "A</s>"]


def test_a_processor_gives_strings_to_a_template_that_takes_no_parts():
    assert marked([CHAT], chats.processor(PLAIN_TEMPLATE)) == marked([CHAT])


@pytest.mark.parametrize(
    ("template", "row", "dropped"),
    [
        ("smollm2", CHAT | {"tools": [TOOL]}, "the list of tools"),
        ("smollm2", {"messages": [Q, CALLING]}, "tool calls"),
        ("smollm2", THINKING, "reasoning"),
        ("gemma4", THINKING, "reasoning"),  # it shows only that of a calling turn
        ("deepseek_r1_distill", {"messages": [Q, INLINE]}, "reasoning"),
        ("gptoss", {"messages": [Q, CALLING | {"tool_calls": [CALL, CALL]}]}, "a tool call of turn 2"),
        (PLAIN_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), CHAT, r"the text of turn 1 \("),
    ],
)
def test_a_template_that_drops_a_part_is_refused(template, row, dropped):
    with pytest.raises(ValueError, match=f"Row 1 .* drops {dropped}.*--chat-template"):
        marked([row], reader(template))


@pytest.mark.parametrize("template", [PLAIN_TEMPLATE, chats.TEMPLATE.replace("'<image>'", "''")])
def test_a_template_that_drops_media_is_refused(template):
    row = {"messages": [said("user", "<image>Q"), A], "images": [PIL.Image.new("RGB", (8, 8))]}
    with pytest.raises(ValueError, match="drops the media of turn 1"):
        marked([row], chats.processor(template))


NUMBERED = PLAIN_TEMPLATE.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}").replace("<s>assistant ", "<s>assistant {{ messages | length + 1 }} ")  # fmt: skip
SOME_TEMPLATES = ["qwen3", "gemma4", "gptoss", "deepseekv3", "glm4_7"]
ALL_TEMPLATES = [pytest.param(file.stem, marks=pytest.mark.full) for file in sorted(REAL.glob("*.jinja")) if file.stem not in SOME_TEMPLATES]  # fmt: skip


def long_chat(seed, questions, calls):
    draw = random.Random(seed)
    messages = []
    for _ in range(questions):
        messages.append(said("user", draw.choice(["Q", "A", "assistant A"])))
        while calls and draw.random() < 0.5:
            messages += [CALLING, RESULT]
        messages.append(A | {"weight": int(draw.random() < 0.8)})
    return {"messages": [*messages, Q, A]}


@pytest.mark.parametrize("template", [*SOME_TEMPLATES, pytest.param(NUMBERED, id="numbered"), *ALL_TEMPLATES])
def test_excerpts_give_the_labels_of_the_whole_conversation(monkeypatch, template):
    def outcome(row):
        try:
            return marked([row], tokenizer)
        except ValueError as error:
            return str(error)

    tokenizer = reader(template)
    rows = [long_chat(template, 8, calls) for calls in (False, True)]
    found = list(map(outcome, rows))
    monkeypatch.setattr(Excerpts, "around", lambda *_: iter(()))
    assert found == list(map(outcome, rows))


@pytest.mark.parametrize("kind", ["questions", "calls", "images"])
def test_labelling_is_linear_in_the_turns(monkeypatch, kind):
    def characters_rendered(count):
        row = {
            "questions": {"messages": [Q, A] * count},
            "calls": {"messages": [Q, *[CALLING, RESULT] * count, A]},
            "images": {"messages": [said("user", "<image>Q"), A] * count, "images": [PIL.Image.new("RGB", (8, 8))] * count},
        }[kind]  # fmt: skip
        texts.clear()
        collator.encode(row)
        return sum(map(len, texts))

    collator = ChatCollator(chats.processor() if kind == "images" else reader("qwen3"))
    texts = []
    text = ChatTemplate.text
    monkeypatch.setattr(ChatTemplate, "text", lambda *args, **kwargs: texts.append(text(*args, **kwargs)) or texts[-1])
    assert characters_rendered(150) < 13 * characters_rendered(15)
