"""An optimizer that refuses NaN and infinite gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from hf_cp_trainer.compat.fsdp import local_part
from hf_cp_trainer.distributed.group import Group


class NotFiniteError(ValueError):
    """Training met NaN or infinity. It is raised on every rank."""


class NotFiniteGradientsError(NotFiniteError):
    """The optimizer was about to step on such gradients."""


@torch.no_grad()
def are_finite(tensors: Sequence[Tensor], world: Group, is_sharded: bool) -> bool:
    """If the tensors are sharded, every rank must call it. Otherwise all ranks have the same ones."""
    parts = [local_part(x.coalesce().values() if x.is_sparse else x) for x in tensors]
    is_finite = bool(get_total_norm([x for x in parts if x.numel() and x.is_floating_point()]).isfinite())
    return world.all_true(is_finite) if is_sharded else is_finite


def any_sharded(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(x, DTensor) for x in tensors)


class CheckedOptimizer(AcceleratedOptimizer):
    """Raises in place of a step on gradients that are not finite. fp16's scaler skips such a step, as it must."""

    world: Group

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients and self.scaler is None:
            weights = [weight for group in self.param_groups for weight in group["params"]]
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            if not are_finite(gradients, self.world, any_sharded(weights)):
                self.zero_grad()
                raise NotFiniteGradientsError("The gradients are NaN or infinite, so the weights were not updated.")
        super().step(closure)
