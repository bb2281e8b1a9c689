"""Rendering a conversation with a model's chat template, and finding in the text what the model would generate.

A template is a program that may drop, move or rewrite what it is given. So places are found by changing one thing in
the conversation, and seeing where the text first differs.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from os.path import commonprefix
from typing import Any

from hf_cp_trainer.data.conversation import Conversation, Turn

MARK = "\ue000"  # a private-use character, which no template holds
CONTEXT = 12  # characters before a generation prompt, which tell it from the same words in a question
OTHER_TEMPLATE = "Give a template that has it with `--chat-template`, or take it out of the data."
_THINKING = re.compile(r"<think>\n?(.*?)\n?</think>\n*", re.DOTALL)


@dataclass(frozen=True)
class Style:
    """How a template wants a turn that calls tools."""

    arguments_as_text: bool = False
    no_text: str | None = ""


@dataclass(frozen=True)
class Rendered:
    text: str
    messages: list[dict[str, Any]]  # as the template takes them
    answers: list[tuple[int, int, bool]]  # of each assistant turn: its start and end in the text, and if it is labelled


class ChatTemplate:
    """The template of a processor or a tokenizer."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        added = sorted(map(str, self.tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._added = re.compile("|".join(re.escape(token) for token in added if token.strip()) or "(?!)")

    def render(self, conversation: Conversation) -> Rendered:
        if not self.processor.chat_template:
            raise ValueError("the model has no chat template. Give one with `--chat-template`.")
        turns, tools = list(map(self.with_reasoning_apart, conversation.turns)), conversation.tools
        text = self._text(turns, tools)
        self._check_nothing_is_dropped(turns, tools, text)
        answers: list[tuple[int, int, bool]] = []
        for number, turn in enumerate(turns):
            if turn.role == "assistant":
                start = self._start(turns, tools, text, number, answers[-1][1] if answers else 0)
                answers.append((start, self._end(turns, tools, text, number, start), turn.is_labelled))
        return Rendered(text, self._messages(turns, self._style if any(x.calls for x in turns) else Style()), answers)

    def _text(self, turns: list[Turn], tools: list[Any], asks: bool = False, style: Style | None = None) -> str:
        style = style or (self._style if any(turn.calls for turn in turns) else Style())
        options = {"tokenize": False, "add_generation_prompt": asks} | ({"tools": tools} if tools else {})
        try:
            return self.processor.apply_chat_template(self._messages(turns, style), **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(
                f"the chat template fails on it ({error}). Change the row, or `--chat-template`."
            ) from error

    def _messages(self, turns: list[Turn], style: Style) -> list[dict[str, Any]]:
        def message(turn: Turn) -> dict[str, Any]:
            content: Any = turn.text if self.processor is self.tokenizer else turn.parts
            result = {"role": turn.role, "content": content if turn.text or not turn.calls else style.no_text}
            result |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
            if self.processor is not self.tokenizer and result["content"] == "":
                result["content"] = []
            return result | turn.answers | ({"tool_calls": list(map(call, turn.calls))} if turn.calls else {})

        def call(given: dict[str, Any]) -> dict[str, Any]:
            arguments = given["arguments"]
            arguments = json.dumps(arguments, ensure_ascii=False) if style.arguments_as_text else arguments
            return {"id": given["id"], "type": "function", "function": {"name": given["name"], "arguments": arguments}}

        return list(map(message, turns))

    # What the template can do

    @cached_property
    def _style(self) -> Style:
        turns = [
            _said("user", "a"),
            Turn("assistant", calls=[{"id": "call00001", "name": MARK, "arguments": {"b": 1}}]),
        ]
        tools = [{"type": "function", "function": {"name": "f", "description": "g", "parameters": _PARAMETERS}}]
        for style in (Style(*choice) for choice in product((False, True), ("", None))):
            if MARK in self._tried(turns, tools, style):
                return style
        raise ValueError(f"the chat template drops tool calls. {OTHER_TEMPLATE}")

    @cached_property
    def _shows_reasoning(self) -> bool:
        return MARK in self._tried([_said("user", "a"), replace(_said("assistant", "b"), reasoning=MARK)], [], Style())

    @cached_property
    def _turn_ends(self) -> set[str]:
        """The tokens that follow an answer: at the conversation's end, and before another question."""
        turns = [_said("user", "a"), _said("assistant", MARK), _said("user", "b")]
        rests = [self._tried(turns[:count], [], Style()).partition(MARK)[2].lstrip() for count in (2, 3)]
        found = [self._added.match(rest) for rest in rests]
        return {match[0] for match in found if match} if found[0] else set()

    def _tried(self, turns: list[Turn], tools: list[Any], style: Style) -> str:
        try:
            return self._text(turns, tools, style=style)
        except ValueError:
            return ""

    def with_reasoning_apart(self, turn: Turn) -> Turn:
        if turn.role == "assistant" and not turn.reasoning and (match := _THINKING.match(turn.text)):
            if self._shows_reasoning:
                return replace(_with_text(turn, turn.text[match.end() :]), reasoning=match[1])
        return turn

    def _check_nothing_is_dropped(self, turns: list[Turn], tools: list[Any], text: str) -> None:
        marks = {number: f"mark{number}q7x" for number, turn in enumerate(turns) if turn.text}
        marked = self._text([_extended(x, marks[i]) if i in marks else x for i, x in enumerate(turns)], tools)
        for number in (number for number, mark in marks.items() if mark not in marked):
            raise ValueError(
                f"the chat template drops the text of turn {number + 1} ({turns[number].role}). {OTHER_TEMPLATE}"
            )
        if tools and self._text(turns, []) == text:
            raise ValueError(f"the chat template drops the list of tools. {OTHER_TEMPLATE}")
        if any(turn.reasoning for turn in turns) and not self._shows_reasoning:
            raise ValueError(f"the chat template drops reasoning. {OTHER_TEMPLATE}")

    # Where an answer lies

    def _start(self, turns: list[Turn], tools: list[Any], text: str, number: int, floor: int) -> int:
        """After the generation prompt, or after as much of it as the whole conversation's text has."""
        if number == 0:
            raise ValueError("it opens with an answer. Put a question before that.")
        prompt = self._text(turns[:number], tools, asks=True)
        if text.startswith(prompt):
            return len(prompt)
        turn, header = turns[number], _differs_at(prompt, self._text(turns[:number], tools))
        calls = [call | {"name": MARK} for call in turn.calls]
        marked = replace(
            _with_text(turn, (turn.text or not calls) and MARK), reasoning=turn.reasoning and MARK, calls=calls
        )
        first = _differs_at(text, self._text([*turns[:number], marked, *turns[number + 1 :]], tools))
        for begin, end in product((max(0, header - CONTEXT), header), range(len(prompt), header - 1, -1)):
            if begin < end and (found := text.rfind(prompt[begin:end], max(0, floor - CONTEXT), first)) >= 0:
                return max(floor, found + end - begin)
        return first

    def _end(self, turns: list[Turn], tools: list[Any], text: str, number: int, start: int) -> int:
        """After the token that ends the turn."""
        turn, ends = turns[number], set(self._turn_ends)
        if turn.calls:
            marked = replace(turn, calls=[*turn.calls[:-1], turn.calls[-1] | {"name": MARK}])
            alone = self._text(turns[: number + 1], tools).rstrip()
            ends |= {token for token in self._added.findall(alone)[-1:] if alone.endswith(token)}
        else:
            marked = _with_text(turn, turn.text.rstrip() + MARK)
        last = _differs_at(text, self._text([*turns[:number], marked, *turns[number + 1 :]], tools))
        if last == len(text) and turn.calls:
            raise ValueError(f"the chat template drops a tool call of turn {number + 1}. {OTHER_TEMPLATE}")
        end = next((match for match in self._added.finditer(text, max(start, last)) if match[0] in ends), None)
        return end.end() if end and (turn.calls or not text[last : end.start()].strip()) else max(start, last)


_PARAMETERS = {"type": "object", "properties": {"b": {"type": "integer", "description": "c"}}, "required": ["b"]}


def _said(role: str, text: str) -> Turn:
    return Turn(role, [{"type": "text", "text": text}])


def _with_text(turn: Turn, text: Any) -> Turn:
    return replace(turn, parts=[{"type": "text", "text": text}] if text else [])


def _extended(turn: Turn, mark: str) -> Turn:
    """With the mark after its last text."""
    last = max(i for i, part in enumerate(turn.parts) if part["type"] == "text")
    return replace(turn, parts=[x | {"text": x["text"] + mark} if i == last else x for i, x in enumerate(turn.parts)])


def _differs_at(a: str, b: str) -> int:
    return len(commonprefix([a, b]))  # noqa: RUF071
