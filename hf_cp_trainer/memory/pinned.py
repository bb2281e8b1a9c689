"""Pinned host memory in blocks of one size, which serve tensors of any length.

Torch's own allocator would round each tensor up to a power of two, and keep a block of each size that it has seen.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_cp_trainer.tensors import ceil_div


@dataclass
class BlockPool:
    """Lends blocks of bytes. It never frees one, since pinning takes far longer than copying.

    All copies to and from its blocks must be on one stream. A block can then be lent again while they still run.

    Args:
        block_bytes: A power of two.
        held_bytes: The size of all its blocks.
        lent_bytes: The size of those that are in use.
    """

    block_bytes: int = 2**26
    held_bytes: int = 0
    lent_bytes: int = 0
    _free: list[Tensor] = field(default_factory=list)

    def rounded(self, nbytes: int) -> int:
        """Return the size of the blocks that hold this many bytes."""
        return ceil_div(nbytes, self.block_bytes) * self.block_bytes

    def take(self, device: torch.device) -> Tensor:
        """Lend a block, for copies from this device."""
        if not self._free:
            self._free.append(torch.empty(self.block_bytes, dtype=torch.uint8, pin_memory=device.type != "cpu"))
            self.held_bytes += self.block_bytes
        self.lent_bytes += self.block_bytes
        return self._free.pop()

    def give_back(self, blocks: list[Tensor]) -> None:
        self.lent_bytes -= len(blocks) * self.block_bytes
        self._free += blocks


POOL = BlockPool()
