"""Running a pass on this rank's rows a chunk at a time, forward and backward, without keeping any logits.

There are two levels. The heads run on a *chunk* of rows, which is large enough for an efficient matrix product. The
rest of each program runs on smaller *blocks* of that chunk, since each of its operations makes another tensor as wide
as the logits, often in fp32. Backward does the same again:

    for each chunk:
        logits = head(hidden states)
        for each program and block: run the rest, and add its gradient to that of the logits
        free the logits, and take their gradient through the head
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.layers.chunks import ChunkSums
from hf_cp_trainer.loss.logits.graph import Constant, Node, as_leaf, whole_value
from hf_cp_trainer.loss.logits.passes import Pass, Task
from hf_cp_trainer.loss.logits.program import Values, run_instructions
from hf_cp_trainer.tensors import spans, upload

Gradients = Sequence[Tensor | None]


class _LocalTask:
    """A task, with its leaves' values for this rank's tokens.

    Attributes:
        leaf_grads: The gradients so far of the leaves that need one. A constant's is a sum over chunks, so it is fp32.
    """

    def __init__(self, task: Task, wholes: Mapping[Node, Tensor]) -> None:
        self.task = task
        self.leaves: Values = {}
        for index in task.leaves:
            instruction = task.program[index]
            whole = wholes[instruction.node] if instruction.node in wholes else whole_value(instruction.node)
            leaf = task.ranks.local_leaf(instruction, whole)
            # A teacher's tensors from inference mode could not be saved for backward.
            self.leaves[index] = leaf.clone() if leaf.is_inference() and torch.is_grad_enabled() else leaf
        self.leaf_grads = {
            index: torch.zeros_like(x, dtype=torch.float32 if self._is_constant(index) else None)
            for index, x in self.leaves.items()
            if x.requires_grad and torch.is_grad_enabled()
        }

    def leaves_for(self, tokens: slice) -> Values:
        """Return the leaves for some tokens, cut off from autograd's graph."""
        return {index: as_leaf(x) for index, x in self._slice(self.leaves, tokens).items()}

    def run(self, inputs: Values) -> list[Tensor]:
        program = self.task.program
        return tree_leaves(run_instructions(program, self.task.steps, inputs)[len(program) - 1])

    def add_leaf_grads(self, tokens: slice, grads: Gradients) -> None:
        """Add gradients for some tokens, in the order of `leaf_grads`."""
        for total, grad in zip(self._slice(self.leaf_grads, tokens).values(), grads, strict=True):
            if grad is not None:
                total += grad

    def _slice(self, values: Values, tokens: slice) -> Values:
        """Return views of the values for some tokens. A constant serves all tokens."""
        return {index: x if self._is_constant(index) else x[tokens] for index, x in values.items()}

    def _is_constant(self, index: int) -> bool:
        return isinstance(self.task.program[index].node, Constant)


class _Block(NamedTuple):
    """Some of a reduction's tokens.

    Args:
        tokens: Which of those on this rank.
        logits: For the index of each projection, its column, and the tokens' places in the chunk's logits.
    """

    tokens: slice
    logits: dict[int, tuple[int, slice | Tensor]]

    def inputs(self, reduction: _LocalTask, chunk_logits: Sequence[Tensor]) -> Values:
        """Return all that the reduction reads for these tokens, cut off from autograd's graph."""
        logits = {
            index: chunk_logits[column].detach()[places].requires_grad_(chunk_logits[column].requires_grad)
            for index, (column, places) in self.logits.items()
        }
        return reduction.leaves_for(self.tokens) | logits


