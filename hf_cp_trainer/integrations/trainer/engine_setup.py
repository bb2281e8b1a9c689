"""Giving `Trainer` an accelerator that owns the engine, and handing the model to it."""

from datetime import timedelta
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import accelerator_built_by, param_groups_across_meshes, use_cpu_ranks
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.integrations.accelerate.fp8 import trainers_precision
from hf_cp_trainer.integrations.accelerate.launch import (
    as_parallelism_config,
    check_backend,
    check_training_arguments,
    is_launched_on_cpu,
    job_sizes,
    sharding_at_load,
)
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator, without_compilation
from hf_cp_trainer.layers.parallel.sizes import check_splits
from hf_cp_trainer.media.merge_hook import MERGE_HOOK
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.plan.batch import OWN_KEYS
from hf_cp_trainer.weights.optimizers import optimizers_updated
from hf_cp_trainer.weights.parallelize import take_over


class EngineSetup(Trainer):
    """Checks the job, builds a `ReplicaAccelerator`, and keeps the columns that the engine reads."""

    # What `ContextParallelTrainer` gives this class.
    accelerator: ReplicaAccelerator
    cp_config: ContextParallelConfig
    _cp_given_optimizer: Optimizer | None

    @property
    def sharded_model(self) -> ShardedModel:
        """The model with its parts and the patches that it gets. `print()` shows them."""
        return self.accelerator.sharded(self.model)

    def create_accelerator_and_postprocess(self) -> None:
        """Build the accelerator and the mesh of ranks, or raise if the job cannot be exact."""
        args = self.args
        check_backend(bool(args.deepspeed), (args.fsdp_plugin_args or {}).get("fsdp_version"))
        if is_launched_on_cpu(args.device, args.world_size):
            use_cpu_ranks(args)
        args.mixed_precision = trainers_precision(args)
        loaded_sharding = sharding_at_load(self.model)
        args.parallelism_config = as_parallelism_config(args.parallelism_config)
        sizes = job_sizes(args.parallelism_config, self.cp_config, int(args.world_size), loaded_sharding)
        check_training_arguments(args, sizes.parallelism)
        if loaded_sharding:
            take_over(self.model)
            self.is_distributed_loading_by_transformers = False

        def build(parallelism_config: None = None, **arguments: Any) -> ReplicaAccelerator:
            return ReplicaAccelerator(
                sizes,
                self.cp_config,
                head_is_called=self._cp_only_own_loss_reads_logits,
                timeout=timedelta(seconds=args.ddp_timeout),
                **arguments,
            )

        # `Trainer` would overwrite the sizes of any `parallelism_config` that it sees.
        with accelerator_built_by(build), patched(args, "parallelism_config", None):
            super().create_accelerator_and_postprocess()
        self._cp_has_taken_over_model = bool(loaded_sharding)

    def _cp_register_model(self) -> None:
        """Hand the model to the engine, which refuses one that cannot be split."""
        accelerator = self.accelerator
        parts = accelerator.sharded(self.model).parts
        if self._cp_has_taken_over_model:  # its weights cannot be used until they are sharded again
            with optimizers_updated([self._cp_given_optimizer], self.model):
                accelerator.prepare(self.model)
        else:
            check_splits(parts, accelerator.mesh.splits, accelerator.mesh.world.size)

    def _cp_only_own_loss_reads_logits(self) -> bool:
        """Whether nothing but the model's own loss reads the logits, so that the head can be an FSDP2 unit."""
        return False

    def call_model_init(self, trial: object = None) -> nn.Module:
        """Build a new model with `model_init`. It replaces the earlier one in the engine.

        Args:
            trial: The trial of a hyperparameter search, if there is one.
        """
        model = without_compilation(super().call_model_init(trial))
        if hasattr(self, "accelerator"):
            self.accelerator.engine.forget()
            self.accelerator.sharded(model)
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        """Build the optimizer as `Trainer` does on one process, so that its state loads at any `ep` and `tp`."""
        with param_groups_across_meshes():
            return super().create_optimizer(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple:
        self.accelerator.compile_layers(self.model)
        return super()._prepare_for_training(*args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        """Keep `remove_unused_columns` from dropping the keys that the engine and the model's merge hook read."""
        super()._set_signature_columns_if_needed()
        columns = [*(self._signature_columns or ()), "shift_labels", *OWN_KEYS]
        if merge_hook := getattr(self.model, MERGE_HOOK, None):
            columns += parameters(merge_hook)
        self._signature_columns: list[str] = list(dict.fromkeys(columns))
