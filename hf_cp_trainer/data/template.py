"""Rendering a conversation with a model's chat template, and finding in the text what the model would generate.

A template is a program that may drop, move or rewrite what it is given. So places are found by changing one thing in
the conversation, and seeing where the text first differs.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from hf_cp_trainer.data.conversation import Conversation, Part, Turn

MARK = "\ue000"  # a private-use character, which no template holds
CONTEXT = 12  # characters before a generation prompt, which tell it from the same words in a question
OTHER_TEMPLATE = "Give a template that has it with `--chat-template`, or take it out of the data."
_MARKS, _BLANKS = re.compile(r"mark\d{7}q7x"), re.compile(r"\s*")
_OPEN_TAG = re.compile(r"<[^>]*\Z")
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
    answers: list[
        tuple[int, int, bool]
    ]  # what the assistant says: its start and end in the text, and if it is labelled


class ChatTemplate:
    """The template of a processor or a tokenizer."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        added = sorted(map(str, self.tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._added = re.compile("|".join(re.escape(token) for token in added if token.strip()) or "(?!)")
        self._typed_roles: dict[str, bool] = {}  # whether a role's content is given as a list of parts
        for role in _PROBES:
            self._find_content_form(role)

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
                answers += [(*span, turn.is_labelled) for span in self._spans(turns, tools, text, number, start)]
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
            content: Any = turn.parts if turn.has_media or self._typed_roles[turn.role] else turn.text
            if turn.calls and not turn.text:
                content = None if style.no_text is None else type(content)()
            result = {"role": turn.role, "content": content}
            result |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
            return result | turn.answers | ({"tool_calls": list(map(call, turn.calls))} if turn.calls else {})

        def call(given: dict[str, Any]) -> dict[str, Any]:
            arguments = given["arguments"]
            arguments = json.dumps(arguments, ensure_ascii=False) if style.arguments_as_text else arguments
            return {"id": given["id"], "type": "function", "function": {"name": given["name"], "arguments": arguments}}

        return list(map(message, turns))

    # What the template can do

    def _find_content_form(self, role: str) -> None:
        """Parts for a processor and a string for a tokenizer, unless only the other form shows as plain text."""
        usual = self._typed_roles.get("user", self.processor is not self.tokenizer)
        for is_typed in (usual, not usual):
            self._typed_roles[role] = is_typed
            text = self._tried(_PROBES[role], [], Style())
            if MARK in text and f'"text": "{MARK}' not in text:
                return
        self._typed_roles[role] = usual

    @cached_property
    def _style(self) -> Style:
        for style in (Style(*choice) for choice in product((False, True), ("", None))):
            text = self._tried([_said("user", "a"), _calling(MARK)], [_TOOL], style)
            if MARK in text and "{'b': 1}" not in text:  # which is no JSON
                return style
        raise ValueError(f"the chat template drops tool calls. {OTHER_TEMPLATE}")

    @cached_property
    def _shows_reasoning(self) -> bool:
        answers = (replace(turn, reasoning=MARK) for turn in (_said("assistant", "b"), _calling("f")))
        return any(MARK in self._tried([_said("user", "a"), turn], [], Style()) for turn in answers)

    @cached_property
    def closings(self) -> set[str]:
        """What ends an answer: at the conversation's end, and before another question."""
        turns = [*_PROBES["assistant"], _said("user", "b")]
        last, inner = (self._tried(turns[:count], [], Style()).partition(MARK)[2].strip() for count in (2, 3))
        tokens = [self._added.match(rest) for rest in (last, inner)]
        whole = {last} if last and inner.startswith(last) else set()
        return whole | ({match[0] for match in tokens if match} if tokens[0] else set())

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The added tokens that open and close turns. Some tokenizers do not call them special."""
        found = self._added.findall(self._tried([*_PROBES["assistant"], _said("user", "b")], [], Style()))
        return set(found) - {"<think>", "</think>"}

    def _tried(self, turns: list[Turn], tools: list[Any], style: Style | None) -> str:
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
        """Reasoning before the last question or answer may go, as it does when the model is used."""
        last = max(number for number, turn in enumerate(turns) if turn.role in ("user", "assistant"))
        marks: dict[str, str] = {}  # what each stands in
        marked = self._text([_marked(turn, i + 1, i == last, marks) for i, turn in enumerate(turns)], tools)
        dropped = [marks[mark] for mark in sorted(marks.keys() - set(_MARKS.findall(marked)))]
        if tools and self._text(turns, []) == text:
            dropped.append("the list of tools")
        if any(turn.reasoning for turn in turns) and not self._shows_reasoning:
            dropped.append("reasoning")
        for number, turn in enumerate(turns):
            if turn.has_media and not self._shows_media(turns, tools, text, number):
                dropped.append(f"the media of turn {number + 1} ({turn.role})")
        if dropped:
            raise ValueError(f"the chat template drops {dropped[0]}. {OTHER_TEMPLATE}")

    def _shows_media(self, turns: list[Turn], tools: list[Any], text: str, number: int) -> bool:
        turn = turns[number]
        if not self._typed_roles[turn.role]:
            return False
        kinds = {part["type"] for part in turn.parts} - {"text"}
        others = ([part for part in turn.parts if part["type"] != kind] for kind in kinds)
        without = (_replaced(turns, number, replace(turn, parts=x or _said("", "").parts)) for x in others)
        return all(self._tried(fewer, tools, None) != text for fewer in without)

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
        first = _differs_at(text, self._text(_replaced(turns, number, marked), tools))
        ends = [x for x in range(len(prompt), header - 1, -1) if not _OPEN_TAG.search(prompt, header, x)]
        for begin, end in product((max(0, header - CONTEXT), header), ends):
            if begin < end and (found := text.rfind(prompt[begin:end], max(0, floor - CONTEXT), first)) >= 0:
                return max(floor, found + end - begin)
        return first

    def _spans(
        self, turns: list[Turn], tools: list[Any], text: str, number: int, start: int
    ) -> Iterator[tuple[int, int]]:
        """Up to what ends the turn. Gemma 4 moves the text of a calling turn to after the results."""
        turn, end = turns[number], start
        if turn.calls:
            yield start, (end := self._end_of_calls(turns, tools, text, number))
        if turn.text or not turn.calls:
            said = turn.text.rstrip()
            last = _differs_at(text, self._text(_replaced(turns, number, _with_text(turn, said + MARK)), tools))
            if not turn.calls:
                yield start, self._closed(text, max(start, last))
            elif last > end:
                yield max(end, last - len(said.lstrip())), self._closed(text, last)

    def _closed(self, text: str, end: int) -> int:
        after = _BLANKS.match(text, end).end()  # type: ignore[union-attr]
        return max((after + len(closing) for closing in self.closings if text.startswith(closing, after)), default=end)

    def _end_of_calls(self, turns: list[Turn], tools: list[Any], text: str, number: int) -> int:
        """At the first closing after the last call, or where the text would stop if the turn were the last."""
        turn = turns[number]
        marked = replace(turn, calls=[*turn.calls[:-1], turn.calls[-1] | {"name": MARK}])
        name = _differs_at(text, self._text(_replaced(turns, number, marked), tools))
        alone = self._text(turns[: number + 1], tools).rstrip()
        rest = alone[_differs_at(alone, self._text([*turns[:number], marked], tools)) :]
        ends = [self._closed(text, at) for closing in self.closings if (at := text.find(closing, name)) >= 0]
        for stop in filter(None, (rest, *self._added.findall(rest)[-1:])):
            if rest.endswith(stop) and (at := text.find(stop, name)) >= 0:
                ends.append(at + len(stop))
                break
        if not ends:
            raise ValueError(f"the calls of turn {number + 1} have no end in its text. Change `--chat-template`.")
        return min(ends)


def _said(role: str, text: str) -> Turn:
    return Turn(role, [{"type": "text", "text": text}])


def _with_text(turn: Turn, text: Any) -> Turn:
    return replace(turn, parts=[{"type": "text", "text": text}] if text else [])


def _calling(name: str) -> Turn:
    return Turn("assistant", calls=[{"id": "call00001", "name": name, "arguments": {"b": 1}}])


def _replaced(turns: list[Turn], number: int, turn: Turn) -> list[Turn]:
    return [*turns[:number], turn, *turns[number + 1 :]]


def _marked(turn: Turn, number: int, keeps_reasoning: bool, marks: dict[str, str]) -> Turn:
    """With a mark in all that must be kept. They are added to `marks`."""

    def mark(what: str) -> str:
        marks[new := f"mark{len(marks):07}q7x"] = what
        return new

    def part(given: Part) -> Part:
        if not (text := given.get("text")):
            return given
        what = f"the text of turn {number} ({turn.role})"
        if turn.role != "assistant" or "</think>" not in text:
            return given | {"text": mark(what) + text + mark(what)}
        inner = mark("reasoning") if keeps_reasoning else ""
        return given | {"text": text.replace("</think>", f"{inner}</think>", 1) + mark(what)}

    calls = [
        call | {"arguments": call["arguments"] | {"b": mark(f"a tool call of turn {number}")}} for call in turn.calls
    ]
    reasoning = turn.reasoning + (mark("reasoning") if turn.reasoning and keeps_reasoning else "")
    return replace(turn, parts=list(map(part, turn.parts)), calls=calls, reasoning=reasoning)


def _differs_at(a: str, b: str) -> int:
    """By halves, since a text may have millions of characters."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


_PARAMETERS = {"type": "object", "properties": {"b": {"type": "integer", "description": "c"}}, "required": ["b"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "g", "parameters": _PARAMETERS}}
_RESULT = replace(_said("tool", MARK), answers={"tool_call_id": "call00001", "name": "f"})
_PROBES = {  # each holds only its own role and those above it
    "user": [_said("user", MARK)],
    "system": [_said("system", MARK), _said("user", "a")],
    "assistant": [_said("user", "a"), _said("assistant", MARK)],
    "tool": [_said("user", "a"), _calling("f"), _RESULT],
}
