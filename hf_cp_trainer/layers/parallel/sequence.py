"""Sequence parallelism: outside the split blocks, the ranks of a TP group hold different tokens.

To all other code, they are then ranks of the CP group. A block gathers its TP group's tokens as it begins, and its
row-wise projection scatters the sum.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.context import ShardContext, active_checkpoint, active_context
from hf_cp_trainer.layers.parallel.tensor import Block, reduced_by
from hf_cp_trainer.layers.patch import Function, Undoable
from hf_cp_trainer.plan.layout import Layout
from hf_cp_trainer.plan.route import Gather
from hf_cp_trainer.tensors import linear_map


def gather_tokens_for(block: Block, tp: Group) -> Undoable:
    """Make a block run on the tokens of all ranks of its TP group, and return this rank's."""
    forward = _tokenwise_forward if block.is_tokenwise else _attention_forward
    wrapped = torch.compiler.disable(partial(forward, block.module.forward, tp))
    return patched(block.module, "forward", wrapped)


def _tokenwise_forward(forward: Function, tp: Group, *args: Tensor, **kwargs: Tensor) -> Any:
    """Run an MLP. The order of its tokens does not matter, so each rank's become sequences of their own."""
    (x,) = (*args, *kwargs.values())
    with reduced_by(lambda term: tp.sum_and_scatter(term.unflatten(0, (tp.size, -1)))):
        return forward(tp.all_gather(x).flatten(0, 1))


def _attention_forward(forward: Function, tp: Group, *args: Any, **kwargs: Any) -> Any:
    """Run an attention layer on the shard that this rank would have without sequence parallelism."""
    context = active_context()
    if context is None or context.in_tp_blocks is None:  # as in the probe, where the ranks have the same tokens
        return forward(*args, **kwargs)
    tokens = context.once("tokens of the TP group", partial(_GroupsTokens, context, tp))
    args = tuple(map(tokens.gather_if_per_token, args))
    kwargs = {name: tokens.gather_if_per_token(value) for name, value in kwargs.items()}
    with context.in_tp_blocks.active(active_checkpoint()), reduced_by(tokens.sum_and_scatter):
        return forward(*args, **kwargs)


class _GroupsTokens:
    """Moves tensors between the ranks' own shards and the shard that their TP group has in common."""

    def __init__(self, context: ShardContext, tp: Group) -> None:
        assert context.in_tp_blocks is not None
        self._tp = tp
        self._layout: Layout = context.plan.layout
        first_rank = self._layout.rank - tp.rank
        indices = self._layout.indices[first_rank : first_rank + tp.size].flatten()
        length = context.in_tp_blocks.plan.layout.local_length  # with one CP rank, that shard has no padding
        self._in_order = Gather(indices.argsort()[:length], len(indices), tp.device)

    def gather_if_per_token(self, value: object) -> object:
        """Gather hidden states, RoPE's tables and positions. Return any other argument as it is."""
        if type(value) is tuple:
            return tuple(map(self.gather_if_per_token, value))
        if not isinstance(value, Tensor) or value.ndim < 2:
            return value
        has_features = value.ndim > 2 and (value.is_floating_point() or value.is_complex())
        axis = value.ndim - 2 if has_features else value.ndim - 1
        if value.shape[axis] != self._layout.local_length:
            return value
        if value.is_complex():
            return torch.view_as_complex(self._gather(torch.view_as_real(value), axis))
        return self._gather(value, axis)

    def sum_and_scatter(self, term: Tensor) -> Tensor:
        """Return this rank's tokens of the sum of the ranks' `[batch, length, hidden]`."""
        by_rank = linear_map(term.transpose(0, 1), self._in_order.adjoint, self._in_order.apply)
        return self._tp.sum_and_scatter(by_rank.unflatten(0, (self._tp.size, -1))).transpose(0, 1).contiguous()

    def _gather(self, x: Tensor, axis: int) -> Tensor:
        by_rank = self._tp.all_gather(x.movedim(axis, 0)).flatten(0, 1)
        return linear_map(by_rank, self._in_order.apply, self._in_order.adjoint).movedim(0, axis).contiguous()
