"""Rendering a conversation so that the template keeps all of it, in several examples if one would lose reasoning.

What a template keeps is found by putting a mark in each piece, and looking for the marks in its text.
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from hf_cp_trainer.data.answers import Span, find_answers
from hf_cp_trainer.data.conversation import WHOLE, Call, Conversation, Cut, Message, Part, Tool, Turn
from hf_cp_trainer.data.excerpts import Excerpts
from hf_cp_trainer.data.template import OTHER_TEMPLATE, ChatTemplate, Openings

_MARKS = re.compile(r"mark\d{7}q7x")
_REASONING = "reasoning"


@dataclass(frozen=True)
class Rendered:
    """An example as the template writes it.

    Attributes:
        text: With a placeholder for each image, video and sound.
        messages: Its turns, as the template took them.
        answers: In characters of the text.
    """

    text: str
    messages: list[Message]
    answers: list[Span]


class _Piece(NamedTuple):
    """A turn's text, its reasoning or one of its calls. `what` names it in errors."""

    turn: int
    what: str


def cut_for_reasoning(template: ChatTemplate, conversation: Conversation) -> list[Cut]:
    """Return the examples, in order, in which each labelled answer keeps its reasoning. Most conversations have one.

    Many templates drop the reasoning before the last question, as it is dropped when the model is used. An answer that
    would lose it is trained in an example that ends before that question.
    """
    if not any(turn.is_labelled and (turn.reasoning or "</think>" in turn.text) for turn in conversation.turns):
        return [WHOLE]
    turns = _prepared(template, conversation, WHOLE)

    def losing(stop: int) -> list[int]:
        lost, _ = _lost_pieces(template, turns[:stop], conversation.tools)
        return [piece.turn for piece in lost if piece.what == _REASONING]

    cuts = []
    stop = len(turns)
    lost = losing(stop)
    while lost and lost[-1] + 1 < stop:  # reasoning that is lost even in the last turn is refused by `render`
        answer = lost[-1]
        end = _end_of_exchange(turns, answer)
        if end >= stop or answer in (lost := losing(end)):
            end = answer + 1
            lost = losing(end)
        cuts.append(Cut(end, stop))
        stop = end
    if not cuts:
        return [WHOLE]
    cuts.append(Cut(0, stop))
    return [cut for cut in reversed(cuts) if any(turn.is_labelled for turn in turns[cut.start : cut.stop])]


def render(template: ChatTemplate, conversation: Conversation, cut: Cut) -> Rendered:
    """Render one example of a conversation. Raises `ValueError` if the template fails, or drops a part of it."""
    turns = _prepared(template, conversation, cut)
    tools = conversation.tools
    text = template.text(turns, tools)
    lost, needs_prompt = _lost_pieces(template, turns, tools)
    dropped = lost[0].what if lost else _dropped_input(template, turns, tools, text)
    if dropped:
        hint = " `--ignore_columns reasoning_content` leaves that key out." if dropped == _REASONING else ""
        raise ValueError(f"the chat template drops {dropped}. {OTHER_TEMPLATE}{hint}")
    answers = find_answers(template, turns, tools, text)
    if needs_prompt:
        text, answers = _continued_from_prompt(template, turns, tools, text, answers)
    if template.openings and answers:
        text, answers = _ended_by_openings(template.openings, turns, text, answers)
    return Rendered(text, template.messages(turns), answers)


def render_prompt(template: ChatTemplate, conversation: Conversation) -> Rendered:
    """Render all but a conversation's last answer, up to the generation prompt. It is checked as `render` checks."""
    render(template, conversation, WHOLE)
    turns = _prepared(template, conversation, WHOLE)[:-1]
    return Rendered(template.text(turns, conversation.tools, asks=True), template.messages(turns), [])


def _ended_by_openings(openings: Openings, turns: list[Turn], text: str, answers: list[Span]) -> tuple[str, list[Span]]:
    """Teach the model to stop where the template closes no answer: it ends each by opening the next turn."""
    if turns[-1].role == "assistant" and not text[answers[-1].end :].strip():
        ending = openings.after_calls if turns[-1].calls else openings.after_text
        text = text[: answers[-1].end] + ending
    opening = re.compile(rf"\s*({'|'.join(re.escape(token.strip()) for token in openings)})")
    ended = []
    for answer in answers:
        match = opening.match(text, answer.end)
        ended.append(answer._replace(end=match.end()) if match else answer)
    return text, ended


