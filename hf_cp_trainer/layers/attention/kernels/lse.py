"""Merging attention over two sets of keys by their log-sum-exp."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

NO_KEYS = -1e30  # a log-sum-exp that loses to any other, and gives no NaN against itself


def merge_into(out: Tensor, lse: Tensor, other: Tensor | None, other_lse: Tensor) -> None:
    """Make `out` `[tokens, heads, dim]` and `lse` `[heads, tokens]` cover the other keys too.

    `other` is `None` for keys whose values are zero, as a sink's are.
    """
    total = torch.logaddexp(lse, other_lse)
    share, other_share = ((x - total).exp().T[..., None] for x in (lse, other_lse))
    if other is None:
        out.mul_(share)
    else:
        torch.addcmul(out * share, other, other_share, out=out)  # in fp32, rounded once
    lse.copy_(total)


def merged(parts: Sequence[tuple[Tensor, Tensor]], sink: Tensor | None) -> Tensor:
    """The same with autograd, for outputs whose log-sum-exp is `[tokens, heads]`, and a sink that broadcasts to it."""
    outs, lses = zip(*parts, strict=True)
    if len(outs) == 1 and sink is None:
        return outs[0]
    sinks = [] if sink is None else [sink.float().expand_as(lses[0])]
    shares = torch.stack([*lses, *sinks]).softmax(0)[..., None].to(outs[0].dtype)
    return reduce(torch.add, (out * share for out, share in zip(outs, shares, strict=False)))


def with_lse_gradient(out: Tensor, dout: Tensor, dlse: Tensor) -> Tensor:
    """Return the output to show a kernel's backward, so that it also applies the gradient of `merged`'s log-sum-exp.

    A kernel subtracts `dout . out` from each weight's gradient, where `dlse` would be added.
    """
    size = dout.norm(dim=-1, keepdim=True, dtype=dlse.dtype).clamp(min=1e-30)
    return (out - dout * (dlse[..., None] / size / size)).to(out.dtype)
