"""Small functions on tensors and devices that every package uses."""

import psutil
import torch
from torch import Tensor
from torch.nn import functional as F


def as_bytes(x: Tensor) -> Tensor:
    """A view of a contiguous tensor, which may have any stride if it has one element."""
    return x.as_strided([x.numel()], [1]).view(torch.uint8)


def pad_rows(x: Tensor, rows: int, value: float = 0.0) -> Tensor:
    """Extend the first axis to `rows`."""
    return x if len(x) == rows else F.pad(x, (0, 0) * (x.ndim - 1) + (0, rows - len(x)), value=value)


def inverse(permutation: Tensor) -> Tensor:
    return torch.empty_like(permutation).scatter_(0, permutation, torch.arange(len(permutation)))


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without waiting for the work queued there."""
    return x.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def spans(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
