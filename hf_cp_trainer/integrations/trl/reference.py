"""TRL's trainers that compute a reference model's log-probabilities before training."""

from contextlib import nullcontext
from typing import Any

from transformers import Trainer
from trl import DPOTrainer, KTOTrainer

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.batches import same_for_group


class _ReferenceSupport(Trainer):
    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """TRL calls this outside any step."""
        *others, inputs = args
        (inputs,) = same_for_group(self.accelerator.mesh.peers, [inputs])
        with self._cp_step(training=False):
            return super().compute_ref_log_probs(*others, inputs, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's first rank writes them to a cache for all, but a data set in memory has a cache for each process."""
        in_memory = not getattr(dataset, "cache_files", True)
        with patched(type(self.accelerator), "is_main_process", True) if in_memory else nullcontext():
            return super()._precompute_ref_logps(dataset, *args, **kwargs)


class DpoSupport(_ReferenceSupport, DPOTrainer):
    """Splits the rows of the reference pass."""


class KtoSupport(_ReferenceSupport, KTOTrainer):
    """Splits the rows of the reference pass."""
