"""Checking every row before training, and counting what it holds."""

import re
from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from hf_cp_trainer.data.collator import ChatCollator, TooLongError
from hf_cp_trainer.data.conversation import Cut, Piece, RowError
from hf_cp_trainer.data.files import ExampleId, Rows
from hf_cp_trainer.data.prefixes import group_by_prefix, media_key, prefix_key
from hf_cp_trainer.data.workers import in_spans, map_in_processes
from hf_cp_trainer.plan.batch import IGNORE

ROWS_AT_ONCE = 32  # for a worker process
MIN_TASKS = 128  # into which slow rows are divided, so that a few long videos or books go to different workers
MAX_CAUSES = 30  # in a report
MAX_ROWS_NAMED = 50  # for each cause
_PARTICULARS = re.compile(r"\S*[/\\]\S*|\S+\.\w+|\d[\d,]*|\{.*\}| '[^']*'")  # paths, numbers and quoted values


class BadRow(NamedTuple):
    where: str
    cause: str


@dataclass
class Survey:
    """What the check found in some rows.

    Attributes:
        lengths: The tokens of each example that is kept, in order, or `None` if its media were not decoded.
        prefixes: The prefix key of each of those examples whose tokens are known.
        dropped: The rows that are over the length limit.
        bad_rows: The rows that cannot be trained on.
        skips_bad_rows: Whether those are left out, or stop the job.
        counts: Of `labelled` and `media` tokens, examples `cut` at the limit, and rows with `video` or `escapes`.
        layouts: The rows in each.
        ignored: For each key that is left out, the rows that have it.
    """

    lengths: dict[ExampleId, int | None] = field(default_factory=dict)
    prefixes: dict[ExampleId, bytes] = field(default_factory=dict)
    dropped: list[int] = field(default_factory=list)
    bad_rows: dict[int, BadRow] = field(default_factory=dict)
    skips_bad_rows: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)
    ignored: Counter[str] = field(default_factory=Counter)

    @classmethod
    def joined(cls, shares: Iterable["Survey"]) -> "Survey":
        """Merge the ranks' shares of all rows. Raises `RowError` for bad rows that are not skipped."""
        self = cls.merged(shares)
        if self.bad_rows and not (self.skips_bad_rows and self.lengths):
            hint = " `--bad_rows skip` leaves such rows out." if self.lengths else ""
            raise RowError("\n".join(self.report()) + hint)
        return self

    @classmethod
    def merged(cls, parts: Iterable["Survey"]) -> "Survey":
        """Add up surveys of different rows."""
        self = cls()
        for part in parts:
            self.lengths |= part.lengths
            self.prefixes |= part.prefixes
            self.dropped += part.dropped
            self.bad_rows |= part.bad_rows
            self.skips_bad_rows |= part.skips_bad_rows
            self.counts += part.counts
            self.layouts += part.layouts
            self.ignored += part.ignored
        self.lengths = dict(sorted(self.lengths.items()))
        self.dropped.sort()
        self.bad_rows = dict(sorted(self.bad_rows.items()))
        return self

    @classmethod
    def from_json(cls, stored: dict[str, Any], rows: Rows) -> "Survey":
        return cls(
            lengths={_example_id(example): length for *example, length in stored["lengths"]},
            prefixes={_example_id(example): b64decode(key) for *example, key in stored["prefixes"]},
            dropped=stored["dropped"],
            bad_rows={row: BadRow(rows.where(row), cause) for row, cause in stored["bad_rows"]},
            skips_bad_rows=stored["skips_bad_rows"],
            **{name: Counter(stored[name]) for name in ("counts", "layouts", "ignored")},
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "lengths": [[row, *cut, length] for (row, cut), length in self.lengths.items()],
            "prefixes": [[row, *cut, b64encode(key).decode()] for (row, cut), key in self.prefixes.items()],
            "bad_rows": [[row, bad.cause] for row, bad in self.bad_rows.items()],
        }

    @property
    def kept_rows(self) -> list[int]:
        return list(dict.fromkeys(example.row for example in self.lengths))

    @property
    def known_lengths(self) -> list[int]:
        return [length for length in self.lengths.values() if length is not None]

    def share(self, kind: str) -> float:
        """Return the fraction of all tokens that are `labelled`, or that are `media`."""
        return self.counts[kind] / max(1, sum(self.known_lengths))

    def shared_tokens(self, budget: int | None) -> int:
        """Return the tokens that packs save on common prefixes. The default `budget` is twice the longest example."""
        lengths = [self.lengths[example] or 0 for example in self.prefixes]
        groups = group_by_prefix(lengths, list(self.prefixes.values()), budget or 2 * max(lengths, default=1))
        return sum(sum(lengths[example] for example in group.examples) - group.tokens for group in groups)

    def report(self) -> list[str]:
        """Return a line for each cause of bad rows: the first such row with its message, and then the others."""
        by_cause: dict[str, list[BadRow]] = defaultdict(list)
        for bad in self.bad_rows.values():
            by_cause[_PARTICULARS.sub("", bad.cause)].append(bad)
        lines = []
        for first, *others in list(by_cause.values())[:MAX_CAUSES]:
            line = f"{first.where}: {' '.join(first.cause.split())}"
            if others:
                file = first.where[first.where.index(" of ") :]
                names = [other.where.removeprefix("Row ").removesuffix(file) for other in others[:MAX_ROWS_NAMED]]
                more = " and more" if len(others) > MAX_ROWS_NAMED else ""
                line += f" Likewise {len(others):,} other row(s): {', '.join(names)}{more}."
            lines.append(line)
        if len(by_cause) > MAX_CAUSES:
            lines.append(f"There are {len(by_cause) - MAX_CAUSES:,} more causes, and {len(self.bad_rows):,} bad rows.")
        return lines


