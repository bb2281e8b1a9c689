"""For one mask in one call: the order in which a rank lines up its tokens, and which keys each of them sees."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.distributed.group import Pending
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.layers.attention.kernels.choice import Launch, Problem, choose_kernels
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.tensors import pad_rows, upload


class Schedule:
    """After the all-to-all, a rank holds one *block*: the tokens of its Ulysses group. Without a ring, that is all.

    It lines up the block's real tokens, which are its keys, and then the caller's padding, which only asks.
    """

    def __init__(self, spans: tuple[Tensor, Tensor], context: ShardContext) -> None:
        """`spans` are those of a `Mask`."""
        self.spans, self.context, self._launches = spans, context, dict[Problem, list[list[Launch]]]()
        self.of_lines: Schedule | None = None  # see `Window`
        layout, device = context.layout, context.cp.device
        extra, row_start = (0, layout.padded - layout.length), torch.arange(layout.rows)[:, None] * layout.padded
        self._low, self._high = ((F.pad(x, extra) + row_start).flatten() for x in spans)
        real = F.pad(context.documents.real, extra).flatten()
        asking = F.pad(~context.documents.real, extra).flatten() & context.padding_matters
        blocks = layout.addresses.view(context.ring.size, -1)

        def sections(block: Tensor, chosen: Tensor) -> list[Tensor]:
            """Return the chosen addresses in order: with a ring, the early and the late ones apart."""
            if len(blocks) == 1:
                return [chosen.nonzero()[:, 0]]
            held = (torch.zeros_like(real).index_fill_(0, block, True) & chosen).nonzero()[:, 0]
            early = held % layout.padded < layout.padded // 2
            return [held[early], held[~early]]

        self._sorts = (
            layout.rows == 1 and context.ulysses.size > 1 and context.ulysses.can_sort
        )  # it takes two exchanges a row
        mine = blocks[context.ring.rank]
        if self._sorts:
            early, late = mine.view(context.ulysses.size, 2, -1).unbind(1)
            mine = torch.cat([early, late.flip(0)]).flatten()
        self._keys = [sections(block, real) for block in blocks]
        self._queries = self._keys[context.ring.rank] + sections(mine, asking)
        self.key_counts = [sum(map(len, keys)) for keys in self._keys]

        order = torch.empty(len(real), dtype=torch.long).scatter_(0, mine, torch.arange(len(mine)))[
            torch.cat(self._queries)
        ]
        self._count, self._block, self._in_place = len(order), len(mine), order.equal(torch.arange(len(order)))
        if not self._in_place:
            back = torch.full_like(mine, len(order)).scatter_(0, order, torch.arange(len(order)))
            self._order, self._back = upload(order, device), upload(back, device)

    @cached_property
    def lookback(self) -> int:
        """The most columns that a query's keys span up to itself, or 0 if any query looks ahead."""
        (low, high), ends = self.spans, torch.arange(1, self.context.layout.length + 1)
        return 0 if (high > ends).any() else int((ends - low).max())

    def start_to_block(self, x: Tensor) -> Pending:
        """`[ranks, this rank's tokens, width]` leaves, and `[queries, width]` arrives."""
        wait = self.context.ulysses.start_sorting(x) if self._sorts else self.context.ulysses.start_all_to_all(x)
        return lambda: self.line_up(wait().flatten(0, 1))

    def start_to_ranks(self, x: Tensor) -> Pending:
        """The reverse."""
        x = self.put_back(x).unflatten(0, (self.context.ulysses.size, -1))
        return (
            self.context.ulysses.start_sorting(x, back=True)
            if self._sorts
            else self.context.ulysses.start_all_to_all(x)
        )

    def line_up(self, x: Tensor) -> Tensor:
        """`[the block's tokens as received, ...]` to `[queries, ...]`."""
        return x[: self._count] if self._in_place else x.index_select(0, self._order)

    def put_back(self, x: Tensor) -> Tensor:
        """The reverse. Tokens that were left out get zeros."""
        if self._in_place:
            return pad_rows(x, self._block)
        if self._count < self._block:
            x = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        return x.index_select(0, self._back)

    def launches(self, problem: Problem) -> list[list[Launch]]:
        """Return, for each block of keys, the work that this block's queries have with it."""
        if problem not in self._launches:
            self._launches[problem] = [self._against(keys, problem) for keys in self._keys]
            self.context.kernels["attention"] |= {x.kernel.name for block in self._launches[problem] for x in block}
            if self.context.fuses and problem.suits_flash4 and not problem.has_flash4:
                warn_once("FlashAttention 4 is faster on this GPU. In the checkout, run: pip install '.[fast]'")
        return self._launches[problem]

    def _against(self, key_sections: list[Tensor], problem: Problem) -> list[Launch]:
        if len(key_sections[0]) == len(self._queries[0]) == len(self._low):  # every address is its own place
            return choose_kernels(self._low, self._high, problem)
        launches, key_start = [], 0
        for keys in key_sections:
            query_start = 0
            before = self._low.new_zeros(len(self._low) + 1).index_fill_(0, keys + 1, 1).cumsum_(0)  # keys, by address
            for queries in self._queries:
                low, high = (before.take(edge.take(queries)) for edge in (self._low, self._high))
                launches += choose_kernels(low, high, problem, query_start, key_start)
                query_start += len(queries)
            key_start += len(keys)
        return launches
