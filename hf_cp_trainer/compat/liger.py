"""Telling Liger's code, and standing in for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_cp_trainer.compat.python import defining_module


def is_liger_code(function: Callable) -> bool:
    return defining_module(function).startswith("liger_kernel.")


def rotate_patches(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """What Liger's rotary embedding for vision towers computes. Its own goes through copies in fp32."""

    def rotate(x: Tensor) -> Tensor:
        wide = x.float()
        first, second = wide.chunk(2, -1)
        return (wide * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)

    return rotate(q), rotate(k)
