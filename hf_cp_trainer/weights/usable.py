"""What people do with a model between steps and after training, made to work while FSDP2 holds its weights."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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

from hf_cp_trainer.compat.fsdp import all_units_gathered, classes_unsharded, fsdp_units, in_fsdp_forward, remove_fsdp
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.model.introspection import is_peft_tuner, named
from hf_cp_trainer.tensors import free_bytes

_CHANGES = "_cp_fsdp_changes"
MOST_WHOLE = 0.85  # the share of free memory that a model may take once it is unsharded
_KEPT_GATHERED: ContextVar[frozenset[nn.Module]] = ContextVar("kept gathered", default=frozenset())


@dataclass
class _Changes:
    """What was done to a sharded model. The model holds it, since it may outlast the engine."""

    by_us: bool  # we chose its units
    world: Group
    undo: ExitStack = field(default_factory=ExitStack)


def keep_until_unsharded(model: nn.Module, world: Group, by_us: bool, changes: AbstractContextManager) -> None:
    if _CHANGES not in vars(model):
        vars(model)[_CHANGES] = record = _Changes(by_us, world)
        record.undo.enter_context(changes)


def is_sharded_by_us(model: nn.Module) -> bool:
    return _CHANGES in vars(model) and vars(model)[_CHANGES].by_us


def unshard_weights(model: nn.Module, reason: str) -> None:
    """Make a model that we sharded an ordinary one again: whole on every rank, on its device if it fits there."""
    world = vars(model)[_CHANGES].world
    expect_all_for_weights(world, reason)
    vars(model).pop(_CHANGES).undo.close()
    size = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    fits = world.all_true(size <= MOST_WHOLE * free_bytes(world.device))
    remove_fsdp(model, world.device, world.device if fits else torch.device("cpu"))


def reshard(model: nn.Module) -> None:
    for unit in fsdp_units(model):
        unit.reshard()


@contextmanager
def kept_gathered(model: nn.Module) -> Iterator[None]:
    """Let FSDP2 leave the root's weights gathered between calls, until the outermost such block ends."""
    before = _KEPT_GATHERED.get()
    token = _KEPT_GATHERED.set(before | {model})
    try:
        yield
    finally:
        _KEPT_GATHERED.reset(token)
        if model not in before:
            reshard(model)


@contextmanager
def resharded_after_use(model: nn.Module) -> Iterator[None]:
    """FSDP2 leaves some weights gathered until backward. With none to come, the optimizer's update would miss them."""

    def after(*_: Any) -> None:
        if model not in _KEPT_GATHERED.get() and not in_backward() and not in_fsdp_forward(root):
            reshard(model)

    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    root = units[0]
    with ExitStack() as stack:
        for unit in units:
            stack.enter_context(unit.register_forward_hook(after))
        yield


@contextmanager
def generation_gathered(model: Any) -> Iterator[None]:
    with patched(model, "generate", model.generate):
        register_fsdp_forward_method(model, "generate")
        generate = model.generate
        model.generate = wraps(generate)(lambda *args, **kwargs: kept_gathered(model)(generate)(*args, **kwargs))
        yield


def saving_whole(model: Any, world: Group) -> AbstractContextManager:
    """Make `save_pretrained` write what the unsharded model would."""
    save = model.save_pretrained

    @wraps(save)
    def save_pretrained(*args: Any, **kwargs: Any) -> None:
        gathers = (named(save, args, kwargs) or kwargs).get("state_dict") is None
        if gathers:
            expect_all_for_weights(world, "`save_pretrained()`")
            options = StateDictOptions(full_state_dict=True, cpu_offload=True)
            kwargs["state_dict"] = get_model_state_dict(model, options=options)
        with together(world) if gathers else nullcontext():
            if world.rank == 0 or not gathers:
                with classes_unsharded(model):
                    save(*args, **kwargs)

    return patched(model, "save_pretrained", save_pretrained)


def loading_whole(model: nn.Module) -> AbstractContextManager:
    """Let `load_state_dict` and `load_adapter` take whole tensors. Each rank keeps its shard."""

    def place(module: nn.Module, weights: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, own in module.state_dict(prefix=prefix).items():
            if name in weights and isinstance(own, DTensor):
                weights[name] = sharded_like(own, weights[name])

    return model.register_load_state_dict_pre_hook(place)


def sharded_like(parameter: Tensor, value: Any) -> Any:
    """Shard a whole tensor as its parameter is, without communication."""
    if type(value) not in (Tensor, nn.Parameter):
        return value
    if not isinstance(parameter, DTensor) or value.shape != parameter.shape:
        return value.detach().clone()  # not a view of a file
    sharded = distribute_tensor(value.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)
    return sharded.clone()


@contextmanager
def unsharded_for_peft(model: nn.Module) -> Iterator[None]:
    """Wrapping a model in PEFT, and unloading its adapters, change the modules that FSDP2's units are made of."""
    reference = weakref.ref(model)  # the hook is the whole process's

    def before_wrapping(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if child is not None and child is reference() and is_peft_tuner(parent):
            unshard_weights(child, "`get_peft_model()`")

    with ExitStack() as stack:
        stack.enter_context(register_module_module_registration_hook(before_wrapping))
        for tuner in filter(is_peft_tuner, model.children()):
            for name in ("merge_and_unload", "unload"):
                stack.enter_context(patched(tuner, name, partial(_unload, model, tuner, name)))
        yield


def _unload(model: nn.Module, tuner: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    unshard_weights(model, f"`{name}()`")
    return getattr(tuner, name)(*args, **kwargs)


@contextmanager
def running_alone_if_it_fits(model: Any, world: Group, dtype: torch.dtype | None) -> Iterator[bool]:
    """Gather all the weights, if they leave half of the free memory. Yield whether a rank can now generate alone."""
    size = sum(x.numel() * (dtype or x.dtype).itemsize for x in model.parameters())
    if not is_sharded(model) or not world.all_true(2 * size <= free_bytes(world.device)):
        yield not is_sharded(model)
        return
    with all_units_gathered(model), patched(model, "generate", partial(model.generate, synced_gpus=False)):
        yield True
