"""Layouts: which rank of a CP group holds each token."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.tensors import ceil_div, inverse, upload


@dataclass(frozen=True)
class Layout(ABC):
    """Pads each sequence, cuts it into equal chunks, and deals the chunks out to the ranks.

    A subclass only says which chunks each rank gets. With one rank, a sequence is one chunk and has no padding.

    A rank's *shard* is `[batch, local_length]`: its chunks of each sequence, one after the other.
    A token's *slot* is its place in all ranks' flattened shards, laid end to end.

    Args:
        batch_size: The number of sequences.
        length: The tokens in each, before the layout's own padding.
        cp_size: The number of ranks.
        rank: This one.
        refinement: The padding is that of a layout with this many times the ranks, each of which has a part of a shard.
    """

    batch_size: int
    length: int
    cp_size: int = 1
    rank: int = 0
    refinement: int = 1

    @abstractmethod
    def deal_chunks(self) -> Tensor:
        """Return `[cp_size, chunks per rank]`: the numbers of the chunks that each rank holds, in rising order."""

    # Sizes

    @cached_property
    def chunk_table(self) -> Tensor:
        """`[cp_size, chunks_per_rank]`: the numbers of each rank's chunks."""
        return self.deal_chunks() if self.cp_size > 1 else torch.zeros(1, 1, dtype=torch.long)

    @property
    def chunks_per_rank(self) -> int:
        return self.chunk_table.shape[1]

    @cached_property
    def padded_length(self) -> int:
        """A multiple of the number of chunks, and of the 2·cp that torch's `context_parallel` needs."""
        if self.cp_size == 1:
            return self.length
        multiple = math.lcm(self.chunk_table.numel(), 2 * self.cp_size) * self.refinement
        return ceil_div(self.length, multiple) * multiple

    @property
    def local_length(self) -> int:
        return self.padded_length // self.cp_size

    @property
    def chunk_length(self) -> int:
        return self.local_length // self.chunks_per_rank

    @property
    def local_shape(self) -> tuple[int, int]:
        return self.batch_size, self.local_length

    @property
    def num_local_tokens(self) -> int:
        return self.batch_size * self.local_length

    # Where the tokens are

    @cached_property
    def indices(self) -> Tensor:
        """`[cp_size, local_length]`: the index in its sequence of each token of each shard."""
        return torch.arange(self.padded_length).view(-1, self.chunk_length)[self.chunk_table].flatten(1)

    @property
    def local_indices(self) -> Tensor:
        """`[local_length]`: the same for this rank."""
        return self.indices[self.rank]

    @cached_property
    def padded_slots(self) -> Tensor:
        """`[batch, padded_length]`: the slot of each token, the layout's padding included."""
        sequence_starts = torch.arange(self.batch_size)[:, None] * self.padded_length
        in_slot_order = (self.indices[:, None] + sequence_starts).flatten()
        return inverse(in_slot_order).view(self.batch_size, -1)

    @cached_property
    def slots(self) -> Tensor:
        """`[batch * length]`: the slot of each token, by its flat index."""
        return self.padded_slots[:, : self.length].flatten()

    def rank_of(self, slots: Tensor) -> Tensor:
        return slots // self.num_local_tokens

    def index_in_shard(self, slots: Tensor) -> Tensor:
        """Return each slot's place in its rank's flattened shard."""
        return slots % self.num_local_tokens

    def local_chunk_of(self, slots: Tensor) -> Tensor:
        """Return which of its rank's chunks of the sequence each slot is in."""
        return slots % self.local_length // self.chunk_length

    def local_spans(self, size: int) -> list[slice]:
        """Cut the flattened shard into spans of up to `size` tokens. None crosses the edge of a chunk."""
        return [
            slice(chunk + start, chunk + min(start + size, self.chunk_length))
            for chunk in range(0, self.num_local_tokens, self.chunk_length)
            for start in range(0, self.chunk_length, size)
        ]

    # Sharding tensors that every rank has

    def pad(self, x: Tensor, dim: int = 1, fill: int | None = None) -> Tensor:
        """Return a copy of `x` at the padded length. The padding holds `fill`, or repeats the last token."""
        if x.shape[dim] == self.padded_length == self.length:
            return x.clone(memory_format=torch.contiguous_format)
        return self._take(x, torch.arange(self.padded_length), dim, fill)

    def shard(self, x: Tensor, dim: int = 1, fill: int | None = None) -> Tensor:
        """Return this rank's shard of `x`, whose tokens run along `dim`."""
        return x if self.cp_size == 1 else self._take(x, self.local_indices, dim, fill)

    def all_shards(self, x: Tensor, fill: int | None = None) -> list[Tensor]:
        """Return every rank's flattened shard of a `[batch, length]` host tensor."""
        return list(self.pad(x, fill=fill)[:, self.indices].transpose(0, 1).flatten(1))

    def unshard(self, shards: Tensor) -> Tensor:
        """Put `[cp_size, batch, local_length, ...]` back together as `[batch, length, ...]`."""
        if self.cp_size == 1:
            return shards[0]
        in_order = shards.flatten(0, 2).index_select(0, upload(self.slots, shards.device))
        return torch.unflatten(in_order, 0, (self.batch_size, self.length))

    def for_torch(self, x: Tensor, dim: int, fill: int | None) -> Tensor:
        """Return a padded copy of `x` from which torch's `context_parallel` takes this layout's shards.

        Torch cuts `dim` into 2·cp pieces, and gives rank r the pieces r and 2·cp-1-r. The copy has an axis for those.
        """
        first_halves, second_halves = self.indices.chunk(2, 1)
        order = torch.cat([first_halves, second_halves.flip(0)]).flatten()
        is_sorted = bool((order.diff() > 0).all())
        copy = self.pad(x, dim, fill) if is_sorted else self._take(x, order, dim, fill)
        return torch.unflatten(copy, dim, (2 * self.cp_size, -1))

    # Chunks and their halos

    def split_into_chunks(self, shard: Tensor) -> Tensor:
        """View `[batch, local_length, ...]` as `[batch * chunks_per_rank, chunk_length, ...]`."""
        return torch.unflatten(shard, 1, (-1, self.chunk_length)).flatten(0, 1)

    @property
    def chunk_starts(self) -> Tensor:
        """`[cp_size, chunks_per_rank]`: the index in its sequence of each chunk's first token."""
        return self.chunk_table * self.chunk_length

    def chunks_with_halos(self, x: Tensor, halo_size: int, before: int = 0) -> Tensor:
        """Return this rank's chunks of a `[batch, length]` host tensor, each behind the `halo_size` values before it.

        The result is `[batch * chunks_per_rank, halo_size + chunk_length]`.
        Places before a sequence hold `before`, and places after it 0.
        """
        padded = F.pad(F.pad(x, (0, self.padded_length - self.length)), (halo_size, 0), value=before)
        indices = self.chunk_starts[self.rank, :, None] + torch.arange(halo_size + self.chunk_length)
        return padded[:, indices].flatten(0, 1)

    def _take(self, x: Tensor, indices: Tensor, dim: int, fill: int | None) -> Tensor:
        indices = upload(indices, x.device)
        taken = x.index_select(dim, indices.clamp(max=self.length - 1))
        if fill is None:
            return taken
        axes_after = x.ndim - dim % x.ndim - 1
        return taken.masked_fill_((indices >= self.length).view(-1, *[1] * axes_after), fill)


class Zigzag(Layout):
    """Cuts a sequence into 2·cp chunks. Rank r holds chunks r and 2·cp-1-r, which balances causal attention."""

    def deal_chunks(self) -> Tensor:
        early = torch.arange(self.cp_size)
        late = 2 * self.cp_size - 1 - early
        return torch.stack([early, late], 1)
