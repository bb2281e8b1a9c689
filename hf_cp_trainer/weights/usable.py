"""Keeping a model usable between steps and after training, while FSDP2 holds its weights.

That covers calling it, generating, saving, loading, and adding or merging PEFT's adapters.
"""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from hf_cp_trainer.compat.fsdp import (
    all_units_gathered,
    fsdp_units,
    gather_for_good,
    in_fsdp_forward,
    original_classes,
    remove_fsdp,
)
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Splits, is_sharded
from hf_cp_trainer.model.introspection import is_peft_tuner, named
from hf_cp_trainer.tensors import free_bytes

MAX_UNSHARDED_SHARE = 0.85  # of the device's free memory. A larger model is unsharded onto the host.
_RECORD_ATTRIBUTE = "_cp_fsdp_changes"
_KEPT_GATHERED: ContextVar[frozenset[nn.Module]] = ContextVar("kept gathered", default=frozenset())


@dataclass
class _ShardingRecord:
    """What was done to a sharded model. The model holds it, because the model may outlive the engine.

    Args:
        splits: How we have split its weights, or `None` if other code chose its units.
        world: All ranks.
        patches: Undoes the patches that last while the model is sharded.
    """

    splits: Splits | None
    world: Group
    patches: ExitStack = field(default_factory=ExitStack)


def keep_until_unsharded(
    model: nn.Module, world: Group, splits: Splits | None, patches: AbstractContextManager
) -> None:
    """Record that a model is sharded, and apply `patches` until `unshard_weights`. Only the first call counts."""
    if _RECORD_ATTRIBUTE not in vars(model):
        record = _ShardingRecord(splits, world)
        vars(model)[_RECORD_ATTRIBUTE] = record
        record.patches.enter_context(patches)


def splits_of(model: nn.Module) -> Splits | None:
    """Return how the weights are split, or `None` unless the model is the root of FSDP2 units that we chose."""
    return vars(model)[_RECORD_ATTRIBUTE].splits if _RECORD_ATTRIBUTE in vars(model) else None


def is_sharded_by_us(model: nn.Module) -> bool:
    """Whether the model is the root of FSDP2 units that we chose."""
    return splits_of(model) is not None


def unshard_weights(model: nn.Module, caller: str) -> None:
    """Turn a model that we sharded into an ordinary one: full on every rank, and on its device if it fits there.

    Args:
        model: The root of the units.
        caller: Names the user's call, for the error if not every rank makes it.
    """
    world = vars(model)[_RECORD_ATTRIBUTE].world
    expect_all_for_weights(world, caller)
    vars(model).pop(_RECORD_ATTRIBUTE).patches.close()
    num_bytes = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    fits = world.all_true(num_bytes <= MAX_UNSHARDED_SHARE * free_bytes(world.device))
    device = world.device if fits else torch.device("cpu")
    gather_for_good(model, world.device, device)
    remove_fsdp(model)
    model.to(device)


def reshard(model: nn.Module) -> None:
    """Free the gathered weights of every unit."""
    for unit in fsdp_units(model):
        unit.reshard()


@contextmanager
def kept_gathered(model: nn.Module) -> Iterator[None]:
    """Let FSDP2 leave the root's weights gathered between calls, until the outermost such block ends."""
    outer_models = _KEPT_GATHERED.get()
    token = _KEPT_GATHERED.set(outer_models | {model})
    try:
        yield
    finally:
        _KEPT_GATHERED.reset(token)
        if model not in outer_models:
            reshard(model)


@contextmanager
def resharded_after_use(model: nn.Module) -> Iterator[None]:
    """Reshard the model after each call outside a step.

    FSDP2 leaves some weights gathered until the backward pass. If none follows, they would miss the optimizer's update.
    """
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    root = units[0]

    def after_forward(*_: object) -> None:
        if model not in _KEPT_GATHERED.get() and not in_backward() and not in_fsdp_forward(root):
            reshard(model)

    with ExitStack() as stack:
        for unit in units:
            stack.enter_context(unit.register_forward_hook(after_forward))
        yield


