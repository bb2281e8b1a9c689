"""Summing gradients over chunks of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

MOST_NARROW_SUMS = 8  # a longer sum of 16-bit gradients would round too often


class ChunkSums:
    """The gradients of parameters that process a number of chunks."""

    def __init__(self, parameters: Sequence[Tensor], chunks: int) -> None:
        self.parameters, self.wide = parameters, chunks > MOST_NARROW_SUMS
        self.totals: list[Tensor | None] = [None] * len(parameters)

    def add(self, parts: Sequence[Tensor | None]) -> None:
        for i, part in enumerate(parts):
            if part is not None:
                total = self.totals[i]
                self.totals[i] = (part.float() if self.wide else part) if total is None else total.add_(part)

    def result(self) -> list[Tensor | None]:
        pairs = zip(self.totals, self.parameters, strict=True)
        return [None if total is None else total.to(parameter.dtype) for total, parameter in pairs]


class ChunkGradients:
    """The same, after the gradient of the input `[1, tokens, width]` that they process."""

    def __init__(self, x: Tensor, parameters: Sequence[Tensor], chunks: int) -> None:
        self.x, self.sums = torch.empty_like(x), ChunkSums(parameters, chunks)

    def add(self, span: slice, chunk: Tensor, output: Tensor | GradientEdge, grad: Tensor) -> None:
        outputs: list[Any] = [output]
        inputs = [chunk, *self.sums.parameters]
        self.x[:, span], *parts = torch.autograd.grad(outputs, inputs, [grad], allow_unused=True)
        self.sums.add(parts)

    def result(self) -> list[Tensor | None]:
        return [self.x, *self.sums.result()]
