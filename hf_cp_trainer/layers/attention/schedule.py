"""For one mask in one call: the order of a rank's tokens after the all-to-all, and which keys each of them sees."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.layers.attention.kernels.choice import Launch, Problem, choose_kernels
from hf_cp_trainer.layers.context import ShardContext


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

    Attributes:
        route: Ulysses' all-to-all, which leaves the block's tokens in that order.
        key_counts: The number of keys in each block.
        of_windows: The schedule that `Window` has made from this one, if any.
    """

    def __init__(self, ranges: KeyRanges, context: ShardContext) -> None:
        self.ranges = ranges
        self.context = context
        self.of_windows: Schedule | None = None
        self._launches: dict[Problem, list[list[Launch]]] = {}

        plan, ring = context.plan, context.ring
        sequence_starts = torch.arange(plan.layout.batch_size)[:, None] * plan.layout.length
        self._low = (ranges.low + sequence_starts).flatten()
        self._high = (ranges.high + sequence_starts).flatten()

        non_padding = plan.segments.non_padding.flatten()
        self._keys = [self._sections(block, non_padding) for block in range(ring.size)]
        self._queries = self._keys[ring.rank] + self._sections(ring.rank, ~non_padding & context.padding_matters)
        self.key_counts = [sum(map(len, sections)) for sections in self._keys]
        self.route = plan.to_heads(context.ulysses, plan.layout.slots[torch.cat(self._queries)])

    @cached_property
    def lookback(self) -> int:
        """The most tokens that a query's keys span, up to itself. It is 0 if any query looks ahead."""
        ends = torch.arange(1, self.context.plan.layout.length + 1)
        return 0 if (self.ranges.high > ends).any() else int((ends - self.ranges.low).max())

    def launches(self, problem: Problem) -> list[list[Launch]]:
        """Return, for each block of keys, the kernel launches of this rank's queries on it."""
        if problem not in self._launches:
            self._launches[problem] = [self._launches_on(keys, problem) for keys in self._keys]
            self.context.kernels["attention"] |= {x.kernel.name for block in self._launches[problem] for x in block}
            if self.context.fuses and problem.suits_flash4 and not problem.has_flash4:
                warn_once("FlashAttention 4 is faster on this GPU. In the checkout, run: pip install '.[fast]'")
        return self._launches[problem]

    def _sections(self, block: int, chosen: Tensor) -> list[Tensor]:
        """Return the flat indices of a block's chosen tokens, section by section."""
        if self.context.ring.size == 1:
            return [chosen.nonzero()[:, 0]]
        layout = self.context.plan.layout
        is_in_block = layout.rank_of(layout.slots) // self.context.ulysses.size == block
        tokens = (chosen & is_in_block).nonzero()[:, 0]
        chunks = layout.local_chunk_of(layout.slots[tokens])
        return [tokens[chunks == chunk] for chunk in range(layout.chunks_per_rank)]

    def _launches_on(self, key_sections: list[Tensor], problem: Problem) -> list[Launch]:
        if len(key_sections[0]) == len(self._queries[0]) == len(self._low):  # the block is the batch, in its order
            return choose_kernels(self._low, self._high, problem)
        launches = []
        key_start = 0
        for keys in key_sections:
            # For each flat index, how many of these keys lie before it.
            keys_before = self._low.new_zeros(len(self._low) + 1).index_fill_(0, keys + 1, 1).cumsum_(0)
            query_start = 0
            for queries in self._queries:
                low = keys_before.take(self._low.take(queries))
                high = keys_before.take(self._high.take(queries))
                launches += choose_kernels(low, high, problem, query_start, key_start)
                query_start += len(queries)
            key_start += len(keys)
        return launches
