"""Custom autograd functions, which tensor subclasses cannot intercept."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import autograd_functions_wrapped
from hf_cp_trainer.layers.chunks import MOST_NARROW_SUMS
from hf_cp_trainer.loss.logits.evaluate import Share
from hf_cp_trainer.loss.logits.graph import Shard
from hf_cp_trainer.loss.logits.tensor import ShardedLogits, made_whole
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.tensors import pad_first_axis

# For a function that applies a head to `[tokens, hidden]`: the places of its arguments that have a row for each token.
Tokenwise = Mapping[type, Sequence[int]]


def gathering_for_functions(tokenwise: Tokenwise) -> AbstractContextManager:
    """A context in which each gets real tensors: this rank's tokens if it is `tokenwise`, and else the whole rows."""

    def around(kind: type, apply: Callable[..., Any], args: tuple, kwargs: Inputs) -> Any:
        if not any(isinstance(x, ShardedLogits) for x in (*args, *kwargs.values())):
            return apply(*args, **kwargs)
        if kind in tokenwise and not kwargs and all(map(_is_hidden_matrix, args)):
            return _on_own_tokens(apply, args, tokenwise[kind])
        args, kwargs = made_whole((args, kwargs), kind.__name__)
        return apply(*args, **kwargs)

    return autograd_functions_wrapped(around)


def _is_hidden_matrix(x: Any) -> bool:
    if not isinstance(x, ShardedLogits):
        return True
    return isinstance(x.lazy.node, Shard) and x.lazy.axis == 1 and x.ndim == 2 and not x.lazy.folded


def _on_own_tokens(apply: Callable[..., Any], args: tuple, per_token: Sequence[int]) -> tuple:
    sharded = [i for i, x in enumerate(args) if isinstance(x, ShardedLogits)]
    share = Share(*(args[i].lazy.rows for i in sharded))
    share.meet()
    leaves, count = share.leaves(), len(share.mine)
    own = {i: leaves[number] for i, number in zip(sharded, share.results, strict=True)}
    for i, x in enumerate(args):
        if isinstance(x, Tensor) and i not in own:  # FSDP2 averages the gradient of a model's own weight
            x = x if isinstance(x, nn.Parameter) else share.cp.mark_replicated(x)
            own[i] = share.own(x) if i in per_token else x
    # Each call makes a gradient of the head's whole weight, and autograd sums those in 16 bits.
    size = max(share.context.config.loss_chunk_tokens, -(-count // MOST_NARROW_SUMS))
    chunks = {i: pad_first_axis(own[i], max(count, 1)).split(size) for i in own if i in per_token}
    results = [
        apply(*(chunks[i][n] if i in chunks else own.get(i, x) for i, x in enumerate(args)))
        for n in range(len(chunks[sharded[0]]))
    ]
    return tuple(
        None if parts[0] is None else share.gather(torch.cat(parts)[:count]) for parts in zip(*results, strict=True)
    )
