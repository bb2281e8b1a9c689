"""An `Accelerator` for which a CP group is one data-parallel replica. Both faces of the engine stand on it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, ParallelismConfig
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, parse_flag_from_env, patch_environment, recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from hf_cp_trainer.compat.accelerate import (
    add_mesh,
    disarm_stock_context_parallel,
    fsdp_allowed_on_cpu,
    gathering_by,
    modules_to_checkpoint,
    only_sharding,
    silence_harmless_warnings,
    wrap_policy_forgotten,
)
from hf_cp_trainer.compat.gloo import mesh_safe_on_gloo
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import groups_timing_out_after, set_default_groups_timeout, uncompiled
from hf_cp_trainer.compat.trl import logit_kernels_declining, tokenwise_functions
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.attendance import begin_stage
from hf_cp_trainer.distributed.mesh import Mesh, is_sharded
from hf_cp_trainer.engine.engine import Engine
from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.integrations.accelerate import ddp_losses
from hf_cp_trainer.integrations.accelerate.collation import collating_for_group
from hf_cp_trainer.integrations.accelerate.finite import CheckedOptimizer
from hf_cp_trainer.integrations.accelerate.launch import check_precision, job_fsdp_plugin
from hf_cp_trainer.loss.logits.tensor import ShardedLogits, made_whole
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.weights.checkpointing import Checkpointing
from hf_cp_trainer.weights.clipping import are_clipped_by_shard, clip_sharded
from hf_cp_trainer.weights.optimizers import adapt_optimizer, optimizers_following
from hf_cp_trainer.weights.structure import match_first_rank
from hf_cp_trainer.weights.usable import is_sharded_by_us, unshard_weights

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class ReplicaAccelerator(Accelerator):
    """Owns the engine, shards the weights in units that are safe for it, and counts each CP group once.

    Args:
        parallelism_config: From `job_parallelism`.
        cp_config: The engine's options.
        weights_are_sharded: The model was sharded as it loaded, so the accelerator must bring no FSDP of its own.
        head_is_called: Whether the head runs only inside the model's own call, and so can be a unit of FSDP2.
        timeout: For the mesh's process groups.
        arguments: The others of `Accelerator`.
    """

    _shown: tuple[int, int] | None = None  # the number of processes and this one's index, while replicas are counted

    def __init__(
        self,
        parallelism_config: ParallelismConfig | None,
        cp_config: ContextParallelConfig,
        weights_are_sharded: bool = False,
        head_is_called: Callable[[], bool] = lambda: False,
        timeout: timedelta | None = None,
        **arguments: Any,
    ) -> None:
        check_precision(arguments.get("mixed_precision"))
        self._head_is_called = head_is_called
        dynamo = arguments.pop("dynamo_plugin", None) or TorchDynamoPlugin(
            backend=arguments.pop("dynamo_backend", None)
        )
        self._compile_options = None if dynamo.backend == DynamoBackend.NO else dynamo.to_kwargs()
        arguments["dynamo_plugin"] = TorchDynamoPlugin(backend="no")
        if weights_are_sharded:
            without_fsdp = patch_environment(accelerate_use_fsdp="false", accelerate_use_parallelism_config="false")
            with without_fsdp, fsdp_allowed_on_cpu(True), groups_timing_out_after(timeout), mesh_safe_on_gloo():
                super().__init__(**arguments | {"fsdp_plugin": None})
                add_mesh(self, parallelism_config)
        else:
            plugin = job_fsdp_plugin(arguments.pop("fsdp_plugin", None), parallelism_config)
            shards = bool(parallelism_config or plugin) or parse_flag_from_env("ACCELERATE_USE_FSDP")
            with fsdp_allowed_on_cpu(shards), groups_timing_out_after(timeout), mesh_safe_on_gloo():
                super().__init__(parallelism_config=parallelism_config, fsdp_plugin=plugin, **arguments)

        silence_harmless_warnings()
        self.mesh = Mesh.of(self.torch_device_mesh, self.device, int(self.num_processes), timeout)
        if timeout is not None and self.mesh.world.size > 1 and self.device.type == "cpu":  # `Trainer` sets none there
            set_default_groups_timeout(timeout)
        if self.mesh.cp.size > 1:
            disarm_stock_context_parallel(self)
        if self.mesh.tp_size > 1:  # or FSDP2 would keep gradients where `unsum_replicated_gradients` cannot see them
            self.gradient_state.plugin_kwargs["sync_each_batch"] = True
        job = Job(
            self.mesh,
            cp_config,
            dtype=_DTYPES.get(self.mixed_precision),
            autocast=nullcontext if self.is_fsdp2 else self.autocast,  # FSDP2 casts the weights instead
            context_parallel=lambda **buffers: self.maybe_context_parallel(**buffers),
            fsdp=self.is_fsdp2,
            gather_keys=self.mesh.cp.size > 1 and self.parallelism_config.cp_handler.cp_comm_strategy == "allgather",
        )
        self.engine = Engine(job)

    def sharded(self, model: nn.Module) -> ShardedModel:
        """The engine's view of a model, which may be wrapped."""
        if not self.engine.knows(model):  # unwrapping walks the whole model
            model = self.unwrap_model(model, keep_torch_compile=False)
        return self.engine.prepare(model)

    def prepare(self, *objects: Any, **kwargs: Any) -> Any:
        models = [x for x in objects if isinstance(x, nn.Module) and self.engine.knows(x)] if self.is_fsdp2 else []
        optimizers = [x for x in objects if isinstance(x, torch.optim.Optimizer)]
        with ExitStack() as stack:
            if self.is_fsdp2:
                stack.enter_context(wrap_policy_forgotten(self.state.fsdp_plugin))
            for model in models:
                if not is_sharded(model):
                    with optimizers_following(optimizers, model):
                        match_first_rank(model, self.mesh.world)
                stack.enter_context(optimizers_following(optimizers, model))
                self._unshard_if_changed(model, optimizers)
                if not isinstance(model, FSDPModule):
                    plugin = self.state.fsdp_plugin
                    layers = Checkpointing(
                        modules_to_checkpoint(plugin, model), plugin.activation_checkpointing_offload
                    )
                    stack.enter_context(self.sharded(model).sharding_weights(self._head_is_called(), layers))
                    stack.enter_context(only_sharding(plugin))
            return super().prepare(*objects, **kwargs)

    def _unshard_if_changed(self, model: nn.Module, optimizers: list[Any]) -> None:
        """A model that an earlier trainer sharded may since have been wrapped, or given new weights to train."""
        for root in list(filter(is_sharded_by_us, model.modules())):
            if root is not model or not all(isinstance(parameter, DTensor) for parameter in trainable(model)):
                with optimizers_following(optimizers, model):
                    unshard_weights(root, "`prepare()`")
                self.engine.forget(model)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if self.is_fsdp2:
            adapt_optimizer(optimizer)
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if type(prepared) is AcceleratedOptimizer:
            prepared.__class__, prepared.world = CheckedOptimizer, self.mesh.world
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        begin_stage(self.mesh.cp)
        finish_check = self.engine.start_loss_check(loss)
        super().backward(loss, **kwargs)
        finish_check()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        parameters = list(parameters)
        grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
        if not (are_clipped_by_shard(grads) and float(norm_type) > 0):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip_sharded(grads, max_norm, float(norm_type))

    @property
    def num_processes(self) -> int:
        return self._shown[0] if self._shown else self.state.num_processes

    @property
    def process_index(self) -> int:
        return self._shown[1] if self._shown else self.state.process_index

    def counting_replicas(self, wrap: Callable[[int], int] = int) -> AbstractContextManager:
        """A context in which a CP group is one process, as it is for `gather`. That is what a loss means by one."""
        mesh = self.mesh
        index = mesh.replicas.rank * mesh.tp_size + mesh.peers.rank % mesh.tp_size
        return patched(self, "_shown", (wrap(mesh.replicas.size * mesh.tp_size), index))

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        with patched(self, "_shown", None):  # Accelerate works the replica out from the rank
            loader = super().prepare_data_loader(*args, **kwargs)
        return collating_for_group(loader, self.mesh.peers, self.engine.job.config.collate_once, self.engine.has_towers)

    @contextmanager
    def step_of_engine(self, models: list[nn.Module], training: bool, name: tuple[int, ...]) -> Iterator[None]:
        """Open a step, or join the open one. `models` are the trained one, then any others."""
        if self.engine.open_step is not None:
            yield
            return
        trained = self.sharded(models[0]).parts.model
        others = [x if self.engine.knows(x) else self.unwrap_model(x) for x in models[1:]]
        others = [x for x in others if _is_apart(x, trained) and self.engine.can_split(x)]
        self.engine.job.tokenwise.update(tokenwise_functions())
        with (
            self.counting_replicas(),
            gathering_by(self.gather, self._gather_objects) if self.mesh.world.size > 1 else nullcontext(),
            logit_kernels_declining(ShardedLogits),
            self.engine.step(trained, *others, training=training, name=name),
        ):
            yield

    def compile_layers(self, model: nn.Module) -> None:
        """If compilation is on, compile the parts of each layer. Checkpoints and FSDP2's hooks stay plain Python."""
        if self._compile_options is None:
            return
        for layer in self.sharded(model).parts.layers.children():
            for part in layer.children():
                part.compile(**self._compile_options)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def pad(x: Tensor) -> Tensor:
            if not isinstance(x, ShardedLogits) or not -x.ndim <= dim < x.ndim:
                return Accelerator.pad_across_processes(self, x, dim, pad_index, pad_first)
            missing = max(self.mesh.world.all_gather_int(x.shape[dim])) - x.shape[dim]
            sides = [0, 0] * (x.ndim - 1 - dim % x.ndim) + ([missing, 0] if pad_first else [0, missing])
            return F.pad(x, sides, value=pad_index) if missing else x

        return recursively_apply(pad, tensor, error_on_other_type=True)

    def gather(self, tensor: Any) -> Any:
        tensor = made_whole(tensor, "gather")
        if self.mesh.world.size == 1:
            return super().gather(tensor)
        return recursively_apply(self._gather_replicas, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        input_data = made_whole(input_data, "gather_for_metrics")
        if self.mesh.world.size == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        state = self.gradient_state
        loader = state.active_dataloader if state.end_of_dataloader else None
        kept = getattr(getattr(loader, "batch_sampler", loader), "last_round", None)  # a packed batch is only one row
        if not use_gather_object and _holds_only_tensors(input_data):
            with patched(self, "gather", partial(recursively_apply, self._gather_replicas, kept=kept)):
                return super().gather_for_metrics(input_data)
        input_data = self._gather_objects(input_data, kept) if self.mesh.replicas.size > 1 else input_data
        return input_data[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else input_data

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        ddp_losses.note("gathered")
        total = super().reduce(tensor, reduction, scale)
        if reduction != "sum" or self.mesh.peers.size == 1:
            return total
        copies = self.mesh.peers.size
        return recursively_apply(lambda x: x / copies if x.is_floating_point() else x // copies, total)

    def _gather_objects(self, items: Any, kept: int | None = None) -> list[Any]:
        return [item for replicas in self.mesh.replicas.all_gather_object(items)[:kept] for item in replicas]

    def _gather_replicas(self, x: Tensor, kept: int | None = None) -> Tensor:
        ddp_losses.note("gathered")
        replicas = self.mesh.replicas
        if replicas.size == 1:
            return x
        x = torch.atleast_1d(x.detach())
        counts = replicas.all_gather_int(len(x))  # an epoch's last batches may differ in size
        return torch.cat(replicas.all_gather_uneven(x, counts)[:kept])


def _is_apart(model: nn.Module, trained: nn.Module) -> bool:
    """Whether neither model holds the other, or shares its layers."""
    return model is not trained and set(model.modules()).isdisjoint(trained.modules())


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda x: x, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def without_compilation(model: nn.Module) -> nn.Module:
    if model is not (plain := uncompiled(model)):
        warn_once("A model that was compiled whole runs uncompiled. Set `torch_compile=True` to compile its layers.")
    return plain
