"""Ulysses attention: an all-to-all exchanges tokens for heads, around the ring's attention of a block.

Each direction is one exchange for each stage: a group of a rank's heads. All of them start at once, so that a stage is
computed while the next arrives and the previous leaves. For very long rows they take turns instead, to save memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Forward, Scores
from hf_cp_trainer.layers.attention.kernels.choice import Problem
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.ring import ring_backward, ring_forward
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.context import is_in_checkpoint
from hf_cp_trainer.layers.heads import HeadSplit, head_groups
from hf_cp_trainer.tensors import copy_into, dense

Arriving = Callable[[], list[Tensor]]  # waits for a transfer
Work = Callable[..., Sequence[Tensor]]  # of a stage's number and its `[queries, heads of the stage, dim]` tensors
OVERLAP_TOKENS = 16384  # shorter rows do not fill a GPU with half their heads
MOST_AT_ONCE = 2**28  # elements of the queries that a rank exchanges before stages take turns


class Trace(NamedTuple):
    """What a forward pass leaves for backward, beside its output."""

    states: list[Any]  # each stage's log-sum-exp and kernel state
    blocks: list[Tensor]  # each stage's q, k and v as they arrived, if they are to be saved in place of the inputs


class Ulysses:
    """One layer's attention. Tensors are `[this rank's tokens, heads, dim]`."""

    def __init__(self, schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        context = schedule.context
        self.schedule, self.group, self.split = schedule, context.ulysses, HeadSplit(q.shape[1], context.ulysses.size)
        heads, key_heads = self.split.each, self.split.share(k.shape[1])
        overlaps = self.group.size > 1 and key_heads % 2 == 0 and context.layout.length >= OVERLAP_TOKENS
        most = -(-heads // (context.config.head_groups or 1 + overlaps))
        fitting = max(1, MOST_AT_ONCE // (len(q) * self.group.size * q.shape[2]))
        self.stages = list(head_groups(heads, key_heads, min(most, fitting)))
        numbers = list(range(len(self.stages)))
        self.turns = [numbers] if heads <= fitting else [[number] for number in numbers]
        problem = Problem(scores, self.stages[0][0].stop, (k.shape[-1], v.shape[-1]), q.dtype, q.device)
        self.launches, self.counts = schedule.launches(problem), [x.shape[1] for x in (q, k, v)]
        # Backward need not exchange q, k and v again, if what arrives can be saved in their place and is no larger.
        is_no_larger = len(self.turns) == 1 and all(count % self.group.size == 0 for count in self.counts)
        has_own_keys = len({keys.start for _, keys in self.stages}) == len(self.stages)
        self.saves_blocks = self.group.size > 1 and is_no_larger and has_own_keys and not is_in_checkpoint()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Trace]:
        trace = Trace([], [])

        def attend(stage: int, *tensors: Tensor) -> list[Tensor]:
            out, lse, state = ring_forward(self.schedule, self.launches, *tensors)
            if sinks is not None:
                merge_into(out, lse, None, self._own(sinks, stage))
            trace.states.append((lse, state))
            trace.blocks.extend(tensors if self.saves_blocks else ())
            return [out]

        return self._on_heads(attend, [q, k, v], [q.shape[1]])[0], trace

    def lse(self, states: list[Any]) -> Tensor:
        """Bring the log-sum-exp home, as `[this rank's tokens, heads]`."""
        (arrived,) = self._start_to_tokens([torch.cat([lse for lse, _ in states]).T[..., None]])()
        return self.split.collect(arrived, self.split.heads)[..., 0]

    def backward(
        self, dout: Tensor, out: Tensor, saved: Sequence[Tensor], sinks: Tensor | None, states: list[Any]
    ) -> list[Any]:
        """Return the gradients of q, k, v and the `sinks` if those learn."""
        dsinks = dout.new_zeros(self.group.size, self.split.each, dtype=torch.float32)

        def attend(stage: int, grad: Tensor, out: Tensor, *arrived: Tensor) -> Sequence[Tensor]:
            q, k, v = arrived or saved[3 * stage : 3 * stage + 3]
            result: Forward = (out, states[stage][0], states[stage][1])
            if sinks is not None:
                share = (self._own(sinks, stage) - result[1]).exp()
                dsinks[self.group.rank, self.stages[stage][0]] = -(share * (grad.float() * out).sum(-1).T).sum(1)
            return ring_backward(self.schedule, self.launches, grad, q, k, v, result)

        local = self._on_heads(attend, [dout, out, *(() if self.saves_blocks else saved)], self.counts)
        return [*local, None if sinks is None else dsinks.flatten()[: len(sinks)].to(sinks.dtype)]

    def _on_heads(self, work: Work, tensors: list[Tensor], counts: list[int]) -> list[Tensor]:
        """Do the work of each stage, and return its results, of `counts` heads, for this rank's tokens."""
        spread = [self.split.spread(x) for x in tensors]  # [ranks, tokens, a rank's heads, dim]
        totals: dict[int, Tensor] = {}  # [tokens, ranks, a rank's heads, dim]
        for turn in self.turns:
            arriving = [self._start_to_heads([x[:, :, self._heads(at, x.shape[2])] for x in spread]) for at in turn]
            leaving = [self._start_to_tokens(work(at, *wait())) for at, wait in zip(turn, arriving, strict=True)]
            for stage in turn:
                self._place(totals, stage, leaving.pop(0)(), counts)
        return [self.split.collect(totals[i].transpose(0, 1), count) for i, count in enumerate(counts)]

    def _place(self, totals: dict[int, Tensor], stage: int, parts: list[Tensor], counts: list[int]) -> None:
        for i, (part, count) in enumerate(zip(parts, counts, strict=True)):
            part, share = part.transpose(0, 1), self.split.share(count)
            heads = self._heads(stage, share)
            if len(self.stages) == 1:
                totals[i] = dense(part)
            elif stage and heads == self._heads(stage - 1, share):  # a key head that several stages use
                totals[i][:, :, heads] += part
            else:
                totals[i] = totals[i] if stage else part.new_empty(*part.shape[:2], share, part.shape[3])
                copy_into(totals[i][:, :, heads], part)

    def _heads(self, stage: int, count: int) -> slice:
        """A stage's part of a tensor of which a rank has `count` heads."""
        queries, keys = self.stages[stage]
        return queries if count == self.split.each else keys

    def _own(self, sinks: Tensor, stage: int) -> Tensor:
        return self.split.spread(sinks[None].float())[self.group.rank, :, self.stages[stage][0]].T  # [heads, 1]

    def _start_to_heads(self, parts: list[Tensor]) -> Arriving:
        """`[ranks, this rank's tokens, heads of the stage, dim]` leaves, and `[queries, ...]` arrives."""
        if self.group.size == 1:
            return lambda: [self.schedule.line_up(x[0]).contiguous() for x in parts]
        if len(self.turns) > 1 and len(parts) > 1:  # kernels could not index one buffer for all, and would copy it
            waits = [self._start_to_heads([x]) for x in parts]
            return lambda: [wait()[0] for wait in waits]
        wait, shapes = self.schedule.start_to_block(_pack(parts)), [x.shape[-2:] for x in parts]
        return lambda: _unpack(wait(), shapes)

    def _start_to_tokens(self, parts: Sequence[Tensor]) -> Arriving:
        """The reverse."""
        if self.group.size == 1:
            return lambda: [self.schedule.put_back(x)[None] for x in parts]
        wait, shapes = self.schedule.start_to_ranks(_pack(parts)), [x.shape[-2:] for x in parts]
        return lambda: _unpack(wait(), shapes)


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
