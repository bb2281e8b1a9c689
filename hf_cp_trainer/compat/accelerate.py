"""Accelerate."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch import nn

from hf_cp_trainer.compat.python import patched


@contextmanager
def fsdp_allowed_on_cpu(wanted: bool) -> Iterator[None]:
    """Accelerate turns FSDP off for CPU ranks, though FSDP2 works over gloo. Hide that they are CPU ranks."""
    state = PartialState._shared_state
    disguise = wanted and state.get("distributed_type") == DistributedType.MULTI_CPU
    if disguise:
        state["distributed_type"] = DistributedType.MULTI_GPU
    try:
        yield
    finally:
        if disguise and state["distributed_type"] == DistributedType.MULTI_GPU:
            state["distributed_type"] = DistributedType.MULTI_CPU


def disarm_stock_context_parallel(accelerator: Accelerator) -> None:
    """Set up `maybe_context_parallel`, but keep Accelerate from refusing the model or making its towers causal."""
    accelerator._prepare_cp()
    accelerator._prepare_cp = lambda *objects: objects


def add_mesh(accelerator: Accelerator, parallelism: Any) -> None:
    """Give a built accelerator a mesh. Built with one that has a CP axis, it would insist on doing the sharding."""
    accelerator.state.parallelism_config = parallelism
    accelerator.state.device_mesh = parallelism.get_device_mesh(accelerator.device.type)


def show_processes_as(count: int) -> None:
    """Replace the shared `num_processes`, which `TrainingArguments.world_size` reads too, by an equal number."""
    PartialState._shared_state["num_processes"] = AcceleratorState._shared_state["num_processes"] = count


def set_sizes(parallelism: Any, **sizes: int) -> None:
    for axis, size in sizes.items():
        parallelism._set_size(axis, size)


def loaders_built_as(kind: type) -> AbstractContextManager:
    """A context in which Accelerate builds `kind`, a subclass, wherever it would build a `DataLoaderShard`."""
    return patched(accelerate.data_loader, "DataLoaderShard", kind)


def optimizers_loaded_by(load: Callable[[Path, nn.Module, Any, int], None]) -> AbstractContextManager:
    """A context for `load_state`, whose own loader fails under FSDP2 on a parameter that has no optimizer state."""

    def load_fsdp_optimizer(_: Any, __: Any, optimizer: Any, model: nn.Module, folder: str, index: int) -> None:
        load(Path(folder), model, optimizer, index)

    return patched(accelerate.accelerator, "load_fsdp_optimizer", load_fsdp_optimizer)


def processes_counted_as(count: int) -> AbstractContextManager:
    """A context in which a prepared scheduler takes the job for one of `count` processes."""
    return patched(accelerate.scheduler, "AcceleratorState", partial(SimpleNamespace, num_processes=count))


@contextmanager
def only_sharding(plugin: Any) -> Iterator[None]:
    """A context in which `prepare` shards the model, and neither casts, reloads nor checkpoints it.

    It would make a whole fp32 copy on every rank's host, and its RAM-efficient loading ties weights that were untied.
    Its checkpoint wrappers draw new dropout masks when they recompute, and rename the modules inside them.
    """
    prepare_model = accelerate.accelerator.fsdp2_prepare_model

    def fsdp2_prepare_model(accelerator: Accelerator, model: nn.Module) -> nn.Module:
        with patched(accelerator.state, "_mixed_precision", "no"):
            return prepare_model(accelerator, model)

    with (
        patched(accelerate.accelerator, "fsdp2_prepare_model", fsdp2_prepare_model),
        patched(plugin, "cpu_ram_efficient_loading", False),
        patched(plugin, "activation_checkpointing", False),
    ):
        yield


def wrap_policy_forgotten(plugin: Any) -> AbstractContextManager:
    """Accelerate writes the first model's layer classes into the plugin, and then looks for them in every other."""
    return patched(plugin, "transformer_cls_names_to_wrap", plugin.transformer_cls_names_to_wrap)


def adapters_saved_with(more: Callable[[nn.Module, dict[str, Any]], dict[str, Any]]) -> AbstractContextManager:
    """A context in which FSDP's state dict of a PEFT model has all the weights that learn, and no frozen ones.

    A sharded one would have only the active adapter, so it gets `more`.
    A full one would keep a frozen weight that is tied, under its second name.
    """
    utils = accelerate.utils.fsdp_utils
    stock = utils._get_model_state_dict

    def state_dict(model: nn.Module, adapter_only: bool = False, sd_options: Any = None) -> dict[str, Any]:
        weights = stock(model, adapter_only, sd_options)
        if not (adapter_only and hasattr(model, "peft_config") and sd_options):
            return weights
        if not sd_options.full_state_dict:
            return weights | more(model, weights)
        frozen = {name for name, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad}
        return {name: x for name, x in weights.items() if name not in frozen}

    return patched(utils, "_get_model_state_dict", state_dict)


def modules_to_checkpoint(plugin: Any, model: nn.Module) -> list[nn.Module]:
    """Those that FSDP's `activation_checkpointing` means."""
    if not plugin.activation_checkpointing:
        return []
    plugin.set_auto_wrap_policy(model)
    is_unit = accelerate.utils.fsdp_utils.fsdp2_prepare_auto_wrap_policy(plugin, model)
    return [module for module in model.modules() if module is not model and is_unit and is_unit(module)]


@contextmanager
def gathering_by(tensors: Callable[[Any], Any], objects: Callable[[Any], list]) -> Iterator[None]:
    """A context in which `accelerate.utils.gather` and `gather_object` call these, wherever they were imported."""
    operations = accelerate.utils.operations
    with patched(operations, "_gpu_gather", tensors), patched(operations, "_gpu_gather_object", objects):
        yield


def silence_harmless_warnings() -> None:
    """Accelerate slices flattened axes from the root mesh, and our backward opens its thread with a product."""
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")
    warnings.filterwarnings("ignore", "Slicing a flattened dim from root mesh")
