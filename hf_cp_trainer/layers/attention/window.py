"""Sliding-window attention by halo exchange: a rank keeps its tokens, and each chunk fetches the keys just before it.

A halo followed by its chunk is a *window*. A rank attends within its windows, with all the heads, as one process would.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.schedule import KeyRanges, Schedule
from hf_cp_trainer.layers.attention.ulysses import AttentionGradients, ForwardState, StageState, Ulysses
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.tensors import copy_into, dense

MAX_HALO_FRACTION = 0.25  # of a chunk


def suits_window(schedule: Schedule, q: Tensor) -> bool:
    """Whether to exchange halos instead of running Ulysses. All ranks get the same answer."""
    context = schedule.context
    if context.config.strategy != "auto" or context.cp.size == 1 or context.plan.tree is not None:
        return False
    if q.numel() > context.config.thresholds.exchanged_query_values:  # the windows are copies, of all heads at once
        return False
    return 0 < schedule.lookback <= MAX_HALO_FRACTION * context.plan.layout.chunk_length


class Window:
    """One layer's attention by halo exchange. It has the arguments and the two passes of `Ulysses`."""

    def __init__(self, schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        context = schedule.context
        self.schedule = schedule
        self.halo_size = schedule.lookback
        self.chunk_length = context.plan.layout.chunk_length
        self.halo = context.plan.halo(self.halo_size)
        if schedule.window_schedule is None:
            schedule.window_schedule = _make_window_schedule(schedule)
        self.local_attention = Ulysses(schedule.window_schedule, scores, q, k, v)
        context.kernels["short-range attention"].add("halos")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, ForwardState]:
        k, v = self._with_halos(k, v)
        out, state = self.local_attention.forward(self._to_windows(q), k, v, sinks)
        return self._without_halos(out), state

    def backward(
        self, dout: Tensor, out: Tensor, saved: Sequence[Tensor], sinks: Tensor | None, states: list[StageState]
    ) -> AttentionGradients:
        q, k, v = saved
        windows = [self._to_windows(q), *self._with_halos(k, v)]
        dq, dk, dv, dsinks = self.local_attention.backward(
            self._to_windows(dout), self._to_windows(out), windows, sinks, states
        )
        return AttentionGradients(self._without_halos(dq), self._return_halos(dk), self._return_halos(dv), dsinks)

    def _with_halos(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """Fetch the halos, and return the windows of the keys and of the values."""
        transfers = [self.halo.start(x) for x in (k, v)]
        return [self._to_windows(x, wait()) for x, wait in zip((k, v), transfers, strict=True)]

    def _return_halos(self, grad: Tensor) -> Tensor:
        """Return this rank's gradient from that of the windows. Each halo's part is added to its tokens' own rank."""
        halos = self._by_window(grad)[:, : self.halo_size].flatten(0, 1)
        local = self._without_halos(grad)
        self.halo.add_adjoint(halos, total=local)
        return local

    def _to_windows(self, x: Tensor, halos: Tensor | None = None) -> Tensor:
        """Return `[window tokens, heads, dim]`: each chunk preceded by its halo, or by zeros if there are none."""
        chunks = x.unflatten(0, (-1, self.chunk_length))
        windows = x.new_empty(len(chunks), self.halo_size + self.chunk_length, *x.shape[1:])
        windows[:, : self.halo_size] = 0 if halos is None else halos.unflatten(0, (len(chunks), -1))
        copy_into(windows[:, self.halo_size :], chunks)
        return windows.flatten(0, 1)

    def _without_halos(self, windows: Tensor) -> Tensor:
        """Return `[local tokens, heads, dim]`: the chunks of the windows."""
        return dense(self._by_window(windows)[:, self.halo_size :]).flatten(0, 1)

    def _by_window(self, windows: Tensor) -> Tensor:
        """View `[window tokens, heads, dim]` as `[windows, halo_size + chunk_length, heads, dim]`."""
        return torch.unflatten(windows, 0, (-1, self.halo_size + self.chunk_length))


def _make_window_schedule(schedule: Schedule) -> Schedule:
    """Return the schedule of one process whose sequences are this rank's windows.

    A halo's own queries are zeros, and their output is dropped.
    """
    context = schedule.context
    halo_size = schedule.lookback
    layout = context.plan.layout
    window_starts = (layout.chunk_starts[layout.rank] - halo_size).repeat(layout.batch_size)[:, None]
    in_window = torch.arange(halo_size + layout.chunk_length)
    low = layout.chunks_with_halos(schedule.ranges.low, halo_size, before=-halo_size) - window_starts
    high = layout.chunks_with_halos(schedule.ranges.high, halo_size) - window_starts
    # The halo of a sequence's first chunk holds no tokens. It gets a causal mask, so that one kernel covers it too.
    is_before_sequence = window_starts + in_window < 0
    high = torch.where(is_before_sequence, in_window + 1, high)
    non_padding = layout.chunks_with_halos(context.plan.segments.non_padding, halo_size, before=True)

    alone = Group(context.device)
    local_plan = ShardPlan.of(alone, Segments.unpacked(non_padding))
    local_context = replace(context, plan=local_plan, ulysses=alone, ring=alone)
    return Schedule(KeyRanges(low.clamp(min=0), high.clamp(min=0)), local_context)
