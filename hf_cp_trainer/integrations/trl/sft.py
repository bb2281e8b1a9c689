"""TRL's `SFTTrainer`."""

from typing import Any

from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.integrations.trl.base import TrlSupport


class SftSupport(TrlSupport):
    """Lets it pack, and gives it the step's token count for every model."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.get_cp_size() > 1:  # it has packed its data by now, and would next refuse what stock CP cannot do
            for name in ("packing", "eval_packing"):
                self._cp_construction.enter_context(patched(self.args, name, False))

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        scale = self._cp_missing_scale(inputs)
        if scale is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        with patched(self, "current_gradient_accumulation_steps", 1):  # `training_step` divides the router's loss too
            return super().compute_loss(model, inputs, return_outputs, scale.as_count(self.args.device))
