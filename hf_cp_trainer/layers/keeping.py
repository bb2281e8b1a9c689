"""Keeping an expensive output through activation checkpointing, so that the recomputation need not make it again."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from hf_cp_trainer.compat.torch import saving_hook, tensor_version, unseen_by_selective_checkpoint
from hf_cp_trainer.layers.context import active_checkpoint

T = TypeVar("T")


def is_in_checkpoint() -> bool:
    """Whether this code may run again, in a checkpoint of ours or of the model's."""
    return active_checkpoint() is not None or saving_hook() is not None


def kept_through_checkpoint(compute: Callable[[], tuple[Tensor, T]], keeps: Callable[[int], bool]) -> tuple[Tensor, T]:
    """Return `compute()`, outside autograd. A recomputation gets the same result without calling it.

    Args:
        compute: Gives a tensor, and anything else.
        keeps: Is asked in the first run whether there is room for the tensor's bytes.
    """
    checkpoint = active_checkpoint()
    result = None
    if checkpoint and checkpoint.is_recomputing and checkpoint.kept:
        version, kept = checkpoint.kept.popleft()
        if kept is not None and tensor_version(kept[0]) == version:  # the model may have changed it in place
            result = kept
    if result is None:
        with unseen_by_selective_checkpoint():
            result = compute()
    x, rest = result
    if checkpoint and not checkpoint.is_recomputing:
        checkpoint.kept.append((tensor_version(x), result if keeps(x.nbytes) else None))
    return x.detach(), rest  # not a view, so that the model may change it in place
