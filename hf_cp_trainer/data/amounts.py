"""How much of a `DATA` argument is taken: `NAME#500` is a count of rows, and `NAME:2` is a weight."""

import os
import random
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
MAX_DRAWN_ROWS = 10**8  # their list is held in memory
_SUFFIX = re.compile(r"(.+)([#:][^#:/]*)", re.DOTALL)
_AMOUNT = re.compile(r"#[0-9]+|:([0-9]+\.?[0-9]*|\.[0-9]+)")


class DataName(NamedTuple):
    """A `DATA` argument.

    Attributes:
        path: A file, a folder or a hub name.
        suffix: Its count or its weight as it was typed, if it has one.
    """

    path: str
    suffix: str = ""

    @classmethod
    def parse(cls, name: str) -> "DataName":
        """Split off the suffix, unless a path exists as it was typed."""
        match = _SUFFIX.fullmatch(name)
        if match is None or _exists(name):
            return cls(name)
        path, suffix = match.groups()
        is_number = bool(_AMOUNT.fullmatch(suffix))
        if is_number and float(suffix[1:]) > 0:
            return cls(path, suffix)
        if is_number or _exists(path):
            raise ValueError(
                f"{name} ends in `{suffix}`, which is no count and no weight. Give a count of rows as in "
                f"`{path}#500`, or a weight above 0 as in `{path}:0.5`."
            )
        return cls(name)

    def __str__(self) -> str:
        return self.path + self.suffix

    def count(self, available: int) -> int:
        """Return how many rows an epoch takes. A weight's product is rounded, and takes at least one row."""
        if not self.suffix:
            return available
        count = float(self.suffix[1:]) * (1 if self.suffix.startswith("#") else available)
        if count > MAX_DRAWN_ROWS:
            raise ValueError(f"{self} asks for more than {MAX_DRAWN_ROWS:,} rows. Ask for fewer, and run more epochs.")
        return max(1, round(count))

    def draw(self, rows: Sequence[Item], seed: str) -> list[Item]:
        """Return an epoch's rows: as many whole copies as fit, and then a sample without repeats, each in order."""
        if not self.suffix:
            return list(rows)
        if not rows:
            raise ValueError(f"No row is left for {self}: all are held out, dropped or skipped. Leave it out.")
        copies, rest = divmod(self.count(len(rows)), len(rows))
        sample = sorted(random.Random(seed).sample(range(len(rows)), rest))
        return [*rows] * copies + [rows[index] for index in sample]


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))