@contextmanager
def generation_gathered(model: PreTrainedModel) -> Iterator[None]:
    """Make `generate` gather the root's weights once, for all the tokens that it generates."""
    with patched(model, "generate", model.generate):  # which undoes both of the assignments below
        register_fsdp_forward_method(model, "generate")
        fsdp_generate = model.generate

        @wraps(fsdp_generate)
        def generate(*args: Any, **kwargs: Any) -> object:
            with kept_gathered(model):
                return fsdp_generate(*args, **kwargs)

        model.generate = generate
        yield


def saving_gathered(model: PreTrainedModel, world: Group) -> AbstractContextManager:
    """Return a context in which `save_pretrained` writes what the unsharded model would.

    Every rank must call it, unless it is given a `state_dict`.
    """
    stock_save = model.save_pretrained

    @wraps(stock_save)
    def save_pretrained(*args: Any, **kwargs: Any) -> None:
        arguments = named(stock_save, args, kwargs) or kwargs
        if arguments.get("state_dict") is not None:
            with original_classes(model):
                stock_save(*args, **kwargs)
            return
        expect_all_for_weights(world, "`save_pretrained()`")
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        kwargs["state_dict"] = get_model_state_dict(model, options=options)
        with together(world):
            if world.rank == 0:
                with original_classes(model):
                    stock_save(*args, **kwargs)

    return patched(model, "save_pretrained", save_pretrained)


def loading_full_tensors(model: nn.Module) -> AbstractContextManager:
    """Return a context in which `load_state_dict` and `load_adapter` take full tensors. Each rank keeps its shard."""

    def shard_state_dict(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
        for name, current in module.state_dict(prefix=prefix).items():
            if name in state_dict and isinstance(current, DTensor):
                state_dict[name] = sharded_like(current, state_dict[name])

    return model.register_load_state_dict_pre_hook(shard_state_dict)


def sharded_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Return a copy of a full tensor, sharded as `parameter` is, without communication.

    A tensor of a different shape, such as an optimizer's step count, stays full. Anything but an ordinary tensor is
    returned as it is. The copy keeps the result from being a view of a memory-mapped file.
    """
    if type(value) not in (Tensor, nn.Parameter):
        return value
    if not isinstance(parameter, DTensor) or value.shape != parameter.shape:
        return value.detach().clone()
    sharded = distribute_tensor(value.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)
    return sharded.clone()


@contextmanager
def unsharded_for_peft(model: nn.Module) -> Iterator[None]:
    """Unshard the model when PEFT wraps it or unloads its adapters. Both change the modules inside FSDP2's units."""
    weak_model = weakref.ref(model)  # torch keeps the hook for the entire process

    def before_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and child is weak_model() and is_peft_tuner(parent):
            unshard_weights(child, "`get_peft_model()`")

    with ExitStack() as stack:
        stack.enter_context(register_module_module_registration_hook(before_wrapping))
        for tuner in filter(is_peft_tuner, model.children()):
            for name in ("merge_and_unload", "unload"):
                stack.enter_context(patched(tuner, name, partial(_unshard_and_call, model, tuner, name)))
        yield


def _unshard_and_call(model: nn.Module, tuner: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> nn.Module:
    """Unshard the model, which also restores the tuner's own method, and call that."""
    unshard_weights(model, f"`{method}()`")
    return getattr(tuner, method)(*args, **kwargs)


@contextmanager
def gathered_if_it_fits(
    model: PreTrainedModel, world: Group, dtype: torch.dtype | None, max_share: float
) -> Iterator[bool]:
    """Gather all the weights if there is room, and yield whether one rank can now run the model on its own.

    Args:
        model: It need not be sharded.
        world: All ranks, which must all enter the block.
        dtype: That of mixed precision, in which FSDP2 gathers the weights.
        max_share: How much of the free memory the weights may take.
    """
    if not is_sharded(model):
        yield True
        return
    num_bytes = sum(x.numel() * (dtype or x.dtype).itemsize for x in model.parameters())
    is_split = splits_of(model) not in (None, Splits())  # gathering would give a rank only its own part
    if is_split or not world.all_true(num_bytes <= max_share * free_bytes(world.device)):
        yield False
        return
    with all_units_gathered(model), patched(model, "generate", partial(model.generate, synced_gpus=False)):
        yield True
