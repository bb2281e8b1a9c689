"""Checking every row before training, and counting what it holds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm import tqdm

from hf_cp_trainer.data.collator import ChatCollator, TooLongError
from hf_cp_trainer.data.conversation import Conversation, RowError
from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.data.rendering import render
from hf_cp_trainer.data.workers import in_spans, map_in_processes
from hf_cp_trainer.sequence.batch import IGNORE

ROWS_AT_ONCE = 32  # for a worker process
MIN_TASKS = 128  # into which rows with media are divided, so that a few long videos go to different workers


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

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Survey":
        return cls(dict(stored["lengths"]), stored["dropped"], Counter(stored["counts"]), Counter(stored["layouts"]))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"lengths": list(self.lengths.items())}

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

    def survey(self, indices: range, has_media: bool, shows_progress: bool) -> Survey:
        """Check these rows in worker processes. Raises for the first bad one."""
        size = min(ROWS_AT_ONCE, 1 + len(indices) // MIN_TASKS) if has_media else ROWS_AT_ONCE
        spans = in_spans(indices, size)
        bar = {"delay": 3, "leave": False, "unit_scale": size, "disable": None if shows_progress else True}
        return Survey.joined(tqdm(map_in_processes(self.part, spans), "Rows", len(spans), **bar))

    def part(self, indices: range) -> Survey:
        found, collator = Survey(), self.collator
        for index in indices:
            read = collator.read(row := self.rows[index])
            found.layouts[read.layout] += 1
            if isinstance(read, Conversation) and read.media and not self.decodes_media:
                with row.named_in_errors():
                    render(collator.template, read)
                found.lengths[index] = None
                continue
            try:
                example = collator.tokens(row)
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
