"""Freeing tensors that a step no longer needs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import view_base


def release(tensors: Iterable[Tensor]) -> None:
    """Free the memory of tensors that a caller still refers to, but will not read.

    Each keeps its shape, and holds NaN. So a read would not give a plausible wrong number.
    """
    for tensor in tensors:
        for x in (tensor, view_base(tensor)):
            if x is not None and x.is_floating_point():
                x.data = x.new_full((), torch.nan).expand(x.shape)
