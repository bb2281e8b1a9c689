"""Stopping a run before NaN or infinity gets into the weights or a checkpoint."""

from typing import Any

from torch import nn
from transformers import Trainer

from hf_cp_trainer.errors import NotFiniteError
from hf_cp_trainer.integrations.accelerate.finite import (
    CheckedOptimizer,
    NotFiniteGradientsError,
    any_sharded,
    are_finite,
)
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.model.introspection import trainable


class FiniteTraining(Trainer):
    """Names the step whose gradients were not finite, and checks the weights before they are saved or returned."""

    accelerator: ReplicaAccelerator

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = super().train(*args, **kwargs)
        self._cp_check_weights()
        self._cp_check_any_update()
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
        """Return a sentence that names the current step's rows, if they are known."""
        return ""

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self._cp_check_weights()
        super()._save_checkpoint(model, trial)

    def _cp_check_weights(self) -> None:
        """Raise if a trainable weight is not finite. Finite gradients can still overflow the weights."""
        weights = trainable(self.model)
        if not are_finite(weights, self.accelerator.mesh.world, any_sharded(weights)):
            raise NotFiniteError(
                f"The weights are NaN or infinite after step {self.state.global_step}, and were not saved. Lower "
                "`learning_rate`."
            )

    def _cp_check_any_update(self) -> None:
        """Raise if fp16's gradient scaler has skipped every step of the run, which leaves the model untrained."""
        steps = self.state.global_step
        if isinstance(self.optimizer, CheckedOptimizer) and 0 < steps <= self.optimizer.consecutive_skips:
            raise NotFiniteError(
                f"The gradients are NaN or infinite in fp16 in all {steps} step(s), so the weights were never updated. "
                "Use `bf16`, or train for more steps."
            )
