"""Short conversations in which a template renders a turn as it does in a long one."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator

from hf_cp_trainer.data.conversation import Turn


class Excerpts:
    """Cuts a conversation into its opening and its rounds. A round is an answer and the turns up to the next one.

    Templates look at a turn's neighbours, at the opening, and at whether a turn of some kind comes earlier or later:
    another question, a final answer, a tool's result. An excerpt keeps those facts with a few rounds.
    """

    def __init__(self, turns: list[Turn]) -> None:
        self._starts = [0, *(number for number, turn in enumerate(turns) if turn.role == "assistant" and number)]
        self._stops = [*self._starts[1:], len(turns)]
        firsts: dict[Hashable, int] = {}
        lasts: dict[Hashable, int] = {}
        for index, (start, stop) in enumerate(zip(self._starts, self._stops, strict=True)):
            for trait in _traits(turns[start:stop]):
                firsts.setdefault(trait, index)
                lasts[trait] = index
        self._firsts = set(firsts.values())
        self._lasts = set(lasts.values())

    def around(self, number: int) -> Iterator[list[int]]:
        """Yield the turns' numbers for a short excerpt and a longer one, with this turn's round and the one before."""
        index = bisect_right(self._starts, number) - 1
        short = {0, max(0, index - 1), index} | {later for later in self._lasts if later > index}
        longer = short | self._firsts | self._lasts | {max(0, index - 2), min(index + 1, len(self._starts) - 1)}
        for rounds in (short, longer):
            if len(rounds) < len(self._starts):
                yield [turn for kept in sorted(rounds) for turn in range(self._starts[kept], self._stops[kept])]


def _traits(turns: list[Turn]) -> Iterator[Hashable]:
    for turn in turns:
        yield turn.role, bool(turn.calls), bool(turn.reasoning)
        yield from (part["type"] for part in turn.parts)
