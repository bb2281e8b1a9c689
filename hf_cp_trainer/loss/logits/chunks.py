"""Running a program on this rank's tokens a chunk at a time, forward and backward, without keeping any logits.

There are two levels. The projections run on a *chunk* of tokens, which is large enough for an efficient matrix product.
The rest of the program runs on smaller *blocks* of that chunk, since each of its operations makes another tensor as
wide as the logits, often in fp32. Backward does the same again:

    for each chunk:
        logits = head(hidden states)
        for each block: run the rest, and add its gradient to that of the logits
        free the logits, and take their gradient through the head
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge

from hf_cp_trainer.compat.torch import backward_keeps_graph, tree_leaves
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.layers.chunks import ChunkSums
from hf_cp_trainer.loss.logits.graph import Constant, Map, Projection, as_leaf
from hf_cp_trainer.loss.logits.program import Program, Values, run_instructions
from hf_cp_trainer.tensors import spans

Gradients = Sequence[Tensor | None]


class ChunkedProgram:
    """A program, and how this rank's tokens are cut into chunks and blocks for it.

    Args:
        program: Its last instruction gives the results.
        num_tokens: This rank's. With none, one empty chunk runs, so that every rank has the same gradients to reduce.
        config: Has the sizes of a chunk and of a block.
    """

    def __init__(self, program: Program, num_tokens: int, config: ContextParallelConfig) -> None:
        self._program = program
        self._num_tokens = num_tokens
        self._chunks = spans(max(num_tokens, 1), config.loss_chunk_tokens)

        maps = [index for index, instruction in enumerate(program) if isinstance(instruction.node, Map)]
        self._projections = [index for index in maps if isinstance(program[index].node, Projection)]
        self._rest = [index for index in maps if index not in self._projections]
        self._inputs_of_rest = {i for index in self._rest for i in program[index].inputs}
        widest = max(program[index].node.prototype.shape[-1] for index in self._projections)
        self._block_size = max(1, config.thresholds.logit_block_values // widest)

    def forward(self, leaves: Values) -> list[Tensor]:
        """Return each of the results for all of this rank's tokens."""
        block_results = []
        for chunk in self._chunks:
            projected = self._run_projections(self._slice(leaves, chunk))
            block_results += [self._run_rest(self._slice(projected, block)) for block in self._blocks(chunk)]
            del projected
        return [torch.cat(blocks) for blocks in zip(*block_results, strict=True)]

    def backward(self, leaves: Values, parameters: Sequence[Tensor], result_grads: Gradients) -> list[Tensor | None]:
        """Return the gradients of the leaves, and then those of the heads' parameters."""
        leaf_grads = self._zero_grads(leaves)
        parameter_grads = ChunkSums(parameters, len(self._chunks))
        for chunk in self._chunks:
            chunk_leaves = _as_leaves(self._slice(leaves, chunk))
            with torch.enable_grad():
                projected = self._run_projections(chunk_leaves)
            projected_grads = self._zero_grads({i: projected[i] for i in projected.keys() & self._inputs_of_rest})
            for block in self._blocks(chunk):
                block_grads = [None if grad is None else grad[chunk][block] for grad in result_grads]
                self._backward_through_rest(projected, projected_grads, block_grads, block)

            edges = [get_gradient_edge(projected[index]) for index in projected_grads]
            del projected  # before the head's gradient is made
            inputs = [*(chunk_leaves[index] for index in leaf_grads), *parameters]
            grads: Gradients = ()
            if edges:
                grads = torch.autograd.grad(edges, inputs, list(projected_grads.values()), allow_unused=True)
            del projected_grads, edges
            _accumulate(self._slice(leaf_grads, chunk), grads[: len(leaf_grads)])
            parameter_grads.add(grads[len(leaf_grads) :])
            del grads
        return [*(leaf_grads.get(index) for index in leaves), *parameter_grads.result()]

    def _backward_through_rest(
        self, projected: Values, projected_grads: Values, result_grads: Gradients, block: slice
    ) -> None:
        """Run the rest of the program on one block of a chunk, and add its inputs' gradients to `projected_grads`."""
        values = _as_leaves(self._slice(projected, block))
        with torch.enable_grad():
            differentiable = [
                (result, grad)
                for result, grad in zip(self._run_rest(values), result_grads, strict=True)
                if result.requires_grad and grad is not None
            ]
        if differentiable and projected_grads:
            outputs, output_grads = zip(*differentiable, strict=True)
            inputs = [values[index] for index in projected_grads]
            grads = torch.autograd.grad(outputs, inputs, output_grads, allow_unused=True)
            _accumulate(self._slice(projected_grads, block), grads)

    def _run_projections(self, leaves: Values) -> Values:
        """Return the leaves together with the logits."""
        return run_instructions(self._program, self._projections, leaves)

    def _run_rest(self, projected: Values) -> list[Tensor]:
        """Return the program's results."""
        last = len(self._program) - 1
        return tree_leaves(run_instructions(self._program, self._rest, projected)[last])

    def _blocks(self, chunk: slice) -> list[slice]:
        """Return the blocks of a chunk, counted from its start."""
        chunk_length = min(chunk.stop, self._num_tokens) - chunk.start
        return spans(max(1, chunk_length), self._block_size)

    def _slice(self, values: Values, tokens: slice) -> Values:
        """Return views of the values for some tokens. A constant serves all tokens."""
        return {index: x if self._is_constant(index) else x[tokens] for index, x in values.items()}

    def _zero_grads(self, values: Values) -> Values:
        """Return zeros for the values that need a gradient. A constant's is summed over the chunks, so it is fp32."""
        return {
            index: torch.zeros_like(x, dtype=torch.float32 if self._is_constant(index) else None)
            for index, x in values.items()
            if x.requires_grad
        }

    def _is_constant(self, index: int) -> bool:
        return isinstance(self._program[index].node, Constant)


def _as_leaves(values: Values) -> Values:
    return {index: as_leaf(x) for index, x in values.items()}


def _accumulate(totals: Values, grads: Gradients) -> None:
    """Add gradients to the totals in place, in their order. There may be none."""
    for total, grad in zip(totals.values(), grads, strict=False):
        if grad is not None:
            total += grad


class RunInChunks(torch.autograd.Function):
    """Runs a `ChunkedProgram`, and saves only its leaves. `tensors` are the leaves, and then the heads' parameters."""

    @staticmethod
    def forward(ctx: Any, program: ChunkedProgram, leaf_indices: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        leaves = tensors[: len(leaf_indices)]
        ctx.program = program
        ctx.leaf_indices = leaf_indices
        ctx.parameters = tensors[len(leaf_indices) :]
        ctx.save_for_backward(*leaves)
        ctx.set_materialize_grads(False)
        return tuple(program.forward(dict(zip(leaf_indices, leaves, strict=True))))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *result_grads: Tensor) -> tuple[Tensor | None, ...]:
        leaves = dict(zip(ctx.leaf_indices, ctx.saved_tensors, strict=True))
        grads = ctx.program.backward(leaves, ctx.parameters, result_grads)
        if not backward_keeps_graph():  # a script may keep its losses, and they would keep the head and its input
            del ctx.program, ctx.parameters
        return None, None, *grads
