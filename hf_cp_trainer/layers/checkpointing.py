"""Two ways to do less work when activation checkpointing recomputes a layer: keep an output, or stop early."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import saving_hook, tensor_version, unseen_by_selective_checkpoint
from hf_cp_trainer.layers.context import Checkpoint, KeptResult, active_checkpoint

T = TypeVar("T")


def is_in_checkpoint() -> bool:
    """Whether this code may be recomputed, by a checkpoint of ours or of the model's."""
    return active_checkpoint() is not None or saving_hook() is not None


def keep_through_checkpoint(
    compute: Callable[[], tuple[Tensor, T]], has_room: Callable[[int], bool]
) -> tuple[Tensor, T]:
    """Return `compute()`. If the result is kept, a recomputation gets it without calling `compute` again.

    Call it outside autograd, as in the `forward` of an autograd function.

    Args:
        compute: Returns a tensor, and anything else that is to be kept with it.
        has_room: Is called in the first run with the tensor's size in bytes, and says whether to keep it.
    """
    checkpoint = active_checkpoint()
    result = _take_kept_result(checkpoint)
    if result is None:
        with unseen_by_selective_checkpoint():
            result = compute()
    output, extras = result
    if checkpoint and not checkpoint.is_recomputing:
        checkpoint.kept.append(KeptResult(tensor_version(output), result if has_room(output.nbytes) else None))
    return output.detach(), extras  # not a view, so that the model may change it in place


def _take_kept_result(checkpoint: Checkpoint | None) -> tuple[Tensor, Any] | None:
    """Return the next result of the first run, unless it was not kept or the model has changed it in place."""
    if checkpoint is None or not checkpoint.is_recomputing or not checkpoint.kept:
        return None
    version, result = checkpoint.kept.popleft()
    if result is None or tensor_version(result[0]) != version:
        return None
    return result


class SaveEarly(torch.autograd.Function):
    """Saves the inputs of an expensive function *before* that function runs, and returns the first of them.

    A recomputation stops once it has the last tensor that the layer saved. So it can stop here, and skip the function.
    The function takes the returned tensor, and its backward reads all the inputs from that tensor's `grad_fn`.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].view_as(tensors[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        num_other_inputs = len(ctx.needs_input_grad) - 1
        return grads[0], *[None] * num_other_inputs


class SaveOthersEarly(SaveEarly):
    """Like `SaveEarly`, for a function whose backward does not read its first input. That one is not saved."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors[1:])
        return tensors[0].view_as(tensors[0])


class SavedInputs(Protocol):
    """The `grad_fn` of the tensor that `SaveEarly` returns."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
