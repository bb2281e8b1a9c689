"""Pinned host memory in blocks of one size, which serve tensors of any length.

Torch's own allocator would round each tensor up to a power of two, and keep a block of each size that it has seen.
It also pins a tenth as fast as registering huge pages does, if several threads have touched those.
"""

import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_cp_trainer.tensors import ceil_div

TOUCHING_THREADS = 8


@dataclass
class BlockPool:
    """Lends blocks of bytes. It never frees one, since pinning takes longer than copying.

    All copies to and from its blocks must be on one stream. A block can then be lent again while they still run.

    Args:
        block_bytes: A power of two.
    """

    block_bytes: int = 2**26
    _all: list[Tensor] = field(default_factory=list, init=False)
    _free: list[Tensor] = field(default_factory=list, init=False)

    @property
    def held_bytes(self) -> int:
        return len(self._all) * self.block_bytes

    @property
    def lent_bytes(self) -> int:
        return (len(self._all) - len(self._free)) * self.block_bytes

    def rounded(self, nbytes: int) -> int:
        """Return the size of the blocks that hold this many bytes."""
        return ceil_div(nbytes, self.block_bytes) * self.block_bytes

    def take(self, count: int, device: torch.device) -> list[Tensor]:
        """Lend that many blocks, for copies from this device."""
        if count > len(self._free):
            new_blocks = _pinned_blocks(count - len(self._free), self.block_bytes, device)
            self._all += new_blocks
            self._free += new_blocks
        return [self._free.pop() for _ in range(count)]

    def give_back(self, blocks: list[Tensor]) -> None:
        self._free += blocks


def _pinned_blocks(count: int, nbytes: int, device: torch.device) -> list[Tensor]:
    if sys.platform != "linux" or device.type not in ("cuda", "cpu"):
        return [torch.empty(nbytes, dtype=torch.uint8, pin_memory=device.type != "cpu") for _ in range(count)]
    with ThreadPoolExecutor(TOUCHING_THREADS) as threads:
        blocks = list(threads.map(_resident_block, [nbytes] * count))
    for block in blocks if device.type == "cuda" else ():
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), nbytes, 0))
    return blocks


def _resident_block(nbytes: int) -> Tensor:
    """Map a block, and make the kernel provide its pages now."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_DONTFORK)  # a forked loader worker would get its own copy of pinned pages
    with suppress(OSError):  # the kernel may have no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = torch.frombuffer(pages, dtype=torch.uint8)
    block[:: mmap.PAGESIZE].zero_()
    return block


POOL = BlockPool()
