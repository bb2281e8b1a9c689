"""Finding in a rendered conversation what the model would generate.

A template is a program that may drop, move or rewrite what it is given. So a place is found by changing one thing in
the conversation, and seeing where the text first differs. That takes a few renderings for each answer, so they are
made of an excerpt of the conversation, whose text must then match the whole's.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from hf_cp_trainer.data.conversation import Tool, Turn
from hf_cp_trainer.data.excerpts import Excerpts
from hf_cp_trainer.data.template import MARK, ChatTemplate

CONTEXT = 12  # characters before a generation prompt, which tell it from the same words in a question
_BLANKS = re.compile(r"\s*")
_OPEN_TAG = re.compile(r"<[^>]*\Z")


class Span(NamedTuple):
    """Characters or tokens that the assistant generates."""

    start: int
    end: int
    is_labelled: bool

    def shifted(self, shift: int) -> "Span":
        return Span(self.start + shift, self.end + shift, self.is_labelled)


def find_answers(template: ChatTemplate, turns: list[Turn], tools: list[Tool], text: str) -> list[Span]:
    """Return the answers' spans in `text`, which is the template's rendering of `turns`."""
    if turns[0].role == "assistant":
        raise ValueError("it opens with an answer. Put a question before that.")
    excerpts = Excerpts(turns)
    whole = _Rendering(template, turns, tools, text)
    spans: list[Span] = []
    previous = None
    for number, turn in enumerate(turns):
        if turn.role == "assistant":
            floor = spans[-1].end if spans else 0
            for excerpt in excerpts.around(number):
                if found := whole.spans_by_excerpt(excerpt, previous, number, floor):
                    break
            else:
                found = whole.spans(number, floor)
            spans += found
            previous = number
    return spans


class _Rendering:
    """Some turns and their text."""

    def __init__(self, template: ChatTemplate, turns: list[Turn], tools: list[Tool], text: str) -> None:
        self.template = template
        self.turns = turns
        self.tools = tools
        self.text = text

    def spans(self, number: int, floor: int) -> list[Span]:
        """Return the spans of the answer `turns[number]`. `floor` is where the answer before it ends."""
        return list(self._spans_from(number, self._start(number, floor)))

    def spans_by_excerpt(self, numbers: list[int], previous: int | None, number: int, floor: int) -> list[Span] | None:
        """Find the spans from the turns `numbers` alone. `None` if those render otherwise after `previous`."""
        turns = [self.turns[i] for i in numbers]
        with suppress(ValueError):
            excerpt = _Rendering(self.template, turns, self.tools, self._render(turns))
            own_floor = 0 if previous is None else [*excerpt._spans_from(numbers.index(previous), 0)][-1].end
            spans = excerpt.spans(numbers.index(number), own_floor)
            if self.text.startswith(excerpt.text[own_floor : spans[-1].end], floor):
                return [span.shifted(floor - own_floor) for span in spans]
        return None

    def _render(self, turns: list[Turn], asks: bool = False) -> str:
        return self.template.text(turns, self.tools, asks)

    def _first_difference(self, number: int, turn: Turn) -> int:
        """Return where the text first differs if `turn` takes the place of `turns[number]`."""
        return _differs_at(self.text, self._render([*self.turns[:number], turn, *self.turns[number + 1 :]]))

    def _start(self, number: int, floor: int) -> int:
        """Return where an answer starts: after the generation prompt, or after as much of it as the text has."""
        prompt = self._render(self.turns[:number], asks=True)
        if self.text.startswith(prompt):
            return len(prompt)
        turn = self.turns[number]
        header = _differs_at(prompt, self._render(self.turns[:number]))
        calls = [call | {"name": MARK} for call in turn.calls]
        marked = turn.with_text(MARK if turn.text or not calls else "")
        first = self._first_difference(number, replace(marked, reasoning=turn.reasoning and MARK, calls=calls))
        ends = [x for x in range(len(prompt), header - 1, -1) if not _OPEN_TAG.search(prompt, header, x)]
        for begin, end in product((max(0, header - CONTEXT), header), ends):
            if begin < end and (found := self.text.rfind(prompt[begin:end], max(0, floor - CONTEXT), first)) >= 0:
                return max(floor, found + end - begin)
        return first

    def _spans_from(self, number: int, start: int) -> Iterator[Span]:
        """Yield an answer's spans. There are two if its text is moved to after its calls' results, as by Gemma 4."""
        turn = self.turns[number]
        end = start
        if turn.calls:
            end = self._end_of_calls(number)
            yield Span(start, end, turn.is_labelled)
        if turn.text or not turn.calls:
            said = turn.text.rstrip()
            last = self._first_difference(number, turn.with_text(said + MARK))
            if not turn.calls:
                yield Span(start, self._closed(max(start, last)), turn.is_labelled)
            elif last > end:
                yield Span(max(end, last - len(said.lstrip())), self._closed(last), turn.is_labelled)

    def _closed(self, end: int) -> int:
        """Return the end of the closing that follows `end`, or `end` if none does."""
        after = _BLANKS.match(self.text, end).end()  # type: ignore[union-attr]
        closings = [closing for closing in self.template.closings if self.text.startswith(closing, after)]
        return after + max(map(len, closings)) if closings else end

    def _end_of_calls(self, number: int) -> int:
        """Return where a turn's calls end: at the next closing, or where the text would if the turn were last."""
        turn = self.turns[number]
        marked = replace(turn, calls=[*turn.calls[:-1], turn.calls[-1] | {"name": MARK}])
        name = self._first_difference(number, marked)
        alone = self._render(self.turns[: number + 1]).rstrip()
        rest = alone[_differs_at(alone, self._render([*self.turns[:number], marked])) :]
        places = [self.text.find(closing, name) for closing in self.template.closings]
        ends = [self._closed(place) for place in places if place >= 0]
        for stop in filter(None, (rest, *self.template.added_tokens.findall(rest)[-1:])):
            if rest.endswith(stop) and (at := self.text.find(stop, name)) >= 0:
                ends.append(at + len(stop))
                break
        if not ends:
            raise ValueError(f"the calls of turn {number + 1} have no end in its text. Change `--chat-template`.")
        return min(ends)


def _differs_at(a: str, b: str) -> int:
    """Return the length of the common start. It is found by halves, since a text may have millions of characters."""
    low = 0
    high = min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
