"""Attention that looks only a short way back: a rank keeps its tokens, and each chunk borrows a halo of keys.

A chunk behind its halo is a *line*. A rank attends within its lines, with all the heads, as one process would.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.attention import ulysses
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.sequence.documents import Documents
from hf_cp_trainer.sequence.zigzag import Zigzag
from hf_cp_trainer.tensors import copy_into, dense

LONGEST_HALO = 0.25  # as a share of a chunk


def suits_window(schedule: Schedule, q: Tensor) -> bool:
    """Whether halos are a better way than Ulysses. All ranks find the same."""
    context = schedule.context
    may = context.config.strategy == "auto" and context.cp.size > 1 and q.numel() <= ulysses.MOST_AT_ONCE
    return may and 0 < schedule.lookback <= LONGEST_HALO * context.layout.chunk


class Window:
    """One layer's attention, with the methods of `Ulysses`. Tensors are `[this rank's tokens, heads, dim]`."""

    def __init__(self, schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        context = schedule.context
        self.schedule, self.reach, self.chunk = schedule, schedule.lookback, context.layout.chunk
        schedule.of_lines = schedule.of_lines or _schedule_of_lines(schedule)
        self.within = ulysses.Ulysses(schedule.of_lines, scores, q, k, v)
        context.kernels["short-range attention"].add("halos")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, ulysses.Trace]:
        k, v = self._with_halos(k, v)
        out, trace = self.within.forward(self._lines(q), k, v, sinks)
        return self._tokens(out), trace

    def backward(
        self, dout: Tensor, out: Tensor, saved: Sequence[Tensor], sinks: Tensor | None, states: list[Any]
    ) -> list[Any]:
        lines = [self._lines(saved[0]), *self._with_halos(*saved[1:])]
        *grads, dsinks = self.within.backward(self._lines(dout), self._lines(out), lines, sinks, states)
        dq, dk, dv = map(self._tokens, grads)
        halos = [x.unflatten(0, (-1, self.reach + self.chunk))[:, : self.reach] for x in grads[1:]]
        for grad, part in zip((dk, dv), self._swap(halos, back=True), strict=True):
            self._tails(grad).add_(part)
        return [dq, dk, dv, dsinks]

    def _with_halos(self, k: Tensor, v: Tensor) -> list[Tensor]:
        return list(map(self._lines, (k, v), self._swap([self._tails(k), self._tails(v)])))

    def _tails(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.chunk))[:, -self.reach :]

    def _lines(self, x: Tensor, halos: Tensor | None = None) -> Tensor:
        """Put each chunk behind its halo, or behind zeros."""
        chunks = x.unflatten(0, (-1, self.chunk))
        lines = x.new_empty(len(chunks), self.reach + self.chunk, *x.shape[1:])
        lines[:, : self.reach] = 0 if halos is None else halos
        copy_into(lines[:, self.reach :], chunks)
        return lines.flatten(0, 1)

    def _tokens(self, lines: Tensor) -> Tensor:
        return dense(lines.unflatten(0, (-1, self.reach + self.chunk))[:, self.reach :]).flatten(0, 1)

    def _swap(self, parts: list[Tensor], back: bool = False) -> list[Tensor]:
        """Send the tails of k and v, `[chunks, reach, heads, dim]`, to the chunks that follow, or their gradients back.

        A rank's early chunk follows the previous rank's, and its late chunk the next rank's. A row's last tail becomes
        the halo of its first chunk, which sees none of it.
        """
        cp = self.schedule.context.cp
        neighbours = max(cp.rank - 1, 0), min(cp.rank + 1, cp.size - 1)
        counts = [neighbours.count(rank) for rank in range(cp.size)]
        x = torch.cat(parts, -1).unflatten(0, (-1, 2)).transpose(0, 1)  # [early and late, rows, reach, heads, width]
        x = cp.all_to_all(x, counts, counts).flip(0) if back else cp.all_to_all(x.flip(0), counts, counts)
        return list(x.transpose(0, 1).flatten(0, 1).split([part.shape[-1] for part in parts], -1))


def _schedule_of_lines(schedule: Schedule) -> Schedule:
    """The lines as the rows of one process. A halo's own queries are zeros, whose output is dropped."""
    context, layout, reach = schedule.context, schedule.context.layout, schedule.lookback
    starts = layout.columns[layout.rank, :: layout.chunk, None] - reach
    places = torch.arange(reach + layout.chunk)

    def in_lines(x: Tensor, before: int) -> Tensor:
        """`[rows, length]` to `[rows, 2, line]`. What lies before a row gets `before`, and what lies behind it 0."""
        padded = F.pad(F.pad(x, (0, layout.padded - layout.length)), (reach, 0), value=before)
        return padded[:, starts + reach + places]

    low, high = schedule.spans
    low = (in_lines(low, -reach) - starts).clamp(min=0)
    high = torch.where(starts + places < 0, places + 1, in_lines(high, 0) - starts).clamp(min=0)
    real = in_lines(context.documents.real, True).flatten(0, 1)
    alone = Group(context.cp.device)
    lines = replace(
        context, layout=Zigzag(*real.shape), documents=Documents(real, torch.zeros_like(real)), cp=alone, ulysses=alone,
        ring=alone, _cache={},
    )  # fmt: skip
    return Schedule((low.flatten(0, 1), high.flatten(0, 1)), lines)
