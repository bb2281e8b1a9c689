"""Merging attention over two sets of keys by their log-sum-exp."""

import torch
from torch import Tensor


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
