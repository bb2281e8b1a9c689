"""Rendering a conversation, after checking that the template keeps all of it."""

import re
from dataclasses import dataclass, replace

from hf_cp_trainer.data.answers import Span, find_answers
from hf_cp_trainer.data.conversation import Conversation, Message, Part, Tool, Turn
from hf_cp_trainer.data.excerpts import Excerpts
from hf_cp_trainer.data.template import OTHER_TEMPLATE, ChatTemplate

_MARKS = re.compile(r"mark\d{7}q7x")


@dataclass(frozen=True)
class Rendered:
    text: str
    messages: list[Message]  # as the template takes them
    answers: list[Span]  # in characters


def render(template: ChatTemplate, conversation: Conversation) -> Rendered:
    """Raises `ValueError` if the template fails on the conversation, or drops a part of it."""
    if not template.processor.chat_template:
        raise ValueError("the model has no chat template. Give one with `--chat-template`.")
    turns = [template.with_reasoning_apart(turn) for turn in conversation.turns]
    tools = conversation.tools
    text = template.text(turns, tools)
    if dropped := _first_dropped(template, turns, tools, text):
        raise ValueError(f"the chat template drops {dropped}. {OTHER_TEMPLATE}")
    return Rendered(text, template.messages(turns), find_answers(template, turns, tools, text))


def _first_dropped(template: ChatTemplate, turns: list[Turn], tools: list[Tool], text: str) -> str | None:
    """Reasoning before the last question or answer may go, as it does when the model is used."""
    last = max(number for number, turn in enumerate(turns) if turn.role in ("user", "assistant"))
    marks: dict[str, str] = {}  # what each stands in
    marked = template.text([_marked(turn, i + 1, i == last, marks) for i, turn in enumerate(turns)], tools)
    if missing := marks.keys() - set(_MARKS.findall(marked)):
        return marks[min(missing)]
    if tools and template.text(turns, []) == text:
        return "the list of tools"
    if any(turn.reasoning for turn in turns) and not template.shows_reasoning:
        return "reasoning"
    excerpts = Excerpts(turns)
    for number, turn in enumerate(turns):
        if turn.has_media:
            numbers = next(excerpts.around(number), range(len(turns)))
            in_excerpt = _shows_media(template, [turns[i] for i in numbers], tools, numbers.index(number))
            if not (in_excerpt or _shows_media(template, turns, tools, number)):
                return f"the media of turn {number + 1} ({turn.role})"
    return None


def _shows_media(template: ChatTemplate, turns: list[Turn], tools: list[Tool], number: int) -> bool:
    """Whether the text changes without each kind of media that `turns[number]` has."""
    turn = turns[number]
    if not template.takes_parts[turn.role]:
        return False
    text = template.tried(turns, tools)
    for kind in {part["type"] for part in turn.parts} - {"text"}:
        others = [part for part in turn.parts if part["type"] != kind] or [{"type": "text", "text": ""}]
        if template.tried([*turns[:number], replace(turn, parts=others), *turns[number + 1 :]], tools) == text:
            return False
    return True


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
