"""An `Accelerator` for which a CP group is one data-parallel replica. Both faces of the engine stand on it."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, parse_flag_from_env, patch_environment, recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hf_cp_trainer.compat.accelerate import (
    add_mesh,
    disarm_stock_context_parallel,
    fsdp_allowed_on_cpu,
    weights_left_alone,
)
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import groups_timing_out_after, uncompiled
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.engine.engine import Engine
from hf_cp_trainer.engine.fsdp.usable import is_sharded_by_us, unshard_weights
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.engine.step import Job
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.integrations.launch import job_fsdp_plugin
from hf_cp_trainer.integrations.optimizers import adapt_optimizer, clip_offloaded, optimizers_following
from hf_cp_trainer.memory.estimate import optimizer_bytes
from hf_cp_trainer.model.introspection import trainable

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class ReplicaAccelerator(Accelerator):
    """Owns the engine, shards the weights in units that are safe for it, and counts each CP group once.

    Args:
        parallelism_config: From `job_parallelism`.
        cp_config: The engine's options.
        weights_are_sharded: The model was sharded as it loaded, so the accelerator must bring no FSDP of its own.
        head_is_called: No loss reads the head's weight without calling the head.
        liger: The standard loss may use Liger's kernel.
        timeout: For the mesh's process groups.
        arguments: The others of `Accelerator`.
    """

    _shown_processes: int | None = None

    def __init__(
        self,
        parallelism_config: ParallelismConfig | None,
        cp_config: ContextParallelConfig,
        weights_are_sharded: bool = False,
        head_is_called: bool = False,
        liger: bool = False,
        timeout: timedelta | None = None,
        **arguments: Any,
    ) -> None:
        self._head_is_called = head_is_called
        dynamo = arguments.pop("dynamo_plugin", None) or TorchDynamoPlugin(
            backend=arguments.pop("dynamo_backend", None)
        )
        self._compile_options = None if dynamo.backend == DynamoBackend.NO else dynamo.to_kwargs()
        arguments["dynamo_plugin"] = TorchDynamoPlugin(backend="no")
        if weights_are_sharded:
            without_fsdp = patch_environment(accelerate_use_fsdp="false", accelerate_use_parallelism_config="false")
            with without_fsdp, fsdp_allowed_on_cpu(True), groups_timing_out_after(timeout):
                super().__init__(**arguments | {"fsdp_plugin": None})
                add_mesh(self, parallelism_config)
        else:
            plugin = job_fsdp_plugin(arguments.pop("fsdp_plugin", None), parallelism_config)
            shards = bool(parallelism_config or plugin) or parse_flag_from_env("ACCELERATE_USE_FSDP")
            with fsdp_allowed_on_cpu(shards), groups_timing_out_after(timeout):
                super().__init__(parallelism_config=parallelism_config, fsdp_plugin=plugin, **arguments)

        self.mesh = Mesh.of(self.torch_device_mesh, self.device, self.num_processes, timeout)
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
            liger=liger,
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
            for model in models:
                stack.enter_context(optimizers_following(optimizers, model))
                self._unshard_if_changed(model, optimizers)
                if not isinstance(model, FSDPModule):
                    stack.enter_context(self.sharded(model).sharding_weights(self._head_is_called))
                    stack.enter_context(weights_left_alone())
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
        return super().prepare_optimizer(optimizer, device_placement)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        parameters = list(parameters)
        if not any(isinstance(p.grad, DTensor) and p.grad.device.type != self.device.type for p in parameters):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip_offloaded(parameters, max_norm, norm_type)

    @property
    def num_processes(self) -> int:
        """Inside a step, the number of replicas: that is what a loss means by it, and what `gather` agrees with."""
        return self.state.num_processes if self._shown_processes is None else self._shown_processes

    def processes_shown_as(self, count: int) -> AbstractContextManager:
        return patched(self, "_shown_processes", count)

    @contextmanager
    def step_of_engine(
        self, models: list[nn.Module], optimizer: Any, training: bool, name: tuple[int, ...]
    ) -> Iterator[None]:
        """Open a step, or join the open one."""
        if self.engine.open_step is not None:
            yield
            return
        models = [self.sharded(model).parts.model for model in models]
        reserved = 0
        if training and self.device.type == "cuda":
            reserved = optimizer_bytes(models[0], optimizer, self.is_fsdp2 and not self.sync_gradients)
        with (
            self.processes_shown_as(self.mesh.world.size // self.mesh.cp.size),
            self.engine.step(*models, training=training, name=name, reserved_bytes=reserved),
        ):
            yield

    def compile_layers(self, model: nn.Module) -> None:
        """If compilation is on, compile the parts of each layer. Checkpoints and FSDP2's hooks stay plain Python."""
        if self._compile_options is None:
            return
        for layer in self.sharded(model).parts.layers.children():
            for part in layer.children():
                part.compile(**self._compile_options)

    def gather(self, tensor: Any) -> Any:
        if self.mesh.peers.size == 1:
            return super().gather(tensor)
        return recursively_apply(self._gather_replicas, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.mesh.peers.size == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        state, replicas = self.gradient_state, self.mesh.replicas
        loader = state.active_dataloader if state.end_of_dataloader else None
        kept = getattr(getattr(loader, "batch_sampler", loader), "last_round", None)  # a packed batch is only one row
        if not use_gather_object and _holds_only_tensors(input_data):
            with patched(self, "gather", partial(recursively_apply, self._gather_replicas, kept=kept)):
                return super().gather_for_metrics(input_data)
        if replicas.size > 1:
            input_data = [item for items in replicas.gather_objects(input_data)[:kept] for item in items]
        return input_data[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else input_data

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        total = super().reduce(tensor, reduction, scale)
        if reduction != "sum" or self.mesh.peers.size == 1:
            return total
        return recursively_apply(lambda x: (x / self.mesh.peers.size).to(x.dtype), total)

    def _gather_replicas(self, x: Tensor, kept: int | None = None) -> Tensor:
        replicas = self.mesh.replicas
        if replicas.size == 1:
            return x
        x = torch.atleast_1d(x.detach())
        counts = replicas.gather_ints(len(x)) if self.gradient_state.end_of_dataloader else [len(x)] * replicas.size
        return torch.cat(replicas.all_gather_rows(x, counts)[:kept])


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
