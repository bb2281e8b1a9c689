"""Which keys travel between the ranks of a ring: only those that a query of the receiving rank reads.

Every rank computes the counts of all pairs of ranks from the full batch's mask, on the host, and so they agree.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Group, Pending
from hf_cp_trainer.plan.route import AllToAll, Gather

FlatRanges = Sequence[tuple[Tensor, Tensor]]  # what `ShardPlan.key_ranges` yields


@dataclass(frozen=True)
class Transfer:
    """One turn of the ring, in which each rank sends keys to the rank at one distance. All ranks must run it together.

    Args:
        block: The block whose keys this rank receives.
        outgoing: Picks the keys that this rank sends from those of its own block.
        exchange: Moves them.
    """

    block: int
    outgoing: Gather
    exchange: AllToAll

    def start(self, own_keys: Tensor) -> Pending:
        """Begin to send this rank's keys, and to receive the other block's."""
        return self.exchange.start(self.outgoing.apply(own_keys))

    def start_return(self, gradients: Tensor, total: Tensor) -> Callable[[], None]:
        """Begin to send the received keys' gradients back. The result waits, and adds what arrives to `total`."""
        wait = self.exchange.start_adjoint(gradients)
        return lambda: self.outgoing.add_adjoint(wait(), total)


@dataclass(frozen=True)
class KeyReads:
    """Which keys of the other blocks each block's queries read.

    Args:
        ring: The ranks, one for each block.
        counts: `[reading block, block of the keys]`: the number of keys, and zero for a block's own.
        wanted: For each token, whether this rank's queries read it.
        offered: For each block, which keys of this rank it reads, by their places in this rank's block.
    """

    ring: Group
    counts: Tensor
    wanted: Tensor
    offered: list[Tensor]

    @classmethod
    def of(cls, ring: Group, ranges: FlatRanges, blocks: Tensor, is_key: Tensor, own_keys: Tensor) -> "KeyReads":
        """Find the keys that are read. Padding counts as a query, so that only the batch decides what travels.

        Args:
            ring: The ranks.
            ranges: The keys that each token sees.
            blocks: The block of each token.
            is_key: Whether each token is a key, and no padding.
            own_keys: The flat indices of this rank's keys, in the order of its block.
        """
        counts = []
        offered = []
        for reader in range(ring.size):
            is_read = _keys_read_by((blocks == reader).nonzero()[:, 0], ranges) & is_key
            counts.append(blocks[is_read].bincount(minlength=ring.size))
            offered.append(is_read[own_keys].nonzero()[:, 0])
            if reader == ring.rank:
                wanted = is_read
        return cls(ring, torch.stack(counts).fill_diagonal_(0), wanted, offered)

    def transfers(self, num_own_keys: int) -> list[Transfer]:
        """Return the turns of the ring, without those in which no rank would send a key."""
        ring = self.ring
        ranks = torch.arange(ring.size)
        transfers = []
        for distance in range(1, ring.size):
            if not self.counts[ranks, (ranks - distance) % ring.size].any():
                continue
            reader = (ring.rank + distance) % ring.size
            block = (ring.rank - distance) % ring.size
            send_counts = self.counts[:, ring.rank] * (ranks == reader)
            receive_counts = self.counts[ring.rank] * (ranks == block)
            outgoing = Gather(self.offered[reader], num_own_keys, ring.device)
            transfers.append(Transfer(block, outgoing, AllToAll(ring, send_counts.tolist(), receive_counts.tolist())))
        return transfers


def _keys_read_by(queries: Tensor, ranges: FlatRanges) -> Tensor:
    """Return for each token whether it is in a range of one of these queries."""
    num_tokens = len(ranges[0][0])
    opened = torch.zeros(num_tokens + 1, dtype=torch.int32)  # the ranges that begin at a token, less those that end
    for low, high in ranges:
        first = low[queries]
        stop = high[queries]
        has_keys = (stop > first).int()
        opened.index_add_(0, first, has_keys)
        opened.index_add_(0, stop, -has_keys)
    return opened[:-1].cumsum_(0) > 0
