"""Dealing heads out to ranks, for any head count."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.tensors import spans


@dataclass(frozen=True)
class HeadSplit:
    """Gives each slot the same number of consecutive heads; missing ones are zeros.

    A tensor with fewer heads (keys and values, or Mamba's B and C) has one for each run of heads. A slot gets those
    that its own heads use, repeated where needed so that they still serve equal runs.
    """

    heads: int
    slots: int

    @property
    def each(self) -> int:
        return -(-self.heads // self.slots)

    def share(self, count: int) -> int:
        """How many of a tensor's `count` heads a slot gets."""
        if count == self.heads or count % self.slots == 0:
            return -(-count // self.slots)
        return self.each // math.gcd(self.each, self.heads // count)

    def spread(self, x: Tensor) -> Tensor:
        """`[tokens, heads, ...]` to `[slots, tokens, heads of a slot, ...]`."""
        count = x.shape[1]
        if count % self.slots and count == self.heads:
            x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, self.each * self.slots - count))
        elif count % self.slots:
            x = x.index_select(1, self._sources(count, x.device))
        return x.unflatten(1, (self.slots, -1)).transpose(0, 1)

    def collect(self, x: Tensor, count: int) -> Tensor:
        """The adjoint of `spread`: `[slots, tokens, heads of a slot, ...]` to `[tokens, count, ...]`."""
        x = x.transpose(0, 1).flatten(1, 2)
        if count % self.slots == 0 or count == self.heads:
            return x[:, :count].contiguous()
        total = x.new_zeros(len(x), count, *x.shape[2:], dtype=torch.float32)
        return total.index_add_(1, self._sources(count, x.device), x.float()).to(x.dtype)

    def _sources(self, count: int, device: torch.device) -> Tensor:
        run = self.heads // count
        firsts = torch.arange(0, self.each * self.slots, math.gcd(self.each, run), device=device)
        return firsts.clamp(max=self.heads - 1) // run


def head_groups(heads: int, key_heads: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Yield at most `most` query heads and their key heads: whole runs that share a key head, or a part of one."""
    run = heads // key_heads
    for keys in spans(key_heads, max(1, most // run)):
        first, end = keys.start * run, min(keys.stop * run, heads)
        for start in range(first, end, most):
            yield slice(start, min(start + most, end)), keys
