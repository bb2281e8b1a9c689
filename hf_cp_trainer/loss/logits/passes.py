"""Lining several programs up, so that one pass of the head serves them all. This is planning, on the host.

A pass has *rows*, which are what the ranks divide and cut into chunks. Each token of a program is in a row of its own,
and programs that read the same logits have them in the same row:

    row                                 0  1  2  3
    logits[:-1].gather(-1, labels)      x  x  x
    logits[1:].logsumexp(-1)               x  x  x
    the head                            x  x  x  x

The head is a *column*. A teacher's head is another, and so is the same head if a row needs two tokens of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.loss.logits.assignment import TokenRanks, assign_ranks
from hf_cp_trainer.loss.logits.graph import Map, Projection, Selection
from hf_cp_trainer.loss.logits.program import Logits, Program, linearize, main_projection, projections, steps_after_head


class LinedUp(NamedTuple):
    """A program, and on the host the row of each of its tokens. The rows ascend."""

    program: Program
    rows: Tensor


class ColumnPart(NamedTuple):
    """Where a task finds some logits.

    Args:
        column: The index of the column that computes them.
        places: For each of the task's tokens on this rank, its place among the column's.
    """

    column: int
    places: Tensor


@dataclass(frozen=True)
class Task:
    """A part of a pass: a head, or what one program does after the heads.

    Args:
        program: Its last instruction gives the task's results.
        steps: The indices of the instructions that the task runs.
        ranks: Those of the program's tokens.
        rows: Those of this rank's tokens, counted among this rank's rows.
        logits: For the index of each projection that the steps read, where its values are.
    """

    program: Program
    steps: list[int]
    ranks: TokenRanks
    rows: Tensor
    logits: dict[int, ColumnPart] = field(default_factory=dict)

    @property
    def leaves(self) -> list[int]:
        """The indices of the leaves that the steps read."""
        inputs = {index for step in self.steps for index in self.program[step].inputs}
        return [index for index in sorted(inputs) if not isinstance(self.program[index].node, Map)]

    def tokens_in(self, rows: slice) -> slice:
        """Return which of its tokens on this rank are in these rows."""
        start, stop = torch.searchsorted(self.rows, self.rows.new_tensor([rows.start, rows.stop])).tolist()
        return slice(start, stop)


class Pass:
    """The plan of one run of the heads for several programs. Building it takes no communication.

    Args:
        programs: Between them they have a token in every row.

    Attributes:
        context: That of the first program's main projection.
        num_local_rows: How many rows this rank runs.
        columns: The tasks that give logits.
        reductions: A task for each program.
    """

    def __init__(self, programs: Sequence[LinedUp]) -> None:
        self.context = main_projection(programs[0].program).node.shard.context
        self._cp = self.context.plan.cp
        self._ranks = assign_ranks(_holders(programs), self._cp.size, self.context.config.thresholds)
        self._is_local = self._ranks == self._cp.rank
        self._local_numbers = self._is_local.cumsum(0) - 1
        self.num_local_rows = int(self._is_local.sum())

        columns: list[_Column] = []
        column_of = [
            {
                index: _place(columns, logits, x.rows, len(self._ranks))
                for index, logits in projections(x.program).items()
            }
            for x in programs
        ]
        self.columns = [self._column_task(column) for column in columns]
        self.reductions = list(map(self._reduction_task, programs, column_of))

    def _column_task(self, column: "_Column") -> Task:
        rows = (column.tokens >= 0).nonzero()[:, 0]
        program, steps = linearize([Selection(column.projection, column.tokens[rows])])
        return Task(program, steps, TokenRanks(self._cp, self._ranks[rows]), self._local_rows(rows))

    def _reduction_task(self, lined_up: LinedUp, column_of: dict[int, int]) -> Task:
        program, rows = lined_up
        local_rows = self._local_rows(rows)
        logits = {
            index: ColumnPart(column, torch.searchsorted(self.columns[column].rows, local_rows))
            for index, column in column_of.items()
        }
        return Task(program, steps_after_head(program), TokenRanks(self._cp, self._ranks[rows]), local_rows, logits)

    def _local_rows(self, rows: Tensor) -> Tensor:
        """Return those of the rows that this rank runs, counted among its own."""
        return self._local_numbers[rows[self._is_local[rows]]]


def rows_by_slot(programs: Sequence[Program]) -> list[Tensor]:
    """Return the row of each token, in any order, for programs that have the same main projection.

    A hidden state gets as many rows as any one program has tokens for it. So a chunk is no larger for any program.
    """
    slots = [logits.node.slots(logits.tokens) for logits in map(main_projection, programs)]
    repetitions = torch.cat([_count_earlier_equals(x) for x in slots])
    keys = torch.cat(slots) * max(map(len, slots)) + repetitions
    return list(keys.unique(return_inverse=True)[1].split([len(x) for x in slots]))


def _count_earlier_equals(values: Tensor) -> Tensor:
    """Return for each value how often it has come before."""
    in_order, order = values.sort(stable=True)
    counts = torch.arange(len(values), device="cpu") - torch.searchsorted(in_order, in_order)
    return torch.empty_like(counts).scatter_(0, order, counts)


def _holders(programs: Sequence[LinedUp]) -> Tensor:
    """Return for each row the rank that holds its hidden state, in the first program that has the row."""
    num_rows = max(int(x.rows[-1]) + 1 if len(x.rows) else 0 for x in programs)
    holders = torch.empty(num_rows, dtype=torch.long, device="cpu")
    for program, rows in reversed(programs):
        projection, tokens = main_projection(program)
        holders[rows] = projection.shard.ranks_of(projection.shard_tokens(tokens))
    return holders


class _Column(NamedTuple):
    """A projection, and its token in each row. That is -1 in a row for which it need not run."""

    projection: Projection
    tokens: Tensor

    def agrees_with(self, logits: Logits, rows: Tensor) -> bool:
        """Whether each of these rows is free, or has the same logits already."""
        if logits.node is not self.projection:
            return False
        own_tokens = self.tokens[rows]
        is_taken = own_tokens >= 0
        return self.projection.slots(own_tokens[is_taken]).equal(self.projection.slots(logits.tokens[is_taken]))


def _place(columns: list[_Column], logits: Logits, rows: Tensor, num_rows: int) -> int:
    """Put logits into these rows of the first column that can take them, or of a new one. Return its index."""
    index = next((index for index, column in enumerate(columns) if column.agrees_with(logits, rows)), len(columns))
    if index == len(columns):
        columns.append(_Column(logits.node, torch.full([num_rows], -1, device="cpu")))
    columns[index].tokens[rows] = logits.tokens
    return index
