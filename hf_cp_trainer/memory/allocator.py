"""What the planner asks of torch's CUDA allocator."""

import os

import torch

from hf_cp_trainer.compat.torch import set_allocator_settings
from hf_cp_trainer.tensors import free_bytes

SETTINGS_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class Allocator:
    """The counters of one GPU, in bytes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def free(self) -> int:
        """What tensors can still take, the allocator's cache included."""
        return free_bytes(self.device)

    def free_outside_cache(self) -> int:
        """What is left for code that does not allocate through torch, such as NCCL."""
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
        """Turn them on for the process, unless the user has set them or another backend. Return whether they are on.

        Without them, a batch puts its tensors into the blocks that a longer one left, and the rest of each is lost.
        """
        settings = next(filter(None, map(os.environ.get, SETTINGS_VARIABLES)), "").replace(" ", "")
        if "expandable_segments" in settings or "cudaMallocAsync" in settings:
            return "expandable_segments:True" in settings
        set_allocator_settings(f"{settings},expandable_segments:True".lstrip(","))
        return True
