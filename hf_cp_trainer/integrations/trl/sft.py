"""What TRL's `SFTTrainer` needs."""

from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.integrations.trl.base import TrlSupport
from hf_cp_trainer.plan.batch import Inputs


class SftSupport(TrlSupport):
    """Lets `SFTTrainer` pack, and gives it the optimizer step's token count for every model."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.get_cp_size() > 1:  # TRL has packed its data by now, and would next refuse packing under CP
            for name in ("packing", "eval_packing"):
                self._cp_construction.enter_context(patched(self.args, name, False))

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        """Compute TRL's loss, with a token count even if the model's `forward` takes none."""
        scale = self._cp_missing_scale(inputs)
        if scale is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        with patched(self, "current_gradient_accumulation_steps", 1):  # `training_step` divides the router's loss too
            return super().compute_loss(model, inputs, return_outputs, scale.as_count(self.args.device))
