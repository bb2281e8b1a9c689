"""FSDP2's private names, and workarounds for its faults.

A *unit* is a module that was given to `fully_shard`. FSDP2 keeps an `FSDPParamGroup` for each unit that has
parameters, and in it an `FSDPParam` for each parameter.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch.distributed.fsdp
from torch import Tensor, nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.compat.torch import forward_hooks

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

# Sharded tensors


def local_part(x: Tensor) -> Tensor:
    """Return this rank's shard, or `x` if it is not sharded. `to_local()` is too slow for hundreds of weights."""
    return x._local_tensor if isinstance(x, DTensor) else x


def gather_dtensor(x: Tensor) -> Tensor:
    """Gather a sharded tensor, including one that was offloaded to the host. Return anything else unchanged."""
    if not isinstance(x, DTensor):
        return x
    on_mesh: Any = x.to(x.device_mesh.device_type)
    return on_mesh.full_tensor().to(x.device)


@torch.inference_mode(False)
@torch.no_grad()
def move_to_new_storage(x: DTensor) -> None:
    """Copy the local shard of `x` to new memory, so that earlier views of `x` no longer share it.

    If `x` is a parameter of FSDP2, that gathers from a flat, padded buffer, of which the shard is the start.
    """
    shard = x._local_tensor
    parameter = _find_fsdp_param(x)
    if parameter is None:
        x._local_tensor = shard.clone()
        return
    old_buffer = parameter._sharded_param_data
    new_buffer = old_buffer.clone()
    if old_buffer.is_pinned():
        new_buffer = new_buffer.pin_memory()
    parameter._sharded_param_data = new_buffer
    x._local_tensor = new_buffer[: shard.numel()].view(shard.shape)


def _find_fsdp_param(x: DTensor) -> "FSDPParam | None":
    """Look for FSDP2's record of a sharded parameter in every unit of the process."""
    if not isinstance(x, nn.Parameter):
        return None
    units = [module for module in _module_state_mapping if isinstance(module, FSDPModule)]
    for group in _param_groups_of(units):
        for parameter in group.fsdp_params:
            if parameter.sharded_param is x:
                return parameter
    return None


# Units


def is_fsdp_code(function: Callable) -> bool:
    """Whether FSDP2 defines this function, such as a hook."""
    return defining_module(function).startswith("torch.distributed.fsdp")


def fsdp_units(model: nn.Module) -> list[Any]:
    """Return the model's units. A root that has run already lists them, which saves a walk over the model."""
    if isinstance(model, FSDPModule):
        state = model._get_fsdp_state()
        if state._is_root:
            return [module for unit_state in state._state_ctx.all_states for module in unit_state._modules]
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _param_groups_of(units: Iterable[FSDPModule]) -> list["FSDPParamGroup"]:
    groups = (unit._get_fsdp_state()._fsdp_param_group for unit in units)
    return list(dict.fromkeys(group for group in groups if group is not None))


def _param_groups(model: nn.Module) -> list["FSDPParamGroup"]:
    return _param_groups_of(fsdp_units(model))


def _fsdp_params(model: nn.Module) -> list["FSDPParam"]:
    return [parameter for group in _param_groups(model) for parameter in group.fsdp_params]


