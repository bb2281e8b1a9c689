"""The zigzag layout: which token lives on which rank."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hf_cp_trainer.tensors import inverse, upload


@dataclass(frozen=True)
class Zigzag:
    """Rows are padded to 2·size equal chunks, and rank r holds chunks r and 2·size-1-r, which balances causal work.

    A token's *column* is its place in its row, and its *address* is `row * padded + column`.
    """

    rows: int
    length: int
    size: int = 1
    rank: int = 0

    @property
    def chunks(self) -> int:
        return 1 if self.size == 1 else 2 * self.size

    @property
    def chunk(self) -> int:
        return -(-self.length // self.chunks)

    @property
    def padded(self) -> int:
        return self.chunk * self.chunks

    @property
    def local(self) -> int:
        return self.padded // self.size

    @cached_property
    def columns(self) -> Tensor:
        """`[ranks, local]`: the columns that each rank holds."""
        chunks = torch.arange(self.padded).view(self.chunks, -1)
        return chunks if self.size == 1 else torch.cat([chunks[: self.size], chunks[self.size :].flip(0)], 1)

    @cached_property
    def addresses(self) -> Tensor:
        """`[ranks, rows * local]`: the address of each token that each rank holds."""
        return (self.columns[:, None] + torch.arange(self.rows)[:, None] * self.padded).flatten(1)

    @cached_property
    def holders(self) -> Tensor:
        """`[rows, length]`: each token's place among all ranks' tokens, laid end to end."""
        return inverse(self.addresses.flatten()).view(self.rows, -1)[:, : self.length]

    def pad(self, x: Tensor, dim: int = 1, fill: int | None = None) -> Tensor:
        """Return a copy of `x` at the padded length."""
        if x.shape[dim] == self.padded == self.length:
            return x.clone(memory_format=torch.contiguous_format)
        return self._take(x, torch.arange(self.padded), dim, fill)

    def shard(self, x: Tensor, dim: int = 1, fill: int | None = None) -> Tensor:
        """Return this rank's part of `x`. Padding holds `fill`, or repeats the row's last token."""
        return x if self.size == 1 else self._take(x, self.columns[self.rank], dim, fill)

    def unshard(self, parts: Tensor) -> Tensor:
        """`[ranks, rows, local, ...]` to `[rows, length, ...]`."""
        if self.size == 1:
            return parts[0]
        order = self.holders
        return parts.flatten(0, 2).index_select(0, upload(order.flatten(), parts.device)).unflatten(0, order.shape)

    def _take(self, x: Tensor, columns: Tensor, dim: int, fill: int | None) -> Tensor:
        columns = upload(columns, x.device)
        out = x.index_select(dim, columns.clamp(max=self.length - 1))
        if fill is None:
            return out
        return out.masked_fill_((columns >= self.length).view(-1, *[1] * (x.ndim - dim % x.ndim - 1)), fill)
