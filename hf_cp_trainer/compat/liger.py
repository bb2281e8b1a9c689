"""Recognising Liger's functions, choosing its kernels, and a faster form of one of them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from hf_cp_trainer.compat.python import defining_module, environment_defaults

_OPERATIONS_IN_CUTE = ("ROPE", "RMS_NORM", "LAYER_NORM", "SWIGLU", "GEGLU")


def is_liger_code(function: Callable) -> bool:
    return defining_module(function).startswith("liger_kernel.")


def liger_in_triton() -> AbstractContextManager:
    """Return a context in which Liger runs its Triton kernels on an NVIDIA GPU, unless the user has chosen others.

    With CUTLASS installed it prefers those in CuTe. They compile in each process, and RoPE's for each new length.
    """
    is_undecided = torch.version.cuda is not None and "LIGER_KERNEL_IMPL" not in os.environ
    choices = {f"LIGER_KERNEL_IMPL_{operation}": "nvidia-triton" for operation in _OPERATIONS_IN_CUTE}
    return environment_defaults(choices if is_undecided else {})


def rotate_patches(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Compute Liger's rotary embedding for vision towers, in a form that compiles without its copies in fp32."""

    def rotate(x: Tensor) -> Tensor:
        wide = x.float()
        first, second = wide.chunk(2, -1)
        return (wide * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)

    return rotate(q), rotate(k)
