"""Checking every row before training, and counting what it holds."""

import multiprocessing
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

from hf_cp_trainer.data.collator import ChatCollator, TooLongError
from hf_cp_trainer.data.conversation import Conversation, RowError
from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.sequence.batch import IGNORE

ROWS_AT_ONCE = 32  # for a worker process


@dataclass
class Survey:
    lengths: dict[int, int | None] = field(default_factory=dict)  # of the rows that are kept; None if not measured
    dropped: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of labelled tokens, media tokens, and rows at the limit
    layouts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def joined(cls, parts: Iterable["Survey"]) -> "Survey":
        self = cls()
        for part in parts:
            self.lengths |= part.lengths
            self.dropped += part.dropped
            self.counts += part.counts
            self.layouts += part.layouts
        self.lengths, self.dropped = dict(sorted(self.lengths.items())), sorted(self.dropped)
        return self

    @property
    def known_lengths(self) -> list[int]:
        return [length for length in self.lengths.values() if length is not None]

    def share(self, kind: str) -> float:
        return self.counts[kind] / max(1, sum(self.known_lengths))


@dataclass(frozen=True)
class Surveyor:
    rows: Rows
    collator: ChatCollator
    decodes_media: bool
    drops_long_rows: bool

    def survey(self, indices: range, workers: int, shows_progress: bool) -> Survey:
        """Raises for the first bad row."""
        spans = [indices[first : first + ROWS_AT_ONCE] for first in range(0, len(indices), ROWS_AT_ONCE)]
        bar = {"delay": 3, "leave": False, "unit_scale": ROWS_AT_ONCE, "disable": None if shows_progress else True}
        return Survey.joined(tqdm(self._parts(spans, min(workers, len(spans) // 2)), "Rows", len(spans), **bar))

    def _parts(self, spans: list[range], workers: int) -> Iterator[Survey]:
        if workers < 2:
            yield from map(self.part, spans)
            return
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (self,)) as pool:
            yield from pool.map(_part, spans)

    def part(self, indices: range) -> Survey:
        found, collator = Survey(), self.collator
        for index in indices:
            read = collator.read(row := self.rows[index])
            found.layouts[read.layout] += 1
            if isinstance(read, Conversation) and read.media and not self.decodes_media:
                with row.named_in_errors():
                    collator.template.render(read)
                found.lengths[index] = None
                continue
            try:
                example = collator.encode(row)
            except RowError as error:
                if not (self.drops_long_rows and isinstance(error.__cause__, TooLongError)):
                    raise
                found.dropped.append(index)
                continue
            found.lengths[index] = len(example["input_ids"])
            found.counts["labelled"] += int((example["labels"] != IGNORE).sum())
            found.counts["media"] += int(torch.isin(example["input_ids"], collator.media_ids).sum())
            found.counts["cut"] += collator.truncate and len(example["input_ids"]) == collator.max_length
        return found


_ADOPTED: list[Surveyor] = []  # in a worker, which inherits it and needs no pickle


def _adopt(surveyor: Surveyor) -> None:
    torch.set_num_threads(1)
    _ADOPTED.append(surveyor)


def _part(indices: range) -> Survey:
    return _ADOPTED[0].part(indices)
