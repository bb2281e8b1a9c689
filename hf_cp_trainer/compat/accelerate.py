"""Accelerate's private names, and workarounds for its faults."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import accelerate
from accelerate import Accelerator, ParallelismConfig, PartialState
from accelerate.data_loader import DataLoaderShard
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.fsdp import ShardedStateDictConfig, StateDictType
from torch.optim import Optimizer

from hf_cp_trainer.compat.python import patched

StateDict = dict[str, Tensor]

# Building an accelerator


@contextmanager
def fsdp_allowed_on_cpu(wanted: bool) -> Iterator[None]:
    """If FSDP is `wanted`, show CPU ranks as GPU ranks. Accelerate turns it off for them, though it works over gloo."""
    state = PartialState._shared_state
    is_disguised = wanted and state.get("distributed_type") == DistributedType.MULTI_CPU
    if is_disguised:
        state["distributed_type"] = DistributedType.MULTI_GPU
    try:
        yield
    finally:
        if is_disguised and state["distributed_type"] == DistributedType.MULTI_GPU:
            state["distributed_type"] = DistributedType.MULTI_CPU


def disable_stock_context_parallel(accelerator: Accelerator) -> None:
    """Set up `maybe_context_parallel`, but keep Accelerate from refusing the model or making its towers causal."""
    accelerator._prepare_cp()
    accelerator._prepare_cp = lambda *objects: objects


def set_sizes(parallelism: ParallelismConfig, **sizes: int) -> None:
    """Change the sizes of some axes, as in `set_sizes(parallelism, dp_shard=4)`."""
    for axis, size in sizes.items():
        parallelism._set_size(axis, size)


def silence_harmless_warnings() -> None:
    """Hide two of torch's warnings, which every job would show.

    One comes because our backward pass starts its thread with a matrix product. Accelerate's mesh causes the other.
    """
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")
    warnings.filterwarnings("ignore", "Slicing a flattened dim from root mesh")


# Counting processes


def replace_num_processes(equal_number: int) -> None:
    """Replace the `num_processes` that all accelerators and `TrainingArguments` share, by an equal number."""
    PartialState._shared_state["num_processes"] = equal_number
    AcceleratorState._shared_state["num_processes"] = equal_number


def state_with_num_processes(state: PartialState, num_processes: int) -> PartialState:
    """Return a private copy of the state with a different `num_processes`. Ordinary instances share one `__dict__`."""
    copy = object.__new__(PartialState)
    vars(copy).update(vars(state), num_processes=num_processes)
    return copy


class ReplicaScheduler(AcceleratedScheduler):
    """Advances a schedule once for each replica in an optimizer step. Accelerate's would do so for each rank."""

    replicas: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            super().step(*args, **kwargs)
            return
        last_step = getattr(self.scheduler, "total_steps", math.inf)  # `OneCycleLR` raises beyond it
        with patched(self, "split_batches", True):  # with which Accelerate advances it once
            for _ in range(self.replicas):
                if getattr(self.scheduler, "_step_count", 0) <= last_step:
                    super().step(*args, **kwargs)


@contextmanager
def gather_functions_replaced(gather: Callable[[Any], Any], gather_object: Callable[[list], list]) -> Iterator[None]:
    """Make `accelerate.utils.gather` and `gather_object` call these, wherever they were imported."""
    operations = accelerate.utils.operations
    with patched(operations, "_gpu_gather", gather), patched(operations, "_gpu_gather_object", gather_object):
        yield


# Preparing models and loaders


def set_loader_class(loader: DataLoaderShard, subclass: type) -> None:
    """Do `loader.__class__ = subclass`, which Accelerate's loaders hide behind a read-only property."""
    vars(object)["__class__"].__set__(loader, subclass)


