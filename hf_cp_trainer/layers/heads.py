"""Dealing heads out to ranks, for any head count."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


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
