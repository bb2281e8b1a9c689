"""torch's CUDA allocator as the planner sees it, and how much of its memory may be spent."""

import os

import torch

from hf_cp_trainer.compat.torch import set_allocator_settings
from hf_cp_trainer.tensors import free_bytes

GIB = 2**30
UNLIMITED = 2**62  # bytes; it fits the int64 in which the ranks agree
SPENDABLE = 0.94  # of free memory; the rest is left for fragmentation
SPENDABLE_IN_FIXED_SEGMENTS = 0.7  # without expandable segments, batches of changing lengths fragment memory more
NCCL_BYTES = 2**30  # left outside torch's cache: NCCL allocates buffers when it first uses an algorithm or a peer
SETTINGS_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class Allocator:
    """The memory counters of one GPU, in bytes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def free(self) -> int:
        """Return what tensors can still take, the allocator's cache included."""
        return free_bytes(self.device)

    def free_outside_cache(self) -> int:
        """Return what is left for code that does not allocate through torch, such as NCCL."""
        return torch.cuda.mem_get_info(self.device)[0]

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def peak_allocated(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def peak_reserved(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)

    def reset_peaks(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def use_expandable_segments(self) -> bool:
        """Turn on expandable segments for the process, and return whether they are on.

        If the user has set that option, or chosen another backend, nothing is changed.
        Without them, a batch puts its tensors into the blocks that a longer one left, and the rest of each is lost.
        """
        values = [os.environ[name] for name in SETTINGS_VARIABLES if os.environ.get(name)]
        settings = values[0].replace(" ", "") if values else ""
        if "expandable_segments" in settings or "cudaMallocAsync" in settings:
            return "expandable_segments:True" in settings
        set_allocator_settings(f"{settings},expandable_segments:True".lstrip(","))
        return True