def _example_id(stored: list[Any]) -> ExampleId:
    row, *cut = stored
    return ExampleId(row, Cut(*cut) if len(cut) == len(Cut._fields) else Piece(*cut))


@dataclass(frozen=True)
class Surveyor:
    """Checks rows by making their examples.

    Attributes:
        rows: Of `read_chats`.
        collator: Makes the examples.
        decodes_media: Whether media are checked and measured.
        drops_long_rows: Whether a row over the collator's limit is dropped, and is no bad row.
        skips_bad_rows: Whether bad rows are left out, or stop the job.
    """

    rows: Rows
    collator: ChatCollator
    decodes_media: bool = True
    drops_long_rows: bool = False
    skips_bad_rows: bool = False
    _checked_media: set[bytes] = field(default_factory=set, init=False)  # the keys of the videos that have been decoded

    def survey(self, indices: range, has_media: bool, shows_progress: bool) -> Survey:
        """Check these rows in worker processes."""
        may_be_slow = has_media or self.collator.split_text
        size = min(ROWS_AT_ONCE, 1 + len(indices) // MIN_TASKS) if may_be_slow else ROWS_AT_ONCE
        spans = in_spans(indices, size)
        bar = {"delay": 3, "leave": False, "unit_scale": size, "disable": None if shows_progress else True}
        return Survey.merged(tqdm(map_in_processes(self.part, spans), "Rows", len(spans), **bar))

    def part(self, indices: range) -> Survey:
        """Check these rows in this process."""
        return Survey.merged(map(self._checked, indices))

    def _checked(self, index: int) -> Survey:
        found = Survey(skips_bad_rows=self.skips_bad_rows)
        try:
            return self._measured(index)
        except RowError as error:
            if self.drops_long_rows and isinstance(error.__cause__, TooLongError):
                found.dropped.append(index)
            else:
                where = self.rows.where(index)
                found.bad_rows[index] = BadRow(where, str(error).removeprefix(f"{where}: "))
        return found

    def _measured(self, index: int) -> Survey:
        collator = self.collator
        row = self.rows[index]
        read = collator.read(row)
        found = Survey(layouts=Counter([read.layout]), ignored=Counter(read.ignored))
        found.counts["video"] += any(part["type"] == "video" for part in read.media)
        found.counts["escapes"] += read.has_escapes
        if read.media and not self.decodes_media:
            found.lengths = {ExampleId(index, cut): None for cut in collator.cuts(row)}
            return found
        with row.named_in_errors():
            media = media_key(read.media)
        for cut, example in collator.examples(row, "skip" if media in self._checked_media else "check"):
            ids = example["input_ids"]
            found.lengths[ExampleId(index, cut)] = len(ids)
            found.prefixes[ExampleId(index, cut)] = prefix_key(ids, collator.media_ids, read.media)
            found.counts["labelled"] += int((example["labels"] != IGNORE).sum())
            found.counts["media"] += int(torch.isin(ids, collator.media_ids).sum())
            found.counts["cut"] += collator.truncate and len(ids) == collator.max_length
        if found.counts["video"]:
            self._checked_media.add(media)
        return found