def weight_shards(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Map each `(module, attribute name)` to its sharded parameter, even while the attribute holds the gathered one."""
    shards: dict[tuple[nn.Module, str], Tensor] = {}
    for parameter in _fsdp_params(model):
        info = parameter._module_info
        shards[info.module, info.param_name] = parameter.sharded_param
        for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
            shards[module, name] = parameter.sharded_param
    return shards


def fully_shard_wrapped(around: Callable[..., None]) -> AbstractContextManager:
    """Return a context in which other code's calls of `fully_shard` become `around(shard, modules, **options)`.

    `shard(modules, **options)` makes one unit of a list of modules.
    """
    stock_fully_shard = torch.distributed.fsdp.fully_shard

    def shard(modules: list[nn.Module], **options: Any) -> None:
        stock_fully_shard(modules if len(modules) > 1 else modules[0], **options)

    def fully_shard(target: nn.Module | list[nn.Module], **options: Any) -> nn.Module | list[nn.Module]:
        around(shard, target if isinstance(target, list) else [target], **options)
        return target

    return patched(torch.distributed.fsdp, "fully_shard", fully_shard)


def gather_as_plain_tensors(unit: nn.Module) -> None:
    """Make a new unit gather each weight that was a `DTensor` as a plain tensor: this rank's part of it.

    Its modules, and the fused forms of them, then compute as if they were smaller. The shards stay `DTensor`s.
    """
    for group in _param_groups_of([unit] if isinstance(unit, FSDPModule) else []):
        for parameter in group.fsdp_params:
            vars(parameter).update(is_dtensor=False, _unsharded_dtensor_spec=None)


def class_unsharded(module: nn.Module) -> type[Any]:
    """Return the class that a module had before `fully_shard`, which gives each unit a subclass."""
    return type(module).__bases__[1] if isinstance(module, FSDPModule) else type(module)


@contextmanager
def original_classes(model: nn.Module) -> Iterator[None]:
    """Give each unit its original class back for a while.

    transformers takes FSDP2's subclass for custom code, and would save its weights under different names.
    """
    sharded_classes = {module: type(module) for module in model.modules() if isinstance(module, FSDPModule)}
    for unit in sharded_classes:
        unit.__class__ = class_unsharded(unit)
    try:
        yield
    finally:
        for unit, sharded_class in sharded_classes.items():
            unit.__class__ = sharded_class


def gather_for_good(model: nn.Module, gather_device: torch.device, final_device: torch.device) -> None:
    """Replace each sharded weight by a full one, which is gathered on one device and then moved to the other."""
    for parameter in _fsdp_params(model):
        shard: Any = parameter.sharded_param
        full = shard.detach().to(gather_device).full_tensor().to(final_device)
        parameter._setattr_on_modules(nn.Parameter(full, shard.requires_grad))


def remove_fsdp(model: nn.Module) -> None:
    """Undo `fully_shard`, but leave the modules the weights that they have."""
    for parameter in _fsdp_params(model):
        parameter._post_load_hook_handle.remove()
    for module in list(model.modules()):
        _remove_fsdp_hooks(module)
        for name in (STATE_KEY, REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params"):
            vars(module).pop(name, None)
        _module_state_mapping.pop(module, None)
        module.__class__ = class_unsharded(module)


def _remove_fsdp_hooks(module: nn.Module) -> None:
    for hooks in (*forward_hooks(module).values(), module._state_dict_pre_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            function = vars(hook).get("hook", hook)  # torch wraps the hooks of `load_state_dict`
            if is_fsdp_code(function):
                del hooks[key]


# The forward pass


def in_fsdp_forward(root: FSDPModule) -> bool:
    """Whether a call of the root has begun and not ended."""
    return root._get_fsdp_state()._state_ctx.iter_forward_root is not None


@contextmanager
def fsdp_pre_forward_wrapped(unit: nn.Module, around: Callable[..., tuple[tuple, dict]]) -> Iterator[None]:
    """Call `around(hook, module, args, kwargs)` in place of the hook with which FSDP2 prepares a unit's call."""
    stock_hooks = {key: hook for key, hook in unit._forward_pre_hooks.items() if is_fsdp_code(hook)}

    def wrap(hook: Callable) -> Callable:
        return wraps(hook)(lambda *args: around(hook, *args))

    unit._forward_pre_hooks.update({key: wrap(hook) for key, hook in stock_hooks.items()})
    try:
        yield
    finally:
        unit._forward_pre_hooks.update(stock_hooks)


@contextmanager
def all_units_gathered(root: nn.Module) -> Iterator[None]:
    """Keep every weight gathered, so that any one rank can run the model on its own."""
    assert isinstance(root, FSDPModule)
    root._get_fsdp_state()._lazy_init()
    units = [module for module in root.modules() if isinstance(module, FSDPModule)]
    with ExitStack() as stack:
        for unit in units:
            unit.unshard()
            stack.callback(unit.reshard)
        for group in _param_groups(root):
            for name in ("reshard", "_record_post_forward"):
                stack.enter_context(patched(group, name, lambda: None))
        yield


@contextmanager
def gathered_until_backward(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Keep forward passes in this block from resharding these modules' units. FSDP2's own setter cannot be undone."""
    with ExitStack() as stack:
        for module in modules:
            for group in _param_groups(module):
                stack.enter_context(patched(group, "post_forward_mesh_info", None))
        yield


@contextmanager
def gathered_bit_for_bit(model: nn.Module, modules: Container[nn.Module]) -> Iterator[None]:
    """Make FSDP2 gather the weights of `modules` without changing a bit.

    On a GPU it fills the all-gather's buffer by way of fp32, which turns every NaN into the same one.
    """

    def copy_each(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)

    def unshard(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with patched(torch, "_foreach_copy_", copy_each):
            stock(*args, **kwargs)

    with ExitStack() as stack:
        for group in _param_groups(model):
            if any(parameter._module_info.module in modules for parameter in group.fsdp_params):
                stack.enter_context(patched(group, "unshard", partial(unshard, group.unshard)))
        yield


def recover_fsdp(model: nn.Module) -> None:
    """Forget the pass that an exception left unfinished, so that the model can be called again."""
    if not (isinstance(model, FSDPModule) and model._get_fsdp_state()._is_root):
        return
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
    """Restore the gradients after the block. Torch 2.16's reset also drops those of earlier micro-batches."""
    grads = {}
    for parameter in _fsdp_params(model):
        for name in ("sharded_param", "_unsharded_param"):
            weight = getattr(parameter, name, None)
            if weight is not None and weight.grad is not None:
                grads[weight] = weight.grad
    yield
    for weight, grad in grads.items():
        weight.grad = grad.to(weight.grad_dtype or grad.dtype)


# Gradients


@contextmanager
def freezing_followed(model: nn.Module) -> Iterator[None]:
    """Let `requires_grad` change at any time, as PEFT's `disable_adapter()` changes it.

    FSDP2 forgets a change to gathered weights, and takes the gradients' dtype from what is trainable in its first call.
    """

    def copy_requires_grad_to_shards(group: "FSDPParamGroup") -> None:
        if not group.is_unsharded:
            return
        for parameter in group.fsdp_params:
            if parameter.sharded_param.requires_grad != parameter.unsharded_param.requires_grad:
                parameter.sharded_param.requires_grad_(parameter.unsharded_param.requires_grad)

    def to_sharded(group: "FSDPParamGroup", stock: Callable[[], None]) -> None:
        copy_requires_grad_to_shards(group)
        stock()

    def post_backward(group: "FSDPParamGroup", stock: Callable[..., None], *args: Any) -> None:
        if hasattr(group, "_orig_dtype") and group._orig_dtype is None:  # torch 2.16 has a dtype for each weight
            copy_requires_grad_to_shards(group)
            group._init_mp_dtypes()
        stock(*args)

    with ExitStack() as stack:
        for group in _param_groups(model):
            stack.enter_context(patched(group, "_to_sharded", partial(to_sharded, group, group._to_sharded)))
            stack.enter_context(patched(group, "post_backward", partial(post_backward, group, group.post_backward)))
        yield


def before_gradient_reduction(unit: FSDPModule, hook: Callable[[dict[Tensor, Tensor]], None]) -> AbstractContextManager:
    """Return a context in which `hook` is called just before FSDP2 reduces the unit's gradients.

    The hook gets a dict from each trainable gathered weight to its sharded parameter.
    """

    def run_hook(group: "FSDPParamGroup") -> None:
        shards: dict[Tensor, Tensor] = {}
        for parameter in group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            if gathered is not None and gathered.requires_grad:
                shards[gathered] = parameter.sharded_param
        hook(shards)

    return _before_post_backward(unit, run_hook)


def before_last_reduction(unit: FSDPModule, hook: Callable[[Tensor, Tensor], None]) -> AbstractContextManager:
    """Return a context in which `hook(shard, gradient)` may change each gradient in place before FSDP2 reduces it.

    It is not called for a micro-batch that only accumulates, so it sees each term of a gradient once.
    """

    def run_hook(group: "FSDPParamGroup") -> None:
        for parameter in group.fsdp_params if group.reduce_grads else ():
            if hasattr(parameter, "_unsharded_param"):
                # In torch 2.16, these are one tensor.
                terms = {id(x): x for x in (parameter._unsharded_param.grad, parameter.unsharded_accumulated_grad)}
                for term in filter(torch.is_tensor, terms.values()):
                    hook(parameter.sharded_param, term)

    return _before_post_backward(unit, run_hook)


def _before_post_backward(unit: FSDPModule, hook: Callable[["FSDPParamGroup"], None]) -> AbstractContextManager:
    """Return a context in which `hook` gets the unit's parameters, if it has any, just as its backward has ended."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return nullcontext()
    stock_post_backward = group.post_backward

    def post_backward(*args: Any) -> None:
        hook(group)
        stock_post_backward(*args)

    return patched(group, "post_backward", post_backward)


def discard_unreduced_gradients(model: nn.Module, only: Container[Tensor] | None = None) -> None:
    """Drop the gradients that FSDP2 has accumulated and not yet reduced: all, or `only` those of some parameters."""
    for parameter in _fsdp_params(model):
        if only is not None and parameter.sharded_param not in only:
            continue
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
        if parameter.unsharded_accumulated_grad is not None:  # in torch 2.16, this is another name for the above
            parameter.unsharded_accumulated_grad = None
