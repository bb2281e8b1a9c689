"""Computing a node: shared between the ranks and in chunks, or, as a last resort, in full on every rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import tree_flatten
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.loss.logits.assignment import TokenAssignment, gather_hidden_states, take_tokens
from hf_cp_trainer.loss.logits.backward import with_shared_backward
from hf_cp_trainer.loss.logits.distinct import find_distinct_tokens
from hf_cp_trainer.loss.logits.forward import compute_results
from hf_cp_trainer.loss.logits.graph import Lazy, Map, Replicated, Selection, Shard, number_tokens
from hf_cp_trainer.loss.logits.program import Instruction, Values, linearize, run_instructions, run_with_heads
from hf_cp_trainer.tensors import free_bytes

_ANNOUNCED: set[str] = set()  # the operations that have gathered the full logits, and have been warned of


def evaluate(node: Map, num_tokens: int) -> Tensor:
    """Return a node's results for all its tokens, on every rank. They should be narrow.

    If the node's function returns several tensors, as `topk` does, so does this.
    """
    assignment = TokenAssignment(Selection(node, number_tokens([num_tokens])))
    distinct = find_distinct_tokens(assignment.program)
    if distinct is not None:
        assignment = TokenAssignment(Selection(node, distinct.tokens))
    assignment.begin_custom_use()
    program = assignment.program

    def run(leaves: Values, parameters: list[Tensor]) -> Sequence[Tensor]:
        hidden_states = {program[index].node: x for index, x in leaves.items()}
        results = compute_results(program, hidden_states)
        return with_shared_backward(program, results, hidden_states, parameters) if torch.is_grad_enabled() else results

    prototypes, structure = tree_flatten(node.prototype)
    shards = {index: x.node.local for index, x in enumerate(program) if isinstance(x.node, Shard)}
    with torch.set_grad_enabled(any(x.requires_grad for x in prototypes)):
        results = run_with_heads(program, run, shards)
        if distinct is not None:
            results = [take_tokens(x, distinct.copies) for x in results]
        return structure.unflatten(results)


def compute_full(lazy: Lazy, operation: str) -> Tensor:
    """Return the full tensor. Every rank gathers the hidden states, and does all the work.

    Args:
        lazy: What to compute. Its `folded` shape is not applied.
        operation: The name of what needs it, for the warning or the error.
    """
    node = lazy.node
    if isinstance(node, Replicated) and lazy.owns_storage:
        return node.tensor
    program, (result_index,) = linearize([lazy.selection])
    if node.context is not None:
        TokenAssignment(lazy.selection).begin_custom_use()
        if not isinstance(node, Shard):  # hidden states are small
            num_bytes = lazy.shape.numel() * node.prototype.element_size()
            _warn_or_refuse(operation, num_bytes, node.context.plan.cp)

    def run(leaves: Values, parameters: list[Tensor]) -> Tensor:
        return run_instructions(program, range(len(program)), leaves)[result_index]

    with torch.set_grad_enabled(node.prototype.requires_grad):
        leaves = {index: _full_leaf(x) for index, x in enumerate(program) if not isinstance(x.node, Map)}
        return lazy.unflatten(run_with_heads(program, run, leaves)).contiguous()


def _full_leaf(instruction: Instruction) -> Tensor:
    """Return a leaf's values for all the instruction's tokens."""
    node = instruction.node
    if isinstance(node, Shard):
        return gather_hidden_states(node, instruction.tokens)
    if isinstance(node, Replicated):
        return take_tokens(node.matrix(), instruction.tokens)
    return node.prototype  # a constant


def _warn_or_refuse(operation: str, num_bytes: int, cp: Group) -> None:
    """Warn once for each operation that gathers the logits. Raise on every rank if they do not fit twice on one."""
    size = f"{num_bytes:,} bytes ({num_bytes / 2**30:.1f} GiB)"
    cause = f"`{operation}` needs the full logits, which take {size} on every rank"
    remedy = "Reduce them over the vocabulary first, with operations that stay sharded, such as `gather` or `argmax`."
    free = free_bytes(cp.device)
    if not cp.all_true(2 * num_bytes <= free):
        raise UnsupportedError(
            f"{cause}, and as much again for its result or gradient. Only {free / 2**30:.1f} GiB is free. {remedy}"
        )
    if operation not in _ANNOUNCED:
        _ANNOUNCED.add(operation)
        warn_once(f"{cause}. {remedy}")
