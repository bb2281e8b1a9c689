"""Running a program on a chunk of tokens at a time, forward and backward."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge

from hf_cp_trainer.compat.torch import backward_keeps_graph, tree_leaves
from hf_cp_trainer.layers.chunks import ChunkSums
from hf_cp_trainer.loss.logits.graph import Constant, Instruction, Map, Projection
from hf_cp_trainer.tensors import spans

WIDE_ELEMENTS = 2**25  # the logits that an operation after the head sees at once


def run_instructions(program: list[Instruction], numbers: Iterable[int], values: dict[int, Any]) -> dict[int, Any]:
    values = dict(values)
    for number in numbers:
        node, inputs = program[number].node, program[number].inputs
        if isinstance(node, Map):
            values[number] = node(*(values[i] for i in inputs))
    return values


class ChunkedProgram:
    """Runs a program's projections on `size` tokens at a time, and what follows them on fewer."""

    def __init__(self, program: list[Instruction], count: int, size: int) -> None:
        self.program, self.spans = program, spans(max(count, 1), size)
        maps = [number for number, x in enumerate(program) if isinstance(x.node, Map)]
        self.projections = [number for number in maps if isinstance(program[number].node, Projection)]
        self.others = [number for number in maps if number not in self.projections]
        self.read = {i for number in self.others for i in program[number].inputs}
        self.count = count
        self.step = max(1, WIDE_ELEMENTS // max(program[number].node.sample.shape[-1] for number in self.projections))

    def forward(self, leaves: dict[int, Tensor]) -> list[Tensor]:
        results = []
        for span in self.spans:
            projected = self._project(self._cut(leaves, span))
            results += [self._finish(self._cut(projected, part)) for part in self._parts(span)]
            del projected
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def backward(self, leaves: dict[int, Tensor], parameters: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        """Return the gradients of the leaves, then of the parameters."""
        totals = self._buffers(leaves)
        weights = ChunkSums(parameters, len(self.spans))
        for span in self.spans:
            own = _detached(self._cut(leaves, span))
            with torch.enable_grad():
                projected = self._project(own)
            slopes = self._buffers({number: projected[number] for number in projected.keys() & self.read})
            for part in self._parts(span):
                self._back(projected, slopes, [None if grad is None else grad[span][part] for grad in grads], part)
            edges = [get_gradient_edge(projected[number]) for number in slopes]
            del projected  # before the head's gradient is made
            inputs = [own[number] for number in totals]
            found = (
                torch.autograd.grad(edges, [*inputs, *parameters], list(slopes.values()), allow_unused=True)
                if edges
                else ()
            )
            del slopes, edges
            self._add(self._cut(totals, span), found[: len(inputs)])
            weights.add(found[len(inputs) :])
            del found
        return [*(totals.get(number) for number in leaves), *weights.result()]

    def _back(self, projected: dict[int, Tensor], slopes: dict[int, Tensor], grads: list[Any], part: slice) -> None:
        values = _detached(self._cut(projected, part))
        with torch.enable_grad():
            pairs = [
                (x, grad)
                for x, grad in zip(self._finish(values), grads, strict=True)
                if x.requires_grad and grad is not None
            ]
        if pairs and slopes:
            outputs, seeds = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, [values[number] for number in slopes], seeds, allow_unused=True)
            self._add(self._cut(slopes, part), found)

    def _project(self, leaves: dict[int, Tensor]) -> dict[int, Tensor]:
        return run_instructions(self.program, self.projections, leaves)

    def _finish(self, values: dict[int, Tensor]) -> list[Tensor]:
        return tree_leaves(run_instructions(self.program, self.others, values)[len(self.program) - 1])

    def _parts(self, span: slice) -> list[slice]:
        return spans(max(1, min(span.stop, self.count) - span.start), self.step)

    def _cut(self, values: dict[int, Tensor], span: slice) -> dict[int, Tensor]:
        return {n: x if isinstance(self.program[n].node, Constant) else x[span] for n, x in values.items()}

    def _buffers(self, values: dict[int, Tensor]) -> dict[int, Tensor]:
        """Zero gradients. A constant's is summed over the chunks, so it is kept in fp32."""
        return {
            n: torch.zeros_like(x, dtype=torch.float32 if isinstance(self.program[n].node, Constant) else None)
            for n, x in values.items()
            if x.requires_grad
        }

    @staticmethod
    def _add(totals: dict[int, Tensor], grads: Sequence[Tensor | None]) -> None:
        for total, grad in zip(totals.values(), grads, strict=False):
            if grad is not None:
                total += grad


def _detached(values: dict[int, Tensor]) -> dict[int, Tensor]:
    return {number: x.detach().requires_grad_(x.requires_grad) for number, x in values.items()}


class InChunks(torch.autograd.Function):
    """Keeps no logits. Backward computes each chunk's again."""

    @staticmethod
    def forward(ctx: Any, chunks: ChunkedProgram, numbers: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.chunks, ctx.numbers, ctx.parameters = chunks, numbers, tensors[len(numbers) :]
        ctx.save_for_backward(*tensors[: len(numbers)])
        ctx.set_materialize_grads(False)
        return tuple(chunks.forward(dict(zip(numbers, tensors, strict=False))))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        leaves = dict(zip(ctx.numbers, ctx.saved_tensors, strict=True))
        found = ctx.chunks.backward(leaves, ctx.parameters, grads)
        if not backward_keeps_graph():  # a script may keep its losses, and they would keep the head and its input
            del ctx.chunks, ctx.parameters
        return None, None, *found
