"""Trading tokens for heads around the attention of a block.

Each direction is one exchange for each group of heads. All of them start at once, so that a group is computed while
the next arrives and the previous leaves.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..collectives import Pending
from ..heads import HeadSplit
from . import ring
from .kernels import Forward, Scores
from .pieces import Problem
from .route import Route

OVERLAP_TOKENS = 16384  # shorter rows do not fill a GPU with half their heads


class Exchange:
    """One layer's attention. Tensors are `[this rank's tokens, heads, dim]`."""

    def __init__(self, route: Route, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.route, self.group = route, route.plan.trade
        worthwhile = self.group.size > 1 and k.shape[1] % (2 * self.group.size) == 0
        self.stages = route.plan.config.head_groups or 1 + (worthwhile and route.plan.layout.length >= OVERLAP_TOKENS)
        self.split = HeadSplit(q.shape[1], self.group.size * self.stages)
        self.pieces = route.pieces(Problem(scores, self.split.each, (k.shape[-1], v.shape[-1]), q.dtype, q.device))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, list[Any]]:
        """Return the output, and for each group of heads its log-sum-exp and kernel state."""
        leaving, states = [], []
        for stage, receive in enumerate(self._to_heads(q, k, v)):
            out, lse, state = ring.forward(self.route, self.pieces, *receive())
            if sinks is not None:  # one more key, whose value is zero
                total = torch.logaddexp(lse, self._own(sinks, stage))
                out, lse = (out * (lse - total).exp().T[..., None]).to(out.dtype), total
            leaving.append(self._start_to_tokens(out))
            states.append((lse, state))
        return self._finish_to_tokens(leaving, [q.shape[1]])[0], states

    def backward(self, dout: Tensor, saved: Sequence[Tensor], sinks: Tensor | None, states: list[Any]) -> list[Any]:
        """Return the gradients of q, k, v and the sinks, given q, k, v and the output as `saved`."""
        leaving = []
        dsinks = dout.new_zeros(self.group.size, self.stages, self.split.each, dtype=torch.float32)
        for stage, receive in enumerate(self._to_heads(dout, *saved)):
            grad, q, k, v, out = receive()
            result: Forward = (out, *states[stage])
            if sinks is not None:
                share = (self._own(sinks, stage) - result[1]).exp()
                dsinks[self.group.rank, stage] = -(share * (grad.float() * out).sum(-1).T).sum(1)
            grads = ring.backward(self.route, self.pieces, grad, q, k, v, result)
            del grad, q, k, v, out, result
            leaving.append(self._start_to_tokens(*grads))
        grads = self._finish_to_tokens(leaving, [x.shape[1] for x in saved[:3]])
        return [*grads, None if sinks is None else dsinks.flatten()[: len(sinks)].to(sinks.dtype)]

    def _own(self, sinks: Tensor, stage: int) -> Tensor:
        return self.split.spread(sinks[None].float())[self.group.rank * self.stages + stage].T  # [heads, 1]

    def _to_heads(self, *tensors: Tensor) -> list[Any]:
        """Start sending. Return, for each stage, a function that gives `[queries, heads of the stage, dim]` tensors."""
        spread = [self.split.spread(x).unflatten(0, (self.group.size, self.stages)) for x in tensors]

        def start(stage: int) -> Any:
            receive = self._start([x[:, stage] for x in spread])
            return lambda: [self.route.line_up(x.flatten(0, 1)) for x in receive()]

        return [start(stage) for stage in range(self.stages)]

    def _start_to_tokens(self, *tensors: Tensor) -> Any:
        return self._start([self.route.put_back(x).unflatten(0, (self.group.size, -1)) for x in tensors])

    def _finish_to_tokens(self, leaving: list[Any], heads: list[int]) -> list[Tensor]:
        by_tensor = zip(*(receive() for receive in leaving), strict=True)
        slots = [parts[0] if len(parts) == 1 else torch.stack(parts, 1).flatten(0, 1) for parts in by_tensor]
        return [self.split.collect(x, count) for x, count in zip(slots, heads, strict=True)]

    def _start(self, tensors: list[Tensor]) -> Any:
        """Send `[ranks, tokens, heads, dim]` tensors as one buffer. Return a function that gives what arrived."""
        if self.group.size == 1:
            return lambda: tensors
        shapes = [x.shape[2:] for x in tensors]
        flat = [x.flatten(2) for x in tensors]
        wait: Pending = self.group.start_all_to_all(flat[0] if len(flat) == 1 else torch.cat(flat, 2))

        def receive() -> list[Tensor]:
            parts = wait().split([shape.numel() for shape in shapes], 2)
            return [part.unflatten(2, shape) for part, shape in zip(parts, shapes, strict=True)]

        return receive
