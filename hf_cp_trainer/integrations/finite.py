"""NaN and infinity never reach the weights or a checkpoint."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm
from transformers import Trainer

from hf_cp_trainer.compat.fsdp import local_part
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.model.introspection import trainable

if TYPE_CHECKING:
    from hf_cp_trainer.integrations.replicas import ReplicaAccelerator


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


class FiniteTraining(Trainer):
    """Says at which step training met NaN, and checks the weights before they are saved or handed back."""

    accelerator: "ReplicaAccelerator"

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = super().train(*args, **kwargs)
        self._cp_check_weights()
        return result

    def _run_epoch(self, **kwargs: Any) -> None:
        try:
            super()._run_epoch(**kwargs)
        except NotFiniteGradientsError:
            step = self.state.global_step + 1
            raise NotFiniteError(
                f"The gradients of step {step} are NaN or infinite, so the weights were not updated. "
                f"{self._cp_describe_step()}Lower `learning_rate`, or look for a fault in that step's data."
            ) from None

    def _cp_describe_step(self) -> str:
        """Return a sentence on what the current step holds, if that is known."""
        return ""

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._cp_check_weights()
        super()._save_checkpoint(model, trial)

    def _cp_check_weights(self) -> None:
        """Finite gradients can still overflow the weights."""
        weights = trainable(self.model)
        if not are_finite(weights, self.accelerator.mesh.world, any_sharded(weights)):
            raise NotFiniteError(
                f"The weights are NaN or infinite after step {self.state.global_step}, and were not saved. Lower "
                "`learning_rate`."
            )
