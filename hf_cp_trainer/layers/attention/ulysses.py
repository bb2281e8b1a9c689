"""Ulysses attention: an all-to-all exchanges tokens for heads, attention runs, and another exchanges them back.

Between the two, a rank attends with its heads to one block of tokens, and through the ring to any others.

A rank's heads may be cut into groups, each of which is a *stage* with its own exchanges.
All stages start at once, so that one is computed while the next arrives and the previous leaves.
For very long sequences they take turns instead, to save memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.choice import Problem
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.ring import ring_backward, ring_forward
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.heads import HeadSplit, head_groups
from hf_cp_trainer.layers.keeping import is_in_checkpoint
from hf_cp_trainer.tensors import ceil_div, copy_into, dense

Arriving = Callable[[], list[Tensor]]  # waits for a transfer
StageWork = Callable[[int, list[Tensor]], Sequence[Tensor]]  # of its number and its `[queries, heads, dim]` tensors
OVERLAP_TOKENS = 16384  # shorter sequences do not fill a GPU with half their heads


class StageState(NamedTuple):
    """What one stage's forward leaves for its backward."""

    lse: Tensor
    kernel_state: object


class Trace(NamedTuple):
    """What a forward pass leaves for backward, beside its output."""

    states: list[StageState]
    blocks: list[Tensor]  # each stage's q, k and v as they arrived, if they are to be saved in place of the inputs


