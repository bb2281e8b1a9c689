"""FSDP2."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch.distributed.fsdp
from torch import Tensor, nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.compat.torch import forward_hooks


def is_fsdp_code(function: Callable) -> bool:
    return defining_module(function).startswith("torch.distributed.fsdp")


@contextmanager
def only_fsdp_units(allowed: Callable[[nn.Module], bool], around: Callable[[nn.Module], Any]) -> Iterator[None]:
    """Skip the units that are not `allowed`, whose weights join the enclosing unit. Shard the rest inside `around`."""
    fully_shard = torch.distributed.fsdp.fully_shard

    def filtered(target: Any, **kwargs: Any) -> Any:
        modules = list(filter(allowed, target if isinstance(target, list) else [target]))
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(around(module))
            if modules:
                fully_shard(modules if isinstance(target, list) else target, **kwargs)
        return target

    with patched(torch.distributed.fsdp, "fully_shard", filtered):
        yield


@contextmanager
def fsdp_pre_forward_wrapped(unit: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Call `around(hook, module, args, kwargs)` in place of the hook by which FSDP2 prepares a unit's call."""
    hooks = unit._forward_pre_hooks
    own = {key: hook for key, hook in hooks.items() if is_fsdp_code(hook)}
    hooks.update({key: wraps(hook)(lambda *args, hook=hook: around(hook, *args)) for key, hook in own.items()})
    try:
        yield
    finally:
        unit._forward_pre_hooks.update(own)


def fsdp_units(model: nn.Module) -> list[Any]:
    """A root that has run knows its units, which saves a walk over the model."""
    if isinstance(model, FSDPModule) and (state := model._get_fsdp_state())._is_root:
        return [module for unit in state._state_ctx.all_states for module in unit._modules]
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _groups_of(model: nn.Module) -> list[Any]:
    """FSDP2's own record of each unit that has parameters."""
    states = (module._get_fsdp_state() for module in fsdp_units(model))
    return list(dict.fromkeys(filter(None, (state._fsdp_param_group for state in states))))


def _parameters_of(model: nn.Module) -> list[Any]:
    return [record for group in _groups_of(model) for record in group.fsdp_params]


@contextmanager
def freezing_followed(model: nn.Module) -> Iterator[None]:
    """Let `requires_grad` change at any time, as `disable_adapter()` changes it.

    FSDP2 forgets a change to gathered weights, and takes the gradients' type from what learns in its first call.
    """

    def follow(group: Any) -> None:
        for record in group.fsdp_params if group.is_unsharded else ():
            if record.sharded_param.requires_grad != record.unsharded_param.requires_grad:
                record.sharded_param.requires_grad_(record.unsharded_param.requires_grad)

    def to_sharded(group: Any, stock: Callable[[], None]) -> None:
        follow(group)
        stock()

    def post_backward(group: Any, stock: Callable[..., None], *args: Any) -> None:
        if hasattr(group, "_orig_dtype") and group._orig_dtype is None:  # torch 2.16 has a type for each weight
            follow(group)
            group._init_mp_dtypes()
        stock(*args)

    with ExitStack() as stack:
        for group in _groups_of(model):
            stack.enter_context(patched(group, "_to_sharded", partial(to_sharded, group, group._to_sharded)))
            stack.enter_context(patched(group, "post_backward", partial(post_backward, group, group.post_backward)))
        yield


def discard_unreduced_gradients(model: nn.Module, only: Container[Tensor] | None = None) -> None:
    for record in _parameters_of(model):
        if only is None or record.sharded_param in only:
            if hasattr(record, "_unsharded_param"):
                record._unsharded_param.grad = None
            if record.unsharded_accumulated_grad is not None:  # in torch 2.16, it is only a name for the above
                record.unsharded_accumulated_grad = None


def class_unsharded(module: nn.Module) -> type:
    """FSDP2 gives each unit a subclass of its own class."""
    return type(module).__bases__[1] if isinstance(module, FSDPModule) else type(module)


@contextmanager
def classes_unsharded(model: nn.Module) -> Iterator[None]:
    """transformers takes FSDP2's subclass for custom code, and would not give its weights their names on disk."""
    units = {module: type(module) for module in model.modules() if isinstance(module, FSDPModule)}
    for unit in units:
        unit.__class__ = class_unsharded(unit)
    try:
        yield
    finally:
        for unit, kind in units.items():
            unit.__class__ = kind


