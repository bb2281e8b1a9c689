"""The plan that layers, media and the loss read."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.plan.layout import Layout, Zigzag
from hf_cp_trainer.plan.pieces import Pieces
from hf_cp_trainer.plan.route import AllToAll, AllToAllInOrder, Gather, Route
from hf_cp_trainer.plan.scale import LossScale
from hf_cp_trainer.plan.segments import NONE, Segments
from hf_cp_trainer.plan.tree import PrefixTree
from hf_cp_trainer.tensors import inverse, upload


class BranchHalos(NamedTuple):
    """This rank's tokens that are so near the start of a branch that some of their predecessors are in its ancestors.

    Args:
        tokens: Their indices in the flattened shard, on the host.
        counts: How many predecessors each has within the halo's size, on the host.
        route: Takes the flattened shard, and gives each one's halo, as `[tokens * size, ...]`.
    """

    tokens: Tensor
    counts: Tensor
    route: Route


@dataclass(frozen=True, eq=False)
class ShardPlan:
    """Where each token of one call is, and what it depends on. It is the same on all ranks, but for their number.

    Args:
        cp: The ranks that share the batch.
        segments: The tokens that the layers run: the batch's documents and padding, or its tree's branches.
        layout: Which rank holds each of those.
        targets: `[batch, length]` on the host: the token that each one must predict, if the call has such labels.
        scale: What the summed loss is divided by.
        tree: How those tokens stand for the batch's, if its sequences share prefixes.
    """

    cp: Group
    segments: Segments
    layout: Layout
    targets: Tensor | None = None
    scale: LossScale = field(default_factory=LossScale)
    tree: PrefixTree | None = None
    _halos: dict[int, Route] = field(default_factory=dict, init=False, repr=False)
    _branch_halos: dict[int, BranchHalos] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls,
        cp: Group,
        segments: Segments,
        layout: type[Layout] = Zigzag,
        targets: Tensor | None = None,
        scale: LossScale | None = None,
    ) -> "ShardPlan":
        """Return the plan that spreads `segments` over `cp` by a kind of layout."""
        return cls(cp, segments, layout(*segments.shape, cp.size, cp.rank), targets, scale or LossScale())

    def sharing(self, tree: PrefixTree) -> "ShardPlan":
        """Return the plan that runs the batch as this tree."""
        layout = type(self.layout)(*tree.segments.shape, self.cp.size, self.cp.rank)
        return replace(self, segments=tree.segments, layout=layout, tree=tree)

    def merged_into(self, cp: Group) -> "ShardPlan":
        """Return the plan of a smaller group, each of whose ranks holds the shards of some consecutive ones of this."""
        layout = type(self.layout)(*self.segments.shape, cp.size, cp.rank, refinement=self.cp.size // cp.size)
        return replace(self, cp=cp, layout=layout)

    # The caller's batch

    @property
    def batch(self) -> Segments:
        """The documents and the padding as the caller gave them."""
        return self.segments if self.tree is None else self.tree.batch

    @cached_property
    def batch_slots(self) -> Tensor:
        """`[batch * length]`: the slot of each of the caller's tokens. Those of a shared prefix have the same."""
        return self.layout.slots if self.tree is None else self.layout.slots[self.tree.indices]

    def key_ranges(self, low: Tensor, high: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Translate the caller's mask into ranges of flat indices. Together they hold the keys that each token sees.

        Args:
            low: `[batch, length]`: the index in its sequence of the first key that each query sees.
            high: `[batch, length]`: the index after the last.
        """
        if self.tree is not None:
            yield from self.tree.split_key_ranges(low, high)
            return
        sequence_starts = torch.arange(self.layout.batch_size)[:, None] * self.layout.length
        yield (low + sequence_starts).flatten(), (high + sequence_starts).flatten()

    # This rank's tokens

    def local(self, x: Tensor, fill: int | None = None) -> Tensor:
        """Return this rank's shard of a host tensor with the caller's `[batch, length]`, on the device."""
        if self.tree is not None:
            x = x.expand(self.batch.shape).flatten()[None, self.tree.sources]
        return upload(self.layout.shard(x, fill=fill), self.cp.device)

    @cached_property
    def local_offsets(self) -> Tensor:
        """`[batch, local_length]` on the device: how many tokens of its segment come before each of this rank's."""
        return upload(self.layout.local_indices - self.layout.shard(self.segments.begin), self.cp.device)

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.layout, self.segments)

    @cached_property
    def padded_segment_lengths(self) -> list[int]:
        """The tokens in each segment, where a sequence's last one has the layout's padding."""
        return self.layout.pad(self.segments.ids).flatten().bincount().tolist()

    # Other ranks' tokens

    def all_gather(self, shard: Tensor) -> Tensor:
        """Return the caller's `[batch, length, ...]` on every rank, from the ranks' shards, differentiably."""
        shards = self.cp.all_gather(shard)
        if self.tree is None:
            return self.layout.unshard(shards)
        in_order = shards.flatten(0, 2).index_select(0, upload(self.batch_slots, shard.device))
        return torch.unflatten(in_order, 0, self.batch.shape)

    def fetch(self, wanted: list[Tensor]) -> Route:
        """Return the route from the flattened shards to the slots that each rank wants. `NONE` gives zeros."""
        return Route.fetch(self.cp, [self.layout.num_local_tokens] * self.cp.size, wanted)

    def halo(self, size: int) -> Route:
        """Return the route that brings each of this rank's chunks the `size` tokens that come before it.

        It takes the flattened shard, and gives `[chunks * size, ...]`. Before the start of a document there are zeros.
        """
        if size not in self._halos:
            layout = self.layout
            # [cp_size, batch, chunks_per_rank]: each chunk's first token. A chunk of nothing but padding needs no halo.
            starts = layout.chunk_starts[:, None].expand(-1, layout.batch_size, -1)
            is_padding = starts >= layout.length
            firsts = starts.masked_fill(is_padding, 0) + layout.length * torch.arange(layout.batch_size)[:, None]
            before = self.segments.predecessors(firsts.flatten(), size)
            slots = layout.slots[before].masked_fill((before == NONE) | is_padding.reshape(-1, 1), NONE)
            self._halos[size] = self.fetch(list(slots.view(self.cp.size, -1)))
        return self._halos[size]

    def branch_halos(self, size: int) -> BranchHalos:
        """Return the first `size` tokens of each branch that are on this rank, with the way to their predecessors."""
        if size not in self._branch_halos:
            segments = self.segments
            layout = self.layout
            is_near_start = torch.arange(layout.length) - segments.begin < size
            tokens = (is_near_start & (segments.depths[segments.ids] > 0)).flatten().nonzero()[:, 0]
            before = segments.predecessors(tokens, size)
            slots = layout.slots[before].masked_fill(before == NONE, NONE)
            ranks = layout.rank_of(layout.slots[tokens])
            route = self.fetch([slots[ranks == rank].flatten() for rank in range(self.cp.size)])
            is_local = ranks == self.cp.rank
            local_tokens = layout.index_in_shard(layout.slots[tokens[is_local]])
            self._branch_halos[size] = BranchHalos(local_tokens, (before[is_local] != NONE).sum(1), route)
        return self._branch_halos[size]

    def to_heads(self, group: Group, slots: Tensor) -> Route:
        """Return the all-to-all of Ulysses: each rank gives up its tokens, and gets all of them for some of the heads.

        It takes `[group.size * num_local_tokens, ...]`, whose r-th part holds rank r's heads of this rank's tokens.

        Args:
            group: Consecutive ranks of the CP group.
            slots: The tokens of those ranks that the result holds, in its order.
        """
        layout = self.layout
        first_rank = layout.rank - group.rank
        count = group.size * layout.num_local_tokens
        arrivals = slots - first_rank * layout.num_local_tokens
        everything = Gather(None, count, group.device)
        # With several sequences it would take an all-to-all for each chunk of each, which costs more than a copy.
        if layout.batch_size > 1 or group.size == 1 or not group.has_chunked_all_to_all:
            return Route(everything, AllToAll(group), Gather(arrivals, count, group.device))
        chunks = layout.chunk_table[first_rank : first_rank + group.size]
        places = inverse(chunks.flatten().argsort())
        by_arrival = torch.arange(count).view(-1, layout.chunk_length)[places].flatten()
        exchange = AllToAllInOrder(group, places.view_as(chunks).tolist())
        return Route(everything, exchange, Gather(by_arrival[arrivals], count, group.device))
