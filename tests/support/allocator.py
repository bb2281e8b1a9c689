"""A CPU device with a capacity, for the memory planner: it counts the bytes of the tensors that are alive."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_cp_trainer.memory.pinned import POOL

PLAIN = (torch.Tensor, torch.nn.Parameter)


class CountingAllocator(TorchDispatchMode):
    """It has the methods of `Allocator`. `highest` is the peak that no reset touches."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.now, self.peak, self.highest = capacity, 0, 0, 0
        self.known = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if type(x) in PLAIN]
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and (storage := x.untyped_storage()) not in self.known and storage not in given:
                self.known.add(storage)
                if x.is_meta or (x.dtype == torch.uint8 and x.shape == (POOL.block_bytes,)):  # on the host
                    continue
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.now += nbytes
        self.peak, self.highest = max(self.peak, self.now), max(self.highest, self.now)

    def free(self):
        return self.capacity - self.now

    free_outside_cache = free

    def allocated(self):
        return self.now

    def peak_allocated(self):
        return self.peak

    peak_reserved = peak_allocated

    def reset_peaks(self):
        self.peak = self.now

    def empty_cache(self):
        pass

    def use_expandable_segments(self):
        return True
