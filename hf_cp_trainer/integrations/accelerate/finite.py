"""An optimizer that refuses NaN and infinite gradients."""

from collections.abc import Callable, Sequence

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from hf_cp_trainer.compat.fsdp import local_part
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import NotFiniteError

# fp16's scaler halves the loss scale at each skipped step. After this many, overflow cannot be the cause.
MAX_CONSECUTIVE_SKIPS = 30


class NotFiniteGradientsError(NotFiniteError):
    """The optimizer was about to step on gradients that are NaN or infinite."""

    def __init__(self, message: str = "The gradients are NaN or infinite, so the weights were not updated.") -> None:
        super().__init__(message)


@torch.no_grad()
def are_finite(tensors: Sequence[Tensor], world: Group, is_sharded: bool) -> bool:
    """Whether no tensor holds NaN or infinity.

    Args:
        tensors: Dense or sparse, of any shapes.
        world: All ranks of the job.
        is_sharded: The ranks hold different shards, so every rank must call this. Otherwise all hold the same values.
    """
    shards = [local_part(x.coalesce().values() if x.is_sparse else x) for x in tensors]
    norm = get_total_norm([x for x in shards if x.numel() and x.is_floating_point()])
    is_finite = bool(norm.isfinite())
    return world.all_true(is_finite) if is_sharded else is_finite


def any_sharded(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(x, DTensor) for x in tensors)


class CheckedOptimizer(AcceleratedOptimizer):
    """Raises instead of stepping on gradients that are not finite.

    With fp16 the gradient scaler skips such a step, as it must. Then only a long run of skipped steps raises.
    """

    world: Group
    consecutive_skips = 0

    def step(self, closure: Callable[[], float] | None = None) -> None:
        is_update = self.gradient_state.sync_gradients
        if is_update and self.scaler is None:
            self._check_gradients()
        super().step(closure)
        if is_update and self.scaler is not None:
            self.consecutive_skips = self.consecutive_skips + 1 if self.step_was_skipped else 0
            if self.consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
                raise NotFiniteGradientsError

    def _check_gradients(self) -> None:
        """Discard the gradients and raise, if any is not finite."""
        weights = [weight for group in self.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if not are_finite(gradients, self.world, any_sharded(weights)):
            self.zero_grad()
            raise NotFiniteGradientsError