def remove_fsdp(model: nn.Module, via: torch.device, to: torch.device) -> None:
    """Undo `fully_shard`. Weights are gathered `via` one device `to` another."""
    for record in _parameters_of(model):
        shard = record.sharded_param
        record._setattr_on_modules(nn.Parameter(shard.detach().to(via).full_tensor().to(to), shard.requires_grad))
        record._post_load_hook_handle.remove()
    for module in list(model.modules()):
        for hooks in (*forward_hooks(module).values(), module._state_dict_pre_hooks, module._load_state_dict_pre_hooks):
            for key in [key for key, hook in hooks.items() if is_fsdp_code(vars(hook).get("hook", hook))]:
                del hooks[key]
        for name in (STATE_KEY, REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params"):
            vars(module).pop(name, None)
        _module_state_mapping.pop(module, None)
        module.__class__ = class_unsharded(module)
    model.to(to)


def in_fsdp_forward(root: FSDPModule) -> bool:
    return root._get_fsdp_state()._state_ctx.iter_forward_root is not None


def recover_fsdp(model: nn.Module) -> None:
    """After an exception, forget the unfinished pass, so that the model can be called again."""
    if isinstance(model, FSDPModule) and model._get_fsdp_state()._is_root:
        if hasattr(model, "reset_iter_state"):
            with _gradients_kept(model):
                model.reset_iter_state()
            return
        context = model._get_fsdp_state()._state_ctx
        context.iter_forward_root = None
        for state in context.all_states:
            state._modules_to_run_forward.clear()


@contextmanager
def _gradients_kept(model: nn.Module) -> Iterator[None]:
    """Torch 2.16's reset also drops the gradients of earlier micro-batches, which are the caller's to keep."""
    records = _parameters_of(model)
    weights = [getattr(record, name, None) for record in records for name in ("sharded_param", "_unsharded_param")]
    grads = {weight: weight.grad for weight in weights if weight is not None and weight.grad is not None}
    yield
    for weight, grad in grads.items():
        weight.grad = grad.to(weight.grad_dtype or grad.dtype)


def before_gradient_reduction(unit: FSDPModule, hook: Callable[[dict[Tensor, Tensor]], None]) -> AbstractContextManager:
    """Call `hook` just before FSDP2 reduces gradients, with the unit's trainable gathered weights and their shards."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return nullcontext()
    reduce = group.post_backward

    def hooked(*args: Any) -> None:
        pairs = [(getattr(record, "_unsharded_param", None), record.sharded_param) for record in group.fsdp_params]
        hook({weight: shard for weight, shard in pairs if weight is not None and weight.requires_grad})
        reduce(*args)

    return patched(group, "post_backward", hooked)


def whole_tensor(x: Any) -> Tensor:
    """Gather a sharded tensor, also one that was moved to the host."""
    if not isinstance(x, DTensor):
        return x
    on_mesh: Any = x.to(x.device_mesh.device_type)
    return on_mesh.full_tensor().to(x.device)


def weight_shards(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """The sharded parameter behind each module's attribute, also while a gathered one stands there."""
    shards = {}
    for record in _parameters_of(model):
        info = record._module_info
        for place in [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]:
            shards[place] = record.sharded_param
    return shards


@contextmanager
def all_units_gathered(root: Any) -> Iterator[None]:
    """Keep every weight gathered, so that any one rank can run the model on its own."""
    root._get_fsdp_state()._lazy_init()
    units = [module for module in root.modules() if isinstance(module, FSDPModule)]
    with ExitStack() as stack:
        for unit in units:
            unit.unshard()
            stack.callback(unit.reshard)
        for group in _groups_of(root):
            for name in ("reshard", "_record_post_forward"):
                stack.enter_context(patched(group, name, lambda: None))
        yield


@contextmanager
def gathered_until_backward(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A context whose forward passes do not reshard these modules' units. FSDP2's own setter cannot be undone."""
    with ExitStack() as stack:
        for group in (group for module in modules for group in _groups_of(module)):
            stack.enter_context(patched(group, "post_forward_mesh_info", None))
        yield


def local_part(x: Tensor) -> Tensor:
    """`to_local()` without its autograd function, which takes long for hundreds of weights."""
    return x._local_tensor if isinstance(x, DTensor) else x


@contextmanager
def gathered_bit_for_bit(model: nn.Module, modules: Container[nn.Module]) -> Iterator[None]:
    """On a GPU, FSDP2 fills its all-gather's buffer by way of fp32, which turns every NaN into the same one."""

    def copy(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)

    def unshard(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with patched(torch, "_foreach_copy_", copy):
            stock(*args, **kwargs)

    with ExitStack() as stack:
        for group in _groups_of(model):
            if any(record._module_info.module in modules for record in group.fsdp_params):
                stack.enter_context(patched(group, "unshard", partial(unshard, group.unshard)))
        yield