def _prepared(template: ChatTemplate, conversation: Conversation, cut: Cut) -> list[Turn]:
    """Return the example's turns. Answers before its start are not labelled."""
    if not template.processor.chat_template:
        raise ValueError("the model has no chat template. Give one with `--chat-template`.")
    turns = [template.with_reasoning_apart(turn) for turn in conversation.turns[: cut.stop]]
    return [replace(turn, is_labelled=False) for turn in turns[: cut.start]] + turns[cut.start :]


def _end_of_exchange(turns: list[Turn], answer: int) -> int:
    """Return the turn after the last answer that follows this one with no question in between."""
    last = answer
    for number in range(answer, len(turns)):
        if turns[number].role == "user":
            break
        if turns[number].role == "assistant":
            last = number
    return last + 1


def _lost_pieces(template: ChatTemplate, turns: list[Turn], tools: list[Tool]) -> tuple[list[_Piece], bool]:
    """Return what the template drops, and whether the last answer's generation prompt has more than the whole text.

    The reasoning of an answer that is not labelled may go.
    """
    pieces: dict[str, _Piece] = {}
    marked = [_marked(turn, number, pieces) for number, turn in enumerate(turns)]
    shown = set(_MARKS.findall(template.text(marked, tools)))
    in_prompt = set()
    if len(shown) < len(pieces) and [turn.role for turn in turns[-2:]] == ["tool", "assistant"]:
        in_prompt = set(_MARKS.findall(template.text(marked[:-1], tools, asks=True))) - shown
    lost = [piece for mark, piece in pieces.items() if mark not in shown and mark not in in_prompt]
    return [piece for piece in lost if piece.what != _REASONING or turns[piece.turn].is_labelled], bool(in_prompt)


def _continued_from_prompt(
    template: ChatTemplate, turns: list[Turn], tools: list[Tool], text: str, answers: list[Span]
) -> tuple[str, list[Span]]:
    """Put the last answer behind its generation prompt. gpt-oss drops its calls' reasoning once it has answered."""
    before = template.text(turns[:-1], tools)
    prompt = template.text(turns[:-1], tools, asks=True)
    earlier = find_answers(template, turns[:-1], tools, before)
    if not prompt.startswith(before[: earlier[-1].end]):
        raise ValueError(f"the chat template drops reasoning. {OTHER_TEMPLATE}")
    own = answers[len(earlier) :]
    shift = len(prompt) - own[0].start
    return prompt + text[own[0].start :], earlier + [span.shifted(shift) for span in own]


def _dropped_input(template: ChatTemplate, turns: list[Turn], tools: list[Tool], text: str) -> str | None:
    """Name the tools or the media that the template drops, if any. Those can carry no mark."""
    if tools and template.text(turns, []) == text:
        return "the list of tools"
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


def _marked(turn: Turn, number: int, pieces: dict[str, _Piece]) -> Turn:
    """Return the turn with a mark in each of its pieces. The marks are added to `pieces`."""

    def mark(what: str) -> str:
        new = f"mark{len(pieces):07}q7x"
        pieces[new] = _Piece(number, what)
        return new

    def part(given: Part) -> Part:
        if not (text := given.get("text")):
            return given
        what = f"the text of turn {number + 1} ({turn.role})"
        thought, closing, said = text.partition("</think>")
        if turn.role != "assistant" or not closing:
            return given | {"text": mark(what) + text + mark(what)}
        inner = mark(_REASONING) if thought.replace("<think>", "").strip() else ""
        return given | {"text": thought + inner + closing + said + mark(what)}

    def call(given: Call) -> Call:
        return given | {"arguments": given["arguments"] | {"b": mark(f"a tool call of turn {number + 1}")}}

    calls = list(map(call, turn.calls))
    reasoning = turn.reasoning + (mark(_REASONING) if turn.reasoning.strip() else "")
    return replace(turn, parts=list(map(part, turn.parts)), calls=calls, reasoning=reasoning)
