"""What all of TRL's trainers need."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.optim import Optimizer
from transformers import Trainer

from hf_cp_trainer.compat.trl import models_loaded_on_host
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.plan.scale import LossScale


class TrlSupport(Trainer):
    """Keeps the models that TRL loads on the host, and refuses vLLM where no subclass supports it."""

    # What `ContextParallelTrainer` gives these classes.
    accelerator: ReplicaAccelerator
    _cp_step: Callable[..., AbstractContextManager]  # opens a step of the engine
    _cp_missing_scale: Callable[[Inputs], LossScale | None]
    _cp_given_optimizer: Optimizer | None  # the one that the script passed in

    _cp_vllm_modes: tuple[str, ...] = ()  # the values of `vllm_mode` that this trainer supports

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._cp_construction = ExitStack()  # holds the patches that last until `__init__` ends
        with self._cp_construction:
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                self._cp_construction.enter_context(models_loaded_on_host(type(self)))
            super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        mode = getattr(self.args, "vllm_mode", "server")
        uses_vllm = getattr(self.args, "use_vllm", False)
        if self.get_cp_size() > 1 and uses_vllm and mode not in self._cp_vllm_modes:
            raise UnsupportedError(
                f"Context parallelism does not support `use_vllm` with `vllm_mode={mode!r}` in this trainer. GRPO, "
                "RLOO and `DistillationTrainer` can use `vllm_mode='server'`."
            )
