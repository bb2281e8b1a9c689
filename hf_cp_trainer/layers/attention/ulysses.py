"""Ulysses attention: an all-to-all exchanges tokens for heads, around the ring's attention of a block.

Each direction is one exchange for each group of heads. All of them start at once, so that a group is computed while
the next arrives and the previous leaves.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Forward, Scores
from hf_cp_trainer.layers.attention.kernels.choice import Problem
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.ring import ring_backward, ring_forward
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.heads import HeadSplit

Arriving = Callable[[], list[Tensor]]  # waits for a transfer
OVERLAP_TOKENS = 16384  # shorter rows do not fill a GPU with half their heads


class Ulysses:
    """One layer's attention. Tensors are `[this rank's tokens, heads, dim]`."""

    def __init__(self, schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.schedule, self.group = schedule, schedule.context.ulysses
        worthwhile = self.group.size > 1 and k.shape[1] % (2 * self.group.size) == 0
        self.stages = schedule.context.config.head_groups or 1 + (
            worthwhile and schedule.context.layout.length >= OVERLAP_TOKENS
        )
        self.split = HeadSplit(q.shape[1], self.group.size * self.stages)
        self.launches = schedule.launches(
            Problem(scores, self.split.each, (k.shape[-1], v.shape[-1]), q.dtype, q.device)
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, list[Any]]:
        """Return the output, and for each group of heads its log-sum-exp and kernel state."""
        leaving, states = [], []
        for stage, receive in enumerate(self._to_heads(q, k, v)):
            out, lse, state = ring_forward(self.schedule, self.launches, *receive())
            if sinks is not None:
                merge_into(out, lse, None, self._own(sinks, stage))
            leaving.append(self._start_to_tokens(out))
            states.append((lse, state))
        return self._finish_to_tokens(leaving, [q.shape[1]])[0], states

    def backward(self, dout: Tensor, saved: Sequence[Tensor], sinks: Tensor | None, states: list[Any]) -> list[Any]:
        """Return the gradients of q, k, v and the sinks, given q, k, v and the output as `saved`."""
        leaving = []
        dsinks = dout.new_zeros(self.group.size, self.stages, self.split.each, dtype=torch.float32)
        for stage, receive in enumerate(self._to_heads(dout, *saved)):
            grad, q, k, v, out = receive()
            result: Forward = (out, states[stage][0], states[stage][1])
            if sinks is not None:
                share = (self._own(sinks, stage) - result[1]).exp()
                dsinks[self.group.rank, stage] = -(share * (grad.float() * out).sum(-1).T).sum(1)
            grads = ring_backward(self.schedule, self.launches, grad, q, k, v, result)
            del grad, q, k, v, out, result
            leaving.append(self._start_to_tokens(*grads))
            del grads
        local = self._finish_to_tokens(leaving, [x.shape[1] for x in saved[:3]])
        return [*local, None if sinks is None else dsinks.flatten()[: len(sinks)].to(sinks.dtype)]

    def _own(self, sinks: Tensor, stage: int) -> Tensor:
        return self.split.spread(sinks[None].float())[self.group.rank * self.stages + stage].T  # [heads, 1]

    def _to_heads(self, *tensors: Tensor) -> list[Arriving]:
        """Start sending. What arrives for each stage is `[queries, heads of the stage, dim]`."""
        spread = [self.split.spread(x).unflatten(0, (self.group.size, self.stages)) for x in tensors]

        def start(parts: list[Tensor]) -> Arriving:
            if self.group.size == 1:
                return lambda: [self.schedule.line_up(x[0]).contiguous() for x in parts]
            wait, shapes = self.schedule.start_to_block(_pack(parts)), [x.shape[-2:] for x in parts]
            return lambda: _unpack(wait(), shapes)

        return [start([x[:, stage] for x in spread]) for stage in range(self.stages)]

    def _start_to_tokens(self, *tensors: Tensor) -> Arriving:
        """What arrives is `[ranks, this rank's tokens, heads of the stage, dim]`."""
        if self.group.size == 1:
            return lambda: [self.schedule.put_back(x)[None] for x in tensors]
        wait, shapes = self.schedule.start_to_ranks(_pack(tensors)), [x.shape[-2:] for x in tensors]
        return lambda: _unpack(wait(), shapes)

    def _finish_to_tokens(self, leaving: list[Arriving], heads: list[int]) -> list[Tensor]:
        results = []
        for count, stages in zip(heads, zip(*(receive() for receive in leaving), strict=True), strict=True):
            parts = [part.transpose(0, 1) for part in stages]  # [tokens, ranks, heads of the stage, dim]
            slots = _pack(parts).view(len(parts[0]), self.split.slots, *parts[0].shape[2:])
            results.append(self.split.collect(slots.transpose(0, 1), count))
        return results


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Lay `[..., heads, dim]` tensors side by side in one contiguous `[..., width]` buffer."""
    if len(tensors) == 1 and tensors[0].is_contiguous():
        return tensors[0].flatten(-2)
    shapes = [x.shape[-2:] for x in tensors]
    buffer = tensors[0].new_empty(*tensors[0].shape[:-2], sum(shape.numel() for shape in shapes))
    for target, x in zip(_unpack(buffer, shapes), tensors, strict=True):
        with suppress(RuntimeError):  # a strided copy is three times as fast by 16 bytes, where alignment allows it
            target, x = target.view(torch.complex128), x.view(torch.complex128)
        target.copy_(x)
    return buffer


def _unpack(buffer: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = buffer.split([shape.numel() for shape in shapes], -1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]
