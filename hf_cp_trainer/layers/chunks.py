"""Summing gradients over chunks of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

MOST_NARROW_SUMS = 8  # a longer sum of 16-bit gradients would round too often


class ChunkGradients:
    """The gradient of an input that is processed in chunks, and of the parameters that process it."""

    def __init__(self, x: Tensor, parameters: Sequence[Tensor], chunks: int) -> None:
        self.x, self.parameters, self.wide = torch.empty_like(x), parameters, chunks > MOST_NARROW_SUMS
        self.totals: list[Tensor | None] = [None] * len(parameters)

    def add(self, span: slice, chunk: Tensor, output: Tensor | GradientEdge, grad: Tensor) -> None:
        outputs: list[Any] = [output]
        self.x[:, span], *parts = torch.autograd.grad(outputs, [chunk, *self.parameters], [grad], allow_unused=True)
        for i, (total, part) in enumerate(zip(self.totals, parts, strict=True)):
            if part is not None:
                self.totals[i] = (part.float() if self.wide else part) if total is None else total.add_(part)

    def result(self) -> list[Tensor | None]:
        pairs = zip(self.totals, self.parameters, strict=True)
        return [self.x, *(None if total is None else total.to(parameter.dtype) for total, parameter in pairs)]
