"""The `Accelerator` that owns the engine. The trainer builds one, and `ContextParallelAccelerator` extends it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, parse_flag_from_env
from accelerate.utils.dataclasses import FP8BackendType
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hf_cp_trainer.compat.accelerate import (
    disable_stock_context_parallel,
    fsdp_allowed_on_cpu,
    gather_functions_replaced,
    modules_to_checkpoint,
    only_sharding,
    replace_num_processes,
    silence_harmless_warnings,
    wrap_policy_restored,
)
from hf_cp_trainer.compat.gloo import mesh_safe_on_gloo
from hf_cp_trainer.compat.torch import groups_timing_out_after, set_default_groups_timeout, uncompiled
from hf_cp_trainer.compat.trl import logit_kernels_disabled_for, tokenwise_functions
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.attendance import begin_stage
from hf_cp_trainer.distributed.mesh import Mesh, is_sharded
from hf_cp_trainer.engine.engine import Engine
from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.integrations.accelerate.collation import wrap_collator
from hf_cp_trainer.integrations.accelerate.collectives import ReplicaCollectives
from hf_cp_trainer.integrations.accelerate.ddp_losses import LossWatch
from hf_cp_trainer.integrations.accelerate.finite import CheckedOptimizer
from hf_cp_trainer.integrations.accelerate.fp8 import fp8_recipe
from hf_cp_trainer.integrations.accelerate.launch import JobSizes, job_fsdp_plugin
from hf_cp_trainer.integrations.accelerate.loaders import Loader
from hf_cp_trainer.integrations.accelerate.stored_counts import stored_counts_marked
from hf_cp_trainer.loss.logits.tensor import ShardedLogits
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.weights.checkpointing import Checkpointing
from hf_cp_trainer.weights.clipping import clip_sharded, should_clip_by_shard
from hf_cp_trainer.weights.optimizers import adapt_optimizer, optimizers_updated
from hf_cp_trainer.weights.structure import match_first_rank
from hf_cp_trainer.weights.usable import is_sharded_by_us, unshard_weights

_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16}


class ReplicaAccelerator(ReplicaCollectives):
    """Owns the engine, shards the weights in units that are safe for it, and counts each CP group as one replica.

    Args:
        sizes: From `job_sizes`.
        cp_config: The engine's options.
        head_is_called: Says whether the head runs only inside the model's own call, and so can be an FSDP2 unit.
        timeout: For the mesh's process groups.
        arguments: The other arguments of `Accelerator`.
    """

    def __init__(
        self,
        sizes: JobSizes,
        cp_config: ContextParallelConfig,
        head_is_called: Callable[[], bool] = lambda: False,
        timeout: timedelta | None = None,
        **arguments: Any,
    ) -> None:
        fp8 = fp8_recipe(arguments, cp_config)
        self._head_is_called = head_is_called
        self._compile_options = _take_compile_options(arguments)
        parallelism = sizes.parallelism
        fsdp_plugin = job_fsdp_plugin(arguments.pop("fsdp_plugin", None), parallelism)
        uses_fsdp = bool(parallelism or fsdp_plugin) or parse_flag_from_env("ACCELERATE_USE_FSDP")
        with groups_timing_out_after(timeout), mesh_safe_on_gloo():
            with fsdp_allowed_on_cpu(uses_fsdp):
                super().__init__(parallelism_config=parallelism, fsdp_plugin=fsdp_plugin, **arguments)
            mesh = Mesh.of(self.torch_device_mesh, self.device, int(self.num_processes), timeout)
            self.mesh = mesh = mesh.with_splits(sizes.splits, parallelism.dp_replicate_size if parallelism else 1)
        silence_harmless_warnings()

        self.loss_watch = LossWatch(mesh)
        if mesh.world.size > 1:
            replace_num_processes(self.loss_watch.mark_processes(mesh.world.size))  # a script may store it for its loss
            if timeout is not None and self.device.type == "cpu":  # `Trainer` sets no timeout there
                set_default_groups_timeout(timeout)
        if mesh.peers.size > 1:
            disable_stock_context_parallel(self)
        shards_as_accelerate_does = mesh.cp.size == mesh.peers.size
        job = Job(
            mesh,
            cp_config,
            dtype=_DTYPES.get(self.mixed_precision),
            fp8=fp8,
            autocast=nullcontext if self.is_fsdp2 else self.autocast,  # FSDP2 casts the weights instead
            context_parallel=self.maybe_context_parallel if shards_as_accelerate_does else None,
            fsdp=self.is_fsdp2,
            gather_keys=mesh.cp.size > 1 and self.parallelism_config.cp_handler.cp_comm_strategy == "allgather",
        )
        self.engine = Engine(job)

    @property
    def fp8_backend(self) -> FP8BackendType:
        """None of Accelerate's, which would replace the model's layers. The engine runs them in FP8, during a step."""
        return FP8BackendType.NO

    # Preparing

    def sharded(self, model: nn.Module) -> ShardedModel:
        """Return the engine's record of a model, which may be wrapped, and create it if there is none."""
        if not self.engine.knows(model):  # unwrapping walks over all modules
            model = self.unwrap_model(model, keep_torch_compile=False)
        return self.engine.prepare(model)

    def prepare(self, *objects: Any, **kwargs: Any) -> Any:
        """Prepare as `Accelerator` does, with the engine's models sharded in units that no batch can hang."""
        if not self.is_fsdp2:
            return super().prepare(*objects, **kwargs)
        plugin = self.state.fsdp_plugin
        models = [x for x in objects if isinstance(x, nn.Module) and self.engine.knows(x)]
        optimizers = [x for x in objects if isinstance(x, Optimizer)]
        with ExitStack() as stack:
            stack.enter_context(wrap_policy_restored(plugin))
            for model in models:
                if not is_sharded(model):
                    with optimizers_updated(optimizers, model):
                        match_first_rank(model, self.mesh.world)
                stack.enter_context(optimizers_updated(optimizers, model))
                self._unshard_if_changed(model, optimizers)
                if not isinstance(model, FSDPModule):
                    layers = modules_to_checkpoint(plugin, model)
                    checkpointing = Checkpointing(layers, plugin.activation_checkpointing_offload)
                    stack.enter_context(self.sharded(model).sharding_weights(self._head_is_called(), checkpointing))
                    stack.enter_context(only_sharding(plugin))
            return super().prepare(*objects, **kwargs)

    def _unshard_if_changed(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        """Undo an earlier trainer's sharding, if the model has since been wrapped or given new trainable weights."""
        for root in [module for module in model.modules() if is_sharded_by_us(module)]:
            has_new_weights = not all(isinstance(parameter, DTensor) for parameter in trainable(model))
            if root is not model or has_new_weights:
                with optimizers_updated(optimizers, model):
                    unshard_weights(root, "`prepare()`")
                self.engine.forget(model)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> AcceleratedOptimizer:
        """Prepare an optimizer so that it gives one process's update, and refuses gradients that are not finite."""
        if self.is_fsdp2:
            adapt_optimizer(optimizer)
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if type(prepared) is AcceleratedOptimizer:
            prepared.__class__ = CheckedOptimizer
            prepared.world = self.mesh.world
        return prepared

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Loader:
        """Prepare a loader so that large media stay on the host, and may be collated once for each node."""
        with self.counting_ranks():  # Accelerate derives the replica from the rank
            loader = super().prepare_data_loader(*args, **kwargs)
        wrap_collator(loader, self.mesh.peers, self.engine.job.config.collate_once, self.engine.has_towers)
        return loader

    def compile_layers(self, model: nn.Module) -> None:
        """If compilation is on, compile the parts of each layer. Checkpointing and FSDP2's hooks stay plain Python."""
        if self._compile_options is None:
            return
        for layer in self.sharded(model).parts.layers.children():
            for part in layer.children():
                part.compile(**self._compile_options)

    # A step

    @contextmanager
    def engine_step(
        self,
        models: list[nn.Module],
        training: bool,
        name: tuple[int, ...],
        loss_owners: Sequence[object] | None = None,
    ) -> Iterator[None]:
        """Open a step of the engine, or join the open one. Inside it, a CP group is one process.

        Args:
            models: The trained model, then any others. Those that cannot be split are left as they are.
            training: Whether gradients are taken.
            name: Seeds each rank's own dropout.
            loss_owners: If the user's code computes the loss, `loss_watch` checks its scale. These are the objects and
                functions, besides the main script, that may have stored a number of processes for it.
        """
        if self.engine.open_step is not None:
            yield
            return
        trained = self.sharded(models[0]).parts.model
        others = [x if self.engine.knows(x) else self.unwrap_model(x) for x in models[1:]]
        others = [x for x in others if _is_separate(x, trained) and self.engine.can_split(x)]
        self.engine.job.tokenwise.update(tokenwise_functions())
        with ExitStack() as stack:
            if self.mesh.world.size > 1:
                stack.enter_context(gather_functions_replaced(self.gather, self._gather_objects))
                if training and loss_owners is not None:
                    stack.enter_context(self.loss_watch.step())
                    stack.enter_context(stored_counts_marked(self.loss_watch, loss_owners))
            stack.enter_context(self.counting_replicas())
            stack.enter_context(logit_kernels_disabled_for(ShardedLogits))
            stack.enter_context(self.engine.step(trained, *others, training=training, name=name))
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Run the backward pass, and raise if the ranks of a CP group had different losses."""
        begin_stage(self.mesh.cp)
        finish_check = self.engine.start_loss_check(loss)
        weight = self._loss_weight()
        super().backward(loss if weight == 1 else loss * weight, **kwargs)
        finish_check()

    def _loss_weight(self) -> float:
        return 0.0 if self._runs_filler() else 1.0

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor | None:
        """Clip the gradients, and return their total norm from before. Every rank must call it.

        Args:
            parameters: Those whose gradients are clipped together.
            max_norm: The largest total norm that is left as it is.
            norm_type: The order of the norm, which may be `math.inf`.
        """
        parameters = list(parameters)
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not (should_clip_by_shard(grads) and float(norm_type) > 0):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip_sharded(grads, max_norm, float(norm_type))


def without_compilation(model: nn.Module) -> nn.Module:
    """Return the model inside a `torch.compile` wrapper, with a warning, and any other model as it is."""
    plain = uncompiled(model)
    if plain is not model:
        warn_once(
            "A model that was compiled as one module runs uncompiled. Set `torch_compile=True` to compile its layers."
        )
    return plain


def _take_compile_options(arguments: dict[str, Any]) -> dict[str, object] | None:
    """Turn compilation off in `Accelerator`'s arguments, and return its options. We compile by layer."""
    dynamo = arguments.pop("dynamo_plugin", None)
    if dynamo is None:
        dynamo = TorchDynamoPlugin(backend=arguments.pop("dynamo_backend", None))
    arguments["dynamo_plugin"] = TorchDynamoPlugin(backend="no")
    return None if dynamo.backend == DynamoBackend.NO else dynamo.to_kwargs()


def _is_separate(model: nn.Module, trained: nn.Module) -> bool:
    """Whether two models have no module in common."""
    return model is not trained and set(model.modules()).isdisjoint(trained.modules())
