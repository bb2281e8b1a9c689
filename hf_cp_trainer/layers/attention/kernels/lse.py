"""Merging the results of attention to different keys, by their log-sum-exp."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

NO_KEYS = -1e30  # the log-sum-exp of no keys: it loses to any other, and unlike -inf gives no NaN against itself

# Attention to some of the keys: the output `[tokens, heads, dim]`, and its log-sum-exp `[tokens, heads]`.
PartialAttention = tuple[Tensor, Tensor]


def merge_into(out: Tensor, lse: Tensor, other_out: Tensor | None, other_lse: Tensor) -> None:
    """Update a kernel's output and log-sum-exp in place, so that they also cover other keys.

    Args:
        out: `[tokens, heads, dim]`.
        lse: `[heads, tokens]`.
        other_out: The output for the other keys, or `None` if their values are zero, as a sink's are.
        other_lse: The log-sum-exp of the other keys.
    """
    total_lse = torch.logaddexp(lse, other_lse)
    weight = (lse - total_lse).exp().T[..., None]
    other_weight = (other_lse - total_lse).exp().T[..., None]
    if other_out is None:
        out.mul_(weight)
    else:
        torch.addcmul(out * weight, other_out, other_weight, out=out)  # in fp32, rounded once
    lse.copy_(total_lse)


def merge(parts: Sequence[PartialAttention], sinks: Tensor | None) -> Tensor:
    """Return the output of attention to the keys of all parts. It is differentiable.

    Args:
        parts: The results for disjoint sets of keys.
        sinks: The scores of attention sinks, which broadcast to `[tokens, heads]`.
    """
    outs = [out for out, _ in parts]
    lses = [lse for _, lse in parts]
    if len(parts) == 1 and sinks is None:
        return outs[0]
    if sinks is not None:
        lses.append(sinks.float().expand_as(lses[0]))
    weights = torch.stack(lses).softmax(0)[..., None].to(outs[0].dtype)
    total: Tensor = reduce(torch.add, (out * weight for out, weight in zip(outs, weights, strict=False)))
    return total


def with_lse_gradient(out: Tensor, dout: Tensor, dlse: Tensor) -> Tensor:
    """Return the `out` with which a kernel's backward also applies the gradient of the log-sum-exp.

    `merge` produces such a gradient, but kernels take none. They subtract `dout . out` from the gradient of each
    attention weight, just where `dlse` would be added. So `out` is shifted along `dout` to lower that by `dlse`.
    """
    norm: Tensor = dout.norm(dim=-1, keepdim=True, dtype=dlse.dtype).clamp(min=1e-30)
    return (out - dout * (dlse[..., None] / norm / norm)).to(out.dtype)