class ChunkedPass:
    """A pass, with this rank's inputs for it. Every rank must build and run it.

    Args:
        plan: What to run.
        wholes: Tensors that take the place of some leaves' `whole_value`.
    """

    def __init__(self, plan: Pass, wholes: Mapping[Node, Tensor]) -> None:
        config = plan.context.config
        self._cp = plan.context.plan.cp
        self._columns = [_LocalTask(task, wholes) for task in plan.columns]
        self._reductions = [_LocalTask(task, wholes) for task in plan.reductions]
        # With no rows one empty chunk runs, so that every rank has the same gradients to reduce.
        self._chunks = spans(max(plan.num_local_rows, 1), config.loss_chunk_tokens)
        widest = max(task.program[-1].node.prototype.shape[-1] for task in plan.columns)
        self._block_size = max(1, config.thresholds.logit_block_values // widest)

    def forward(self) -> list[list[Tensor]]:
        """Return each program's results for all its tokens, on every rank."""
        block_results: dict[_LocalTask, list[list[Tensor]]] = {reduction: [] for reduction in self._reductions}
        with together(self._cp):
            for chunk in self._chunks:
                logits = [x.run(x.leaves_for(x.task.tokens_in(chunk)))[0] for x in self._columns]
                for reduction, results in block_results.items():
                    results += [reduction.run(x.inputs(reduction, logits)) for x in self._blocks(reduction.task, chunk)]
                del logits
        return [
            [reduction.task.ranks.all_gather(torch.cat(blocks)) for blocks in zip(*results, strict=True)]
            for reduction, results in block_results.items()
        ]

    def backward(
        self, result_grads: Sequence[Gradients], wholes: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Return the gradients of `wholes`, and then those of `parameters`.

        Args:
            result_grads: For each program, the gradients of its results for this rank's tokens.
            wholes: Those of the constructor's that require gradients.
            parameters: The heads'.
        """
        parameter_grads = ChunkSums(parameters, len(self._chunks))
        for chunk in self._chunks:
            parameter_grads.add(self._backward_through_chunk(chunk, result_grads, parameters))
        tasks = [*self._columns, *self._reductions]
        leaves = [task.leaves[index] for task in tasks for index in task.leaf_grads]
        leaf_grads = [grad.to(task.leaves[index].dtype) for task in tasks for index, grad in task.leaf_grads.items()]
        return [*_gradients(leaves, wholes, leaf_grads), *parameter_grads.result()]

    def _backward_through_chunk(
        self, chunk: slice, result_grads: Sequence[Gradients], parameters: Sequence[Tensor]
    ) -> Gradients:
        """Add to the leaves' gradients for one chunk, and return the parameters'."""
        leaves = {column: column.leaves_for(column.task.tokens_in(chunk)) for column in self._columns}
        logits = [column.run(inputs)[0] for column, inputs in leaves.items()]
        logit_grads = {column: torch.zeros_like(x) for column, x in enumerate(logits) if x.requires_grad}
        for reduction, grads in zip(self._reductions, result_grads, strict=True):
            for block in self._blocks(reduction.task, chunk):
                _backward_through_block(reduction, block, grads, logits, logit_grads)

        edges = [get_gradient_edge(logits[column]) for column in logit_grads]
        del logits  # before the head's gradient is made
        inputs = [leaves[column][index] for column in self._columns for index in column.leaf_grads]
        grads_in_turn = iter(_gradients(edges, [*inputs, *parameters], list(logit_grads.values())))
        for column in self._columns:
            column.add_leaf_grads(column.task.tokens_in(chunk), [next(grads_in_turn) for _ in column.leaf_grads])
        return list(grads_in_turn)

    def _blocks(self, task: Task, chunk: slice) -> Iterator[_Block]:
        """Yield a reduction's blocks in a chunk. With no tokens on this rank it gets one, for its results' dtypes."""
        tokens = task.tokens_in(chunk)
        starts = range(tokens.start, tokens.stop, self._block_size)
        for start in starts if len(task.rows) or chunk.start else [0]:
            block = slice(start, min(start + self._block_size, tokens.stop))
            logits = {}
            for index, (column, places) in task.logits.items():
                first_place = self._columns[column].task.tokens_in(chunk).start
                logits[index] = (column, _as_index(places[block] - first_place, self._cp.device))
            yield _Block(block, logits)


def _backward_through_block(
    reduction: _LocalTask,
    block: _Block,
    result_grads: Gradients,
    logits: Sequence[Tensor],
    logit_grads: Mapping[int, Tensor],
) -> None:
    """Run a reduction on one block, and add its gradients to those of its leaves and of the columns' logits."""
    inputs = block.inputs(reduction, logits)
    results = {
        result: grad[block.tokens]
        for result, grad in zip(reduction.run(inputs), result_grads, strict=True)
        if result.requires_grad and grad is not None
    }
    projections = [index for index, (column, _) in block.logits.items() if column in logit_grads]
    differentiable = [inputs[index] for index in (*projections, *reduction.leaf_grads)]
    grads = _gradients(list(results), differentiable, list(results.values()))
    for index, grad in zip(projections, grads, strict=False):
        column, places = block.logits[index]
        if grad is not None:
            logit_grads[column][places] += grad
    reduction.add_leaf_grads(block.tokens, grads[len(projections) :])


def _gradients(outputs: Sequence[Any], inputs: Sequence[Tensor], output_grads: Sequence[Tensor]) -> Gradients:
    """Do as `torch.autograd.grad` does, also with no outputs or no inputs. An output may be a `GradientEdge`."""
    if not (outputs and inputs):
        return [None] * len(inputs)
    return torch.autograd.grad(outputs, inputs, output_grads, allow_unused=True)


def _as_index(places: Tensor, device: torch.device) -> slice | Tensor:
    """Return ascending places as an index. It is a slice, which copies nothing, if they have no gap."""
    if len(places) == 0:
        return slice(0)
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if last - first + 1 == len(places) else upload(places, device)