class Ulysses:
    """One layer's attention. Tensors are `[this rank's tokens, heads, dim]`."""

    def __init__(self, schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        context = schedule.context
        self.schedule = schedule
        self.group = context.ulysses
        self.split = HeadSplit(q.shape[1], self.group.size)
        self.head_counts = [x.shape[1] for x in (q, k, v)]

        query_heads = self.split.each
        key_heads = self.split.share(k.shape[1])
        can_overlap = self.group.size > 1 and key_heads % 2 == 0 and context.plan.layout.length >= OVERLAP_TOKENS
        num_groups = context.config.head_groups or (2 if can_overlap else 1)
        values_per_head = len(q) * self.group.size * q.shape[2]
        heads_at_once = max(1, context.config.thresholds.exchanged_query_values // values_per_head)
        heads_per_stage = min(ceil_div(query_heads, num_groups), heads_at_once)
        self.stages = list(head_groups(query_heads, key_heads, heads_per_stage))
        numbers = list(range(len(self.stages)))
        self.turns = [numbers] if query_heads <= heads_at_once else [[number] for number in numbers]

        problem = Problem(scores, self.stages[0][0].stop, (k.shape[-1], v.shape[-1]), q.dtype, q.device)
        self.launches = schedule.launches(problem)

        # Backward need not exchange q, k and v again, if what arrives can be saved in their place and is no larger.
        is_no_larger = len(self.turns) == 1 and all(count % self.group.size == 0 for count in self.head_counts)
        has_own_keys = len({keys.start for _, keys in self.stages}) == len(self.stages)
        self.saves_blocks = self.group.size > 1 and is_no_larger and has_own_keys and not is_in_checkpoint()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Trace]:
        trace = Trace([], [])

        def attend(stage: int, qkv: list[Tensor]) -> list[Tensor]:
            out, lse, kernel_state = ring_forward(self.schedule, self.launches, *qkv)
            if sinks is not None:
                merge_into(out, lse, None, self._sinks_of(stage, sinks))
            trace.states.append(StageState(lse, kernel_state))
            if self.saves_blocks:
                trace.blocks.extend(qkv)
            return [out]

        (out,) = self._on_heads(attend, [q, k, v], result_heads=[q.shape[1]])
        return out, trace

    def lse(self, states: list[StageState]) -> Tensor:
        """Return the log-sum-exp of this rank's own tokens, as `[tokens, heads]`."""
        by_head = torch.cat([state.lse for state in states])
        (arrived,) = self._start_to_tokens([by_head.T[..., None]])()
        return self.split.collect(arrived, self.split.heads)[..., 0]

    def backward(
        self, dout: Tensor, out: Tensor, saved: Sequence[Tensor], sinks: Tensor | None, states: list[StageState]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the gradients of q, k, v, and of the `sinks` if those are given."""
        dsinks = dout.new_zeros(self.group.size, self.split.each, dtype=torch.float32)

        def attend(stage: int, arrived: list[Tensor]) -> Sequence[Tensor]:
            grad, out = arrived[:2]
            q, k, v = saved[3 * stage : 3 * stage + 3] if self.saves_blocks else arrived[2:]
            lse, kernel_state = states[stage]
            if sinks is not None:
                sink_weights = (self._sinks_of(stage, sinks) - lse).exp()
                dsinks[self.group.rank, self.stages[stage][0]] = -(sink_weights * (grad.float() * out).sum(-1).T).sum(1)
            return ring_backward(self.schedule, self.launches, grad, q, k, v, (out, lse, kernel_state))

        exchanged = [dout, out] if self.saves_blocks else [dout, out, *saved]
        dq, dk, dv = self._on_heads(attend, exchanged, result_heads=self.head_counts)
        return dq, dk, dv, None if sinks is None else dsinks.flatten()[: len(sinks)].to(sinks.dtype)

    def _on_heads(self, work: StageWork, tensors: list[Tensor], result_heads: list[int]) -> list[Tensor]:
        """Exchange `tensors` for heads, do each stage's work, and return its results for this rank's tokens."""
        spread = [self.split.spread(x) for x in tensors]  # [ranks, tokens, a rank's heads, dim]
        results: dict[int, Tensor] = {}  # [tokens, ranks, a rank's heads, dim]
        for turn in self.turns:
            arriving = [
                self._start_to_heads([x[:, :, self._heads_of(stage, x.shape[2])] for x in spread]) for stage in turn
            ]
            leaving = [self._start_to_tokens(work(stage, wait())) for stage, wait in zip(turn, arriving, strict=True)]
            for stage in turn:
                self._add_stage(results, stage, leaving.pop(0)(), result_heads)
        return [self.split.collect(results[i].transpose(0, 1), count) for i, count in enumerate(result_heads)]

    def _add_stage(self, results: dict[int, Tensor], stage: int, parts: list[Tensor], result_heads: list[int]) -> None:
        """Write a stage's heads into the results."""
        for i, (part, count) in enumerate(zip(parts, result_heads, strict=True)):
            part = part.transpose(0, 1)
            heads_per_rank = self.split.share(count)
            heads = self._heads_of(stage, heads_per_rank)
            if len(self.stages) == 1:
                results[i] = dense(part)
            elif stage and heads == self._heads_of(stage - 1, heads_per_rank):  # a key head that several stages use
                results[i][:, :, heads] += part
            else:
                if stage == 0:
                    results[i] = part.new_empty(*part.shape[:2], heads_per_rank, part.shape[3])
                copy_into(results[i][:, :, heads], part)

    def _heads_of(self, stage: int, heads_per_rank: int) -> slice:
        """Return a stage's part of a tensor of which a rank has that many heads."""
        queries, keys = self.stages[stage]
        return queries if heads_per_rank == self.split.each else keys

    def _sinks_of(self, stage: int, sinks: Tensor) -> Tensor:
        """Return `[heads of the stage, 1]`."""
        return self.split.spread(sinks[None].float())[self.group.rank, :, self.stages[stage][0]].T

    def _start_to_heads(self, parts: list[Tensor]) -> Arriving:
        """Send `[ranks, this rank's tokens, heads, dim]` tensors in one buffer, and receive `[queries, heads, dim]`."""
        route = self.schedule.route
        if self.group.size == 1:
            return lambda: [route.start(x[0])().contiguous() for x in parts]
        if len(self.turns) > 1 and len(parts) > 1:  # kernels could not index one buffer for all, and would copy it
            waits = [self._start_to_heads([x]) for x in parts]
            return lambda: [wait()[0] for wait in waits]
        shapes = [x.shape[-2:] for x in parts]
        wait = route.start(_pack(parts).flatten(0, 1))
        return lambda: _unpack(wait(), shapes)

    def _start_to_tokens(self, parts: Sequence[Tensor]) -> Arriving:
        """The reverse. Tokens that were no queries get zeros."""
        route = self.schedule.route
        if self.group.size == 1:
            return lambda: [route.start_adjoint(x)()[None] for x in parts]
        shapes = [x.shape[-2:] for x in parts]
        wait = route.start_adjoint(_pack(parts))
        return lambda: _unpack(wait().unflatten(0, (self.group.size, -1)), shapes)


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Lay `[..., heads, dim]` tensors side by side in one contiguous `[..., width]` buffer."""
    if len(tensors) == 1:
        return dense(tensors[0]).flatten(-2)
    shapes = [x.shape[-2:] for x in tensors]
    buffer = tensors[0].new_empty(*tensors[0].shape[:-2], sum(shape.numel() for shape in shapes))
    for target, x in zip(_unpack(buffer, shapes), tensors, strict=True):
        copy_into(target, x)
    return buffer


def _unpack(buffer: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = buffer.split([shape.numel() for shape in shapes], -1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]
