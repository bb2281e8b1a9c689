"""TRL's trainers that compute a reference model's log-probabilities before training."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from hf_cp_trainer.distributed.batches import same_for_group
from hf_cp_trainer.integrations.trl.base import TrlSupport
from hf_cp_trainer.weights.optimizers import optimizers_updated


class ReferenceSupport(TrlSupport):
    """Splits the sequences in that pass, for DPO and KTO."""

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """Run one batch, which is the last positional argument, in a step of the engine. TRL opens none for it."""
        *other_args, inputs = args
        (inputs,) = same_for_group(self.accelerator.mesh.peers, [inputs])
        with self._cp_step(training=False):
            return super().compute_ref_log_probs(*other_args, inputs, **kwargs)

    def _precompute_ref_logps(self, dataset: Dataset, *args: Any, **kwargs: Any) -> Dataset:
        """Add the reference's log-probabilities to a data set.

        TRL's main process writes them to a cache for all ranks. But a data set in memory has a separate cache in each
        process, so there every rank must write them.
        """
        if self.ref_model is None and self.is_fsdp_enabled:  # the model is its own reference, and is still on the host
            with optimizers_updated([self._cp_given_optimizer], self.model):
                self.accelerator.prepare(self.model)
        is_in_memory = not getattr(dataset, "cache_files", True)
        with self.accelerator.every_rank_as_main() if is_in_memory else nullcontext():
            return super()._precompute_ref_logps(dataset, *args, **kwargs)
