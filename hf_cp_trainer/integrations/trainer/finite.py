"""NaN and infinity never reach the weights or a checkpoint."""

from typing import Any

from torch import nn
from transformers import Trainer

from hf_cp_trainer.integrations.accelerate.finite import (
    NotFiniteError,
    NotFiniteGradientsError,
    any_sharded,
    are_finite,
)
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.model.introspection import trainable


class FiniteTraining(Trainer):
    """Says at which step training met NaN, and checks the weights before they are saved or handed back."""

    accelerator: ReplicaAccelerator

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
