"""Liger's cross-entropy kernel, without its autograd function."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_cp_trainer.compat.python import defining_module, is_installed


def has_liger() -> bool:
    return is_installed("liger-kernel", ">=0.8.7,<0.9")


def is_liger_code(function: Callable) -> bool:
    return defining_module(function).startswith("liger_kernel.")


def liger_cross_entropy(logits: Tensor, targets: Tensor, ignore: int) -> Tensor:
    """Return the summed loss in fp32, and overwrite the logits with its gradient."""
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    return cross_entropy_forward(
        logits.detach().requires_grad_(), targets, weight=None, ignore_index=ignore, lse_square_scale=0.0,
        label_smoothing=0.0, reduction="sum", softcap=None, return_z_loss=False, loss_dtype=torch.float32,
    )[0]  # fmt: skip
