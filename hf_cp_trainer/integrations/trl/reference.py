"""TRL's trainers that compute a reference model's log-probabilities before training."""

from contextlib import nullcontext
from typing import Any

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.batches import same_for_group
from hf_cp_trainer.integrations.trl.base import TrlSupport
from hf_cp_trainer.weights.optimizers import optimizers_following


class ReferenceSupport(TrlSupport):
    """Splits the rows of that pass, for DPO and KTO."""

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """TRL calls this outside any step."""
        *others, inputs = args
        (inputs,) = same_for_group(self.accelerator.mesh.peers, [inputs])
        with self._cp_step(training=False):
            return super().compute_ref_log_probs(*others, inputs, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's first rank writes them to a cache for all, but a data set in memory has a cache for each process."""
        if self.ref_model is None and self.is_fsdp_enabled:  # the model is its own reference, and is still on the host
            with optimizers_following(filter(None, [self._cp_own_optimizer]), self.model):
                self.accelerator.prepare(self.model)
        in_memory = not getattr(dataset, "cache_files", True)
        with patched(type(self.accelerator), "is_main_process", True) if in_memory else nullcontext():
            return super()._precompute_ref_logps(dataset, *args, **kwargs)