@contextmanager
def only_sharding(plugin: FullyShardedDataParallelPlugin) -> Iterator[None]:
    """Make `prepare` shard the model, and neither cast, reload nor checkpoint it.

    Its cast makes a full fp32 copy on every rank's host. Its RAM-efficient loading ties weights that were untied.
    Its checkpoint wrappers draw new dropout masks when they recompute, and rename the modules inside them.
    """
    stock_prepare_model = accelerate.accelerator.fsdp2_prepare_model

    def fsdp2_prepare_model(accelerator: Accelerator, model: nn.Module) -> nn.Module:
        with patched(accelerator.state, "_mixed_precision", "no"):
            return stock_prepare_model(accelerator, model)

    with (
        patched(accelerate.accelerator, "fsdp2_prepare_model", fsdp2_prepare_model),
        patched(plugin, "cpu_ram_efficient_loading", False),
        patched(plugin, "activation_checkpointing", False),
    ):
        yield


def wrap_policy_restored(plugin: FullyShardedDataParallelPlugin) -> AbstractContextManager:
    """Return a context that restores the plugin's layer classes when it ends.

    Accelerate writes the first model's classes there, and would then look for them in every other model.
    """
    return patched(plugin, "transformer_cls_names_to_wrap", plugin.transformer_cls_names_to_wrap)


def modules_to_checkpoint(plugin: FullyShardedDataParallelPlugin, model: nn.Module) -> list[nn.Module]:
    """Return the modules to which the plugin's `activation_checkpointing` applies."""
    if not plugin.activation_checkpointing:
        return []
    plugin.set_auto_wrap_policy(model)
    is_unit = accelerate.utils.fsdp_utils.fsdp2_prepare_auto_wrap_policy(plugin, model)
    if is_unit is None:
        return []
    return [module for module in model.modules() if module is not model and is_unit(module)]


# Checkpoints


@contextmanager
def state_dicts_sharded(plugin: FullyShardedDataParallelPlugin) -> Iterator[None]:
    """Make Accelerate save sharded state dicts. Its `set_state_dict_type` would keep the options of full ones."""
    with (
        patched(plugin, "state_dict_type", StateDictType.SHARDED_STATE_DICT),
        patched(plugin, "state_dict_config", ShardedStateDictConfig(offload_to_cpu=True)),
    ):
        yield


def optimizers_loaded_by(load: Callable[[Path, nn.Module, Optimizer, int], None]) -> AbstractContextManager:
    """Return a context in which `load_state` calls `load(folder, model, optimizer, index)` under FSDP2.

    Accelerate's own loader fails on a parameter that has no optimizer state.
    """

    def load_fsdp_optimizer(
        plugin: object, accelerator: Accelerator, optimizer: Optimizer, model: nn.Module, folder: str, index: int
    ) -> None:
        load(Path(folder), model, optimizer, index)

    return patched(accelerate.accelerator, "load_fsdp_optimizer", load_fsdp_optimizer)


def adapters_saved_with(missing_weights: Callable[[nn.Module, StateDict], StateDict]) -> AbstractContextManager:
    """Return a context in which FSDP's state dict of a PEFT model has every trainable weight, and no frozen one.

    A sharded state dict would have only the active adapter, so `missing_weights(model, weights)` is added to it.
    A full one would keep a frozen weight that is tied, under its second name.
    """
    fsdp_utils = accelerate.utils.fsdp_utils
    stock_state_dict = fsdp_utils._get_model_state_dict

    def state_dict(
        model: nn.Module, adapter_only: bool = False, sd_options: StateDictOptions | None = None
    ) -> StateDict:
        weights = stock_state_dict(model, adapter_only, sd_options)
        if not (adapter_only and hasattr(model, "peft_config") and sd_options):
            return weights
        if not sd_options.full_state_dict:
            return weights | missing_weights(model, weights)
        frozen = {name for name, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad}
        return {name: x for name, x in weights.items() if name not in frozen}

    return patched(fsdp_utils, "_get_model_state_dict", state_dict)
