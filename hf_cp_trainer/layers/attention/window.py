"""Sliding-window attention by halo exchange: a rank keeps its tokens, and each chunk borrows the keys just before it.

Each chunk behind its halo is a *window*. A rank attends within its windows, with all the heads, as one process would.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.schedule import KeyRanges, Schedule
from hf_cp_trainer.layers.attention.ulysses import StageState, Trace, Ulysses
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.tensors import copy_into, dense

LONGEST_HALO = 0.25  # as a share of a chunk


def suits_window(schedule: Schedule, q: Tensor) -> bool:
    """Whether halos are a better way than Ulysses. All ranks find the same."""
    context = schedule.context
    if context.config.strategy != "auto" or context.cp.size == 1:
        return False
    fits = q.numel() <= context.config.thresholds.exchanged_query_values
    return fits and 0 < schedule.lookback <= LONGEST_HALO * context.plan.layout.chunk_length


class Window:
    """One layer's attention, with the methods of `Ulysses`. Tensors are `[this rank's tokens, heads, dim]`."""

    def __init__(self, schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        context = schedule.context
        self.schedule = schedule
        self.halo_size = schedule.lookback
        self.chunk_length = context.plan.layout.chunk_length
        self.halo = context.plan.halo(self.halo_size)
        if schedule.of_windows is None:
            schedule.of_windows = _schedule_of_windows(schedule)
        self.local_attention = Ulysses(schedule.of_windows, scores, q, k, v)
        context.kernels["short-range attention"].add("halos")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Trace]:
        k, v = self._with_halos(k, v)
        out, trace = self.local_attention.forward(self._to_windows(q), k, v, sinks)
        return self._without_halos(out), trace

    def backward(
        self, dout: Tensor, out: Tensor, saved: Sequence[Tensor], sinks: Tensor | None, states: list[StageState]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        q, k, v = saved
        windows = [self._to_windows(q), *self._with_halos(k, v)]
        dq, dk, dv, dsinks = self.local_attention.backward(
            self._to_windows(dout), self._to_windows(out), windows, sinks, states
        )
        return self._without_halos(dq), self._return_halos(dk), self._return_halos(dv), dsinks

    def _with_halos(self, k: Tensor, v: Tensor) -> list[Tensor]:
        arriving = [self.halo.start(x) for x in (k, v)]
        return [self._to_windows(x, wait()) for x, wait in zip((k, v), arriving, strict=True)]

    def _return_halos(self, grad: Tensor) -> Tensor:
        """The adjoint of `_with_halos`: send the halos' gradients back to the tokens that they were borrowed from."""
        halos = self._by_window(grad)[:, : self.halo_size].flatten(0, 1)
        local = self._without_halos(grad)
        self.halo.add_adjoint(halos, total=local)
        return local

    def _to_windows(self, x: Tensor, halos: Tensor | None = None) -> Tensor:
        """Put each chunk behind its halo, or behind zeros."""
        chunks = x.unflatten(0, (-1, self.chunk_length))
        windows = x.new_empty(len(chunks), self.halo_size + self.chunk_length, *x.shape[1:])
        windows[:, : self.halo_size] = 0 if halos is None else halos.unflatten(0, (len(chunks), -1))
        copy_into(windows[:, self.halo_size :], chunks)
        return windows.flatten(0, 1)

    def _without_halos(self, windows: Tensor) -> Tensor:
        return dense(self._by_window(windows)[:, self.halo_size :]).flatten(0, 1)

    def _by_window(self, windows: Tensor) -> Tensor:
        return windows.unflatten(0, (-1, self.halo_size + self.chunk_length))


def _schedule_of_windows(schedule: Schedule) -> Schedule:
    """Return the schedule of one process whose sequences are this rank's windows.

    A halo's own queries are zeros, and their output is dropped.
    """
    context, halo_size = schedule.context, schedule.lookback
    layout = context.plan.layout
    window_starts = (layout.chunk_starts[layout.rank] - halo_size).repeat(layout.batch_size)[:, None]
    in_window = torch.arange(halo_size + layout.chunk_length)
    low = layout.chunks_with_halos(schedule.ranges.low, halo_size, before=-halo_size) - window_starts
    high = layout.chunks_with_halos(schedule.ranges.high, halo_size) - window_starts
    is_before_sequence = window_starts + in_window < 0  # those get a causal mask, so that one kernel covers them too
    high = torch.where(is_before_sequence, in_window + 1, high)
    non_padding = layout.chunks_with_halos(context.plan.segments.non_padding, halo_size, before=True)

    alone = Group(context.device)
    local = replace(context, plan=ShardPlan.of(alone, Segments.unpacked(non_padding)), ulysses=alone, ring=alone)
    return Schedule(KeyRanges(low.clamp(min=0), high.clamp(min=0)), local)
