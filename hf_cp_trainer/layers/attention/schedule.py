"""For one mask in one call: the order of a rank's tokens after the all-to-all, and which keys each of them sees."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.layers.attention.kernels.choice import Launch, Problem, choose_kernels
from hf_cp_trainer.layers.attention.transfers import KeyReads, Transfer
from hf_cp_trainer.layers.context import ShardContext

MIN_GATHERED_SHARE = 0.5  # keys are all-gathered only if the ranks read at least this share of what that brings them


class KeyRanges(NamedTuple):
    """`[batch, length]` on the host: each query sees the keys `low <= key < high` of its sequence."""

    low: Tensor
    high: Tensor


class Schedule:
    """Plans attention for this rank.

    After Ulysses' all-to-all, a rank holds one *block*: the tokens of its Ulysses group. Without a ring, that is all.
    Their order is: non-padding tokens (queries and keys), then padding (queries only, and only if its output is read).

    With a ring, a block's tokens are listed in *sections*, one for each chunk of a rank.
    Between two sections the mask is then full, causal or empty, which the fastest kernels need.
    Of another block, a rank gets only the keys that its queries read, unless the keys are all-gathered.

    Args:
        ranges: The mask, on the caller's batch.
        context: The call of the decoder.

    Attributes:
        route: Ulysses' all-to-all, which leaves the block's tokens in that order.
        key_counts: The number of keys in each block.
        gathers_keys: Whether the ring all-gathers all blocks' keys and values.
        transfers: Otherwise, the turns in which they travel.
        window_schedule: The schedule that `Window` has made from this one, if any.
    """

    def __init__(self, ranges: KeyRanges, context: ShardContext) -> None:
        self.ranges = ranges
        self.context = context
        self.window_schedule: Schedule | None = None
        self._launches: dict[Problem, list[list[Launch]]] = {}

        plan = context.plan
        ring = context.ring
        non_padding = plan.segments.non_padding.flatten()
        self._key_sections = [self._sections(block, non_padding) for block in range(ring.size)]
        padding_sections = self._sections(ring.rank, ~non_padding & context.padding_matters)
        self._query_sections = self._key_sections[ring.rank] + padding_sections
        self.key_counts = [sum(map(len, sections)) for sections in self._key_sections]
        self.route = plan.to_heads(context.ulysses, plan.layout.slots[torch.cat(self._query_sections)])
        self.gathers_keys = False
        self.transfers: list[Transfer] = []
        if ring.size > 1:
            self._plan_ring(non_padding)

    @cached_property
    def lookback(self) -> int:
        """The most tokens that a query's keys span, up to itself. It is 0 if any query sees a later key."""
        causal_high = torch.arange(1, self.ranges.high.shape[1] + 1)
        if (self.ranges.high > causal_high).any():
            return 0
        return int((causal_high - self.ranges.low).max())

    @property
    def merges_launches(self) -> bool:
        """Whether a query can be in several launches: one for each block of the ring, or each ancestor in a tree."""
        return self.context.ring.size > 1 or self.context.plan.tree is not None

    def launches(self, problem: Problem) -> list[list[Launch]]:
        """Return, for each block of keys, the kernel launches of this rank's queries on it."""
        if problem not in self._launches:
            launches: list[list[Launch]] = [[] for _ in self._key_sections]
            for low, high in self.context.plan.key_ranges(*self.ranges):
                for block, sections in zip(launches, self._key_sections, strict=True):
                    block += self._launches_on(sections, low, high, problem)
            self._launches[problem] = launches
            self.context.kernels["attention"] |= {launch.kernel.name for block in launches for launch in block}
            if self.context.fuses and problem.suits_flash4 and not problem.has_flash4:
                warn_once("FlashAttention 4 is faster on this GPU. In the checkout, run: pip install '.[fast]'")
        return self._launches[problem]

    def _plan_ring(self, is_key: Tensor) -> None:
        """Choose how the keys travel, and leave those that will not arrive out of the other blocks' sections."""
        context = self.context
        ring = context.ring
        own_keys = torch.cat(self._key_sections[ring.rank])
        reads = KeyReads.of(ring, list(context.plan.key_ranges(*self.ranges)), self._blocks, is_key, own_keys)
        num_gathered = (ring.size - 1) * sum(self.key_counts)
        self.gathers_keys = context.gather_keys and int(reads.counts.sum()) >= MIN_GATHERED_SHARE * num_gathered
        if self.gathers_keys:
            return
        self.transfers = reads.transfers(len(own_keys))
        for block, sections in enumerate(self._key_sections):
            if block != ring.rank:
                self._key_sections[block] = [keys[reads.wanted[keys]] for keys in sections]

    @cached_property
    def _blocks(self) -> Tensor:
        """The block of each token, by its flat index."""
        layout = self.context.plan.layout
        return layout.rank_of(layout.slots) // self.context.ulysses.size

    def _sections(self, block: int, is_selected: Tensor) -> list[Tensor]:
        """Return the flat indices of a block's selected tokens, section by section."""
        if self.context.ring.size == 1:
            return [is_selected.nonzero()[:, 0]]
        layout = self.context.plan.layout
        tokens = (is_selected & (self._blocks == block)).nonzero()[:, 0]
        chunks = layout.local_chunk_of(layout.slots[tokens])
        return [tokens[chunks == chunk] for chunk in range(layout.chunks_per_rank)]

    def _launches_on(self, key_sections: list[Tensor], low: Tensor, high: Tensor, problem: Problem) -> list[Launch]:
        """Return the launches of this rank's queries on one block of keys, for each pair of sections.

        `low` and `high` give each token a range of keys, by their flat indices.
        """
        num_tokens = len(low)
        if len(key_sections[0]) == len(self._query_sections[0]) == num_tokens:  # one section is the batch, in order
            return choose_kernels(low, high, problem)
        launches = []
        key_start = 0
        for keys in filter(len, key_sections):
            # For each flat index, how many of these keys come before it.
            keys_before = low.new_zeros(num_tokens + 1).index_fill_(0, keys + 1, 1).cumsum_(0)
            query_start = 0
            for queries in self._query_sections:
                section_low = keys_before.take(low.take(queries))
                section_high = keys_before.take(high.take(queries))
                launches += choose_kernels(section_low, section_high, problem, query_start, key_start)
                query_start += len(queries)
            key_start += len(keys)
        return launches
