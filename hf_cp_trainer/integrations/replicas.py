"""An `Accelerator` for which a CP group is one data-parallel replica. Both faces of the engine stand on it."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, parse_flag_from_env, patch_environment, recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.accelerate import add_mesh, disarm_stock_context_parallel, fsdp_allowed_on_cpu
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import uncompiled
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.engine.engine import Engine
from hf_cp_trainer.engine.fsdp import start_alike
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.engine.step import Job
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.integrations.launch import job_fsdp_plugin
from hf_cp_trainer.memory.estimate import optimizer_bytes

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class ReplicaAccelerator(Accelerator):
    """Owns the engine, shards the weights in units that are safe for it, and counts each CP group once.

    Args:
        parallelism_config: From `job_parallelism`.
        cp_config: The engine's options.
        weights_are_sharded: The model was sharded as it loaded, so the accelerator must bring no FSDP of its own.
        head_is_called: No loss reads the head's weight without calling the head.
        liger: The standard loss may use Liger's kernel.
        arguments: The others of `Accelerator`.
    """

    def __init__(
        self,
        parallelism_config: ParallelismConfig | None,
        cp_config: ContextParallelConfig,
        weights_are_sharded: bool = False,
        head_is_called: bool = False,
        liger: bool = False,
        **arguments: Any,
    ) -> None:
        self._head_is_called = head_is_called
        dynamo = arguments.pop("dynamo_plugin", None) or TorchDynamoPlugin(
            backend=arguments.pop("dynamo_backend", None)
        )
        self._compile_options = None if dynamo.backend == DynamoBackend.NO else dynamo.to_kwargs()
        arguments["dynamo_plugin"] = TorchDynamoPlugin(backend="no")
        if weights_are_sharded:
            with patch_environment(accelerate_use_fsdp="false", accelerate_use_parallelism_config="false"):
                with fsdp_allowed_on_cpu(True):
                    super().__init__(**arguments | {"fsdp_plugin": None})
            add_mesh(self, parallelism_config)
        else:
            plugin = job_fsdp_plugin(arguments.pop("fsdp_plugin", None), parallelism_config)
            with fsdp_allowed_on_cpu(bool(parallelism_config or plugin) or parse_flag_from_env("ACCELERATE_USE_FSDP")):
                super().__init__(parallelism_config=parallelism_config, fsdp_plugin=plugin, **arguments)

        self.mesh = Mesh.of(self.torch_device_mesh, self.device, self.num_processes)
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
        with ExitStack() as stack:
            for model in objects:
                if self.is_fsdp2 and isinstance(model, nn.Module) and self.engine.knows(model):
                    if not isinstance(model, FSDPModule):
                        if not self.state.fsdp_plugin.cpu_ram_efficient_loading:
                            start_alike(model, self.mesh.world)
                        stack.enter_context(self.sharded(model).sharding_weights(self._head_is_called))
            return super().prepare(*objects, **kwargs)

    def compile_layers(self, model: nn.Module) -> None:
        """If compilation is on, compile the parts of each layer. Checkpoints and FSDP2's hooks stay plain Python."""
        if self._compile_options is None:
            return
        for layer in self.sharded(model).parts.layers.children():
            for part in layer.children():
                part.compile(**self._compile_options)

    def reserved_bytes(self, model: nn.Module, optimizer: Any) -> int:
        """The device memory that a training step must leave for gradients and the optimizer's state."""
        if self.device.type != "cuda":
            return 0
        return optimizer_bytes(model, optimizer, holds_whole_gradients=self.is_fsdp2 and not self.sync_gradients)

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
