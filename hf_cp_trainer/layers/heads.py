"""Dividing heads among ranks, and into groups, for any head count."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.tensors import ceil_div, spans


@dataclass(frozen=True)
class HeadSplit:
    """Gives each rank the same number of consecutive heads. If they do not divide evenly, heads of zeros are added.

    A tensor may have fewer heads, each of which serves a group of the others: keys and values, or Mamba's B and C.
    A rank gets those that its own heads use, repeated where needed so that they still serve groups of one size.

    Args:
        num_heads: The number of query heads.
        num_ranks: The number of ranks that share them.
    """

    num_heads: int
    num_ranks: int

    @property
    def heads_per_rank(self) -> int:
        return ceil_div(self.num_heads, self.num_ranks)

    def local_count(self, count: int) -> int:
        """Return how many heads a rank gets of a tensor that has `count` heads."""
        if self._repeats(count):
            return self.heads_per_rank // self._local_group_size(count)
        return ceil_div(count, self.num_ranks)

    def split(self, x: Tensor) -> Tensor:
        """Turn `[tokens, heads, ...]` into `[ranks, tokens, local heads, ...]`."""
        count = x.shape[1]
        if self._repeats(count):
            x = x.repeat_interleave(self._num_copies(count), 1)
        if num_missing := self.local_count(count) * self.num_ranks - x.shape[1]:
            x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, num_missing))
        return x.unflatten(1, (self.num_ranks, -1)).transpose(0, 1)

    def join(self, x: Tensor, count: int) -> Tensor:
        """Turn `[ranks, tokens, local heads, ...]` into `[tokens, count, ...]`. It is the adjoint of `split`."""
        x = x.transpose(0, 1).flatten(1, 2)
        if not self._repeats(count):
            return x[:, :count].contiguous()
        num_copies = self._num_copies(count)
        copies: Tensor = x[:, : count * num_copies].unflatten(1, (count, num_copies))
        return copies.sum(2, dtype=x.dtype).contiguous()

    def _repeats(self, count: int) -> bool:
        """Whether the heads of a tensor that has `count` of them must be repeated."""
        return count != self.num_heads and count % self.num_ranks != 0

    def _local_group_size(self, count: int) -> int:
        """Return how many of a rank's query heads each repeated head serves."""
        return math.gcd(self.heads_per_rank, self.num_heads // count)

    def _num_copies(self, count: int) -> int:
        """Return how many times each of the `count` heads is repeated, over all ranks."""
        return self.num_heads // count // self._local_group_size(count)


class HeadGroup(NamedTuple):
    """Some consecutive query heads, and the key/value heads that they use."""

    query_heads: slice
    kv_heads: slice


def head_groups(num_heads: int, num_kv_heads: int, max_heads: int) -> Iterator[HeadGroup]:
    """Yield groups of up to `max_heads` query heads.

    A group has either all the query heads of some key/value heads, or some of the query heads of one.
    """
    heads_per_kv_head = num_heads // num_kv_heads
    for kv_heads in spans(num_kv_heads, max(1, max_heads // heads_per_kv_head)):
        first = kv_heads.start * heads_per_kv_head
        end = min(kv_heads.stop * heads_per_kv_head, num_heads)
        for start in range(first, end, max_heads):
            yield HeadGroup(slice(start, min(start + max_heads, end)), kv_heads)
