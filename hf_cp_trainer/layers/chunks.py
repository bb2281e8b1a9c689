"""Accumulating gradients for a function that runs on one chunk of tokens at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

MOST_NARROW_SUMS = 8  # a sum of more 16-bit gradients would round too often


class ChunkSums:
    """Sums the gradients of parameters over chunks. With many chunks, the sums are in fp32.

    Args:
        parameters: Those that require gradients.
        chunks: How many chunks will be added.
    """

    def __init__(self, parameters: Sequence[Tensor], chunks: int) -> None:
        self.parameters = parameters
        self.sums_in_fp32 = chunks > MOST_NARROW_SUMS
        self.totals: list[Tensor | None] = [None] * len(parameters)

    def add(self, parts: Sequence[Tensor | None]) -> None:
        """Add one chunk's gradients: one for each parameter, or `None` if the chunk did not use it."""
        for i, grad in enumerate(parts):
            if grad is None:
                continue
            total = self.totals[i]
            if total is None:
                self.totals[i] = grad.float() if self.sums_in_fp32 else grad
            else:
                total.add_(grad)

    def result(self) -> list[Tensor | None]:
        """Return each parameter's gradient, in that parameter's dtype."""
        pairs = zip(self.totals, self.parameters, strict=True)
        return [None if total is None else total.to(parameter.dtype) for total, parameter in pairs]


class ChunkGradients:
    """Runs backward one chunk at a time, and collects the gradients of the input and of the parameters.

    Args:
        x: `[1, tokens, hidden]`, the input of all chunks.
        parameters: Those that require gradients.
        chunks: How many chunks will be added.
    """

    def __init__(self, x: Tensor, parameters: Sequence[Tensor], chunks: int) -> None:
        self.input_grad = torch.empty_like(x)
        self.parameter_sums = ChunkSums(parameters, chunks)

    def add(self, span: slice, chunk: Tensor, output: Tensor | GradientEdge, grad: Tensor) -> None:
        """Run one chunk's backward.

        Args:
            span: The chunk's tokens.
            chunk: `x[:, span]`, as a leaf of the graph.
            output: What was computed from `chunk`.
            grad: The gradient of `output`.
        """
        outputs: list[Any] = [output]
        inputs = [chunk, *self.parameter_sums.parameters]
        self.input_grad[:, span], *parameter_grads = torch.autograd.grad(outputs, inputs, [grad], allow_unused=True)
        self.parameter_sums.add(parameter_grads)

    def result(self) -> list[Tensor | None]:
        """Return the input's gradient, and then each parameter's."""
        return [self.input_grad, *self.parameter_sums.result()]
