"""Giving ordinary tensors to custom autograd functions, whose `apply` a tensor subclass cannot intercept.

Most get the full tensors. A function that is known to apply a head to each token alone, such as TRL's chunked
log-probabilities, is run by each rank on its share of the tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import autograd_functions_wrapped
from hf_cp_trainer.layers.chunks import MOST_NARROW_SUMS
from hf_cp_trainer.loss.logits.assignment import TokenAssignment, take_tokens
from hf_cp_trainer.loss.logits.distinct import find_distinct_tokens
from hf_cp_trainer.loss.logits.graph import Selection, Shard
from hf_cp_trainer.loss.logits.tensor import ShardedLogits, gather_logits
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.tensors import ceil_div, pad_first_axis

# The known functions, each with the positions of its arguments that have the tokens on their first axis.
Tokenwise = Mapping[type, Sequence[int]]
Results = tuple[Tensor | None, ...]  # of such a function, with the tokens on their first axis too


def gathering_for_functions(tokenwise: Tokenwise) -> AbstractContextManager:
    """Return a context in which each autograd function gets ordinary tensors in place of sharded ones."""

    def apply_to_values(function: type, apply: Callable[..., Any], args: tuple, kwargs: Inputs) -> object:
        if not any(isinstance(x, ShardedLogits) for x in (*args, *kwargs.values())):
            return apply(*args, **kwargs)
        sharded_args = [x for x in args if isinstance(x, ShardedLogits)]
        if function in tokenwise and not kwargs and all(map(_is_hidden_matrix, sharded_args)):
            return _apply_to_local_tokens(apply, args, tokenwise[function])
        args, kwargs = gather_logits((args, kwargs), function.__name__)
        return apply(*args, **kwargs)

    return autograd_functions_wrapped(apply_to_values)


def _is_hidden_matrix(x: ShardedLogits) -> bool:
    """Whether `x` is the decoder's output as `[tokens, hidden]`."""
    return isinstance(x.lazy.node, Shard) and x.lazy.axis == 1 and x.ndim == 2 and not x.lazy.folded


def _apply_to_local_tokens(apply: Callable[..., Results], args: tuple, per_token: Sequence[int]) -> Results:
    """Call `apply` on this rank's tokens, a chunk at a time, and all-gather its results.

    Args:
        apply: The function's.
        args: Its arguments, for all tokens.
        per_token: The positions of those that have the tokens on their first axis.
    """
    sharded = [position for position, x in enumerate(args) if isinstance(x, ShardedLogits)]
    selections = [args[position].lazy.selection for position in sharded]
    ordinary = {position: x for position, x in enumerate(args) if isinstance(x, Tensor) and position not in sharded}
    assignment = TokenAssignment(*selections)
    distinct = find_distinct_tokens(
        assignment.program, *(x for position, x in ordinary.items() if position in per_token)
    )
    if distinct is not None:
        assignment = TokenAssignment(*(Selection(x.node, x.tokens[distinct.tokens]) for x in selections))
    assignment.begin_custom_use()
    leaves = assignment.local_leaves()
    local = {position: leaves[index] for position, index in zip(sharded, assignment.result_indices, strict=True)}
    for position, x in ordinary.items():
        if not isinstance(x, nn.Parameter):  # FSDP2 averages the gradient of a model's own weight
            x = assignment.cp.mark_replicated(x)
        if position in per_token:
            x = assignment.take_local(x if distinct is None else take_tokens(x, distinct.tokens))
        local[position] = x

    # Each call makes a gradient of the head's full weight, and autograd sums those in 16 bits. So there must be few.
    num_tokens = assignment.num_local_tokens
    chunk_size = max(assignment.context.config.loss_chunk_tokens, ceil_div(num_tokens, MOST_NARROW_SUMS))
    chunks = {
        position: pad_first_axis(x, max(num_tokens, 1)).split(chunk_size)
        for position, x in local.items()
        if position in per_token
    }
    chunk_results = []
    for chunk_tensors in zip(*chunks.values(), strict=True):
        chunk_args = local | dict(zip(chunks, chunk_tensors, strict=True))
        chunk_results.append(apply(*(chunk_args.get(position, x) for position, x in enumerate(args))))

    def for_all_tokens(parts: Sequence[Tensor]) -> Tensor:
        result = assignment.all_gather(torch.cat(tuple(parts))[:num_tokens])
        return result if distinct is None else take_tokens(result, distinct.copies)

    return tuple(None if parts[0] is None else for_all_tokens(parts) for parts in zip(*chunk_results, strict=True))
