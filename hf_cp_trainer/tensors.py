"""Small functions on tensors and devices that every package uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import psutil
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn import functional as F


def as_bytes(x: Tensor) -> Tensor:
    """View a contiguous tensor as flat bytes. Unlike `view`, it accepts one element with an odd stride."""
    return x.as_strided([x.numel()], [1]).view(torch.uint8)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def pad_first_axis(x: Tensor, length: int, value: float = 0.0) -> Tensor:
    """Extend the first axis to `length`."""
    return x if len(x) == length else F.pad(x, (0, 0) * (x.ndim - 1) + (0, length - len(x)), value=value)


def inverse(permutation: Tensor) -> Tensor:
    """Return the permutation that undoes this one, on the host."""
    return torch.empty_like(permutation).scatter_(0, permutation, torch.arange(len(permutation)))


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without waiting for the work queued there."""
    return x.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def spans(count: int, size: int) -> list[slice]:
    """Cut `count` items into slices of `size`. The last may reach past the end."""
    return [slice(start, start + size) for start in range(0, count, size)]


def free_bytes(device: torch.device) -> int:
    """Return what this process can still allocate, with the free blocks in torch's cache."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unclaimed, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(unclaimed + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def copy_into(target: Tensor, x: Tensor) -> Tensor:
    """Copy `x` into `target` outside autograd, and return that.

    A strided copy is three times as fast with elements of 16 bytes, so it uses those where the alignment allows.
    """
    try:
        wide_target = target.view(torch.complex128)
        wide_source = x.view(torch.complex128)
    except RuntimeError:
        target.copy_(x)
    else:
        wide_target.copy_(wide_source)
    return target


def dense(x: Tensor) -> Tensor:
    """Return `x.contiguous()`, outside autograd and by the faster copy."""
    return x if x.is_contiguous() else copy_into(x.new_empty(x.shape), x)


def linear_map(x: Tensor, apply: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `apply(x)`, whose backward is `adjoint`."""
    return _Linear.apply(x, apply, adjoint)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.adjoint = adjoint
        return apply(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grads[0]), None, None


def on_one_thread(device: torch.device) -> AbstractContextManager[object]:
    """Return a context for the many small host operations for which a GPU waits.

    They run on one thread, since waking the others can take 10 ms each time.
    """
    return nullcontext() if device.type == "cpu" else on_threads(1)


def on_threads(count: int) -> AbstractContextManager[object]:
    """Return a context in which host operations run on `count` threads, whatever `OMP_NUM_THREADS` says."""
    return _thread_pools().limit(limits=count, user_api="openmp")


@cache
def _thread_pools() -> ThreadpoolController:
    """`torch.set_num_threads` would also limit threads that start later."""
    return ThreadpoolController()


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream for copies between the host and the device."""
    return torch.get_device_module(device).Stream()
