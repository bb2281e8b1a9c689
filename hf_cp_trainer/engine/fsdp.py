"""Preparing a model for FSDP2 so that no batch can make the ranks disagree about collectives.

FSDP2 gathers a unit's weights over all ranks when the unit is called, and reduces whichever gradients exist. A tower
that only some replicas call would hang it. So towers belong to the root unit, which every rank enters exactly once, and
the ranks agree on which of the root's parameters have gradients.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from hf_cp_trainer.compat.fsdp import before_gradient_reduction, in_fsdp_forward, is_fsdp_code, only_fsdp_units
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, forward_hooks, hooks_filtered, plain_name
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.loss.scale import COUNT
from hf_cp_trainer.media.merge import has_merge_hook
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.sequence.batch import Inputs

_CHANGES = "_cp_fsdp_changes"


@contextmanager
def safe_units(parts: ModelParts, head_is_called: bool) -> Iterator[None]:
    """Wrap the code that calls `fully_shard`. `head_is_called` is false if a loss might read the head's weight."""
    if any(isinstance(module, FSDPModule) for module in parts.chain):
        raise UnsupportedError(
            "An earlier trainer has sharded this model, and it was wrapped afterwards. Add adapters before the first "
            "`evaluate` or `train`, or load the model again."
        )
    ends = {parts.head if head_is_called else None, None if parts.towers() else parts.embedding}
    if parts.custom or any(map(has_merge_hook, parts.chain)):  # might read their weights
        ends = set()
    shared = _sharing_weights(parts.model)

    def allowed(module: nn.Module) -> bool:
        if module is parts.model:
            return True
        in_layers = module is not parts.layers and module in parts.layers.modules()
        return (in_layers or module in ends) and shared.isdisjoint(module.modules())

    with only_fsdp_units(allowed):
        yield
    for name, parameter in parts.model.named_parameters():
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            raise UnsupportedError(
                f"FSDP2 did not shard `{name}`, so each rank would have only a part of its gradient. Freeze it, or "
                "take it out of `ignored_modules`."
            )


def keep_until_unsharded(model: nn.Module, changes: AbstractContextManager) -> None:
    """Enter `changes` for as long as FSDP2 holds the model's weights, which may outlast the engine."""
    vars(model).setdefault(_CHANGES, ExitStack()).enter_context(changes)


@contextmanager
def gradients_completed(model: nn.Module, world: Group) -> Iterator[None]:
    with ExitStack() as stack:
        for unit in model.modules():
            has_optional_parts = unit is model or any(isinstance(part, nn.ModuleList) for part in unit.modules())
            if isinstance(unit, FSDPModule) and has_optional_parts:  # towers, or a list of experts
                stack.enter_context(before_gradient_reduction(unit, partial(_complete_gradients, world)))
        yield


@contextmanager
def fsdp_method(root: nn.Module, name: str) -> Iterator[None]:
    with patched(root, name, getattr(root, name)):
        register_fsdp_forward_method(root, name)
        yield


def inside_root(root: nn.Module, module: nn.Module, run: Callable[[], Any]) -> Any:
    """Run `module`'s work. FSDP2 must see every call begin at the root, which also holds the towers' weights."""
    if module is root or not isinstance(root, FSDPModule) or in_fsdp_forward(root):
        return run()
    with patched(root, "forward", run), hooks_filtered(root, forward_hooks(root), is_fsdp_code):
        return call_with_hooks(root)


@contextmanager
def optimizer_following(optimizer: torch.optim.Optimizer, model: nn.Module) -> Iterator[None]:
    """Sharding replaces the parameters. Give the new ones to an optimizer that was built before."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    yield
    sharded = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        group["params"] = [sharded[names[p]] if p in names else p for p in group["params"]]


def _sharing_weights(model: nn.Module) -> set[nn.Module]:
    """The modules that have a tied weight. It can be in only one unit, so they stay in the root."""
    owned = [(m, p) for _, m in model.named_modules(remove_duplicate=False) for p in m.parameters(recurse=False)]
    uses = Counter(id(parameter) for _, parameter in owned)
    return {module for module, parameter in owned if uses[id(parameter)] > 1}


def check_same_media(parts: ModelParts, world: Group, batch: Mapping[str, Any]) -> None:
    """For a model that was sharded by other code, which may have made towers into units that every rank must call."""
    modules = [] if _CHANGES in vars(parts.model) else parts.tower_modules()
    learning = isinstance(parts.model, FSDPModule) and any(p.requires_grad for m in modules for p in m.parameters())
    if (learning and parts.model.training) or any(isinstance(module, FSDPModule) for module in modules):
        media = sorted(
            key for key, x in batch.items() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1
        )
        if not world.all_equal(zlib.crc32(repr(media).encode())):
            raise UnsupportedError(
                f"The replicas' batches hold different kinds of media (here: {media or 'none'}), which hangs a model "
                "that was sharded as it loaded. Load it without `distributed_config`, or give all batches the same."
            )


def start_alike(model: nn.Module, world: Group) -> None:
    """Give every rank the first one's trainable weights and buffers. They are drawn before the seed is set."""
    buffers = [x for x in model.buffers() if x.is_floating_point() and x.is_contiguous()]
    parameters = [p for p in (*trainable(model), *buffers) if not isinstance(p, DTensor)]
    if world.all_true(not any(parameter.is_meta for parameter in parameters)):
        for parameter in parameters:
            parameter.data.copy_(world.broadcast(parameter.data))


def average_gradients(model: nn.Module, cp: Group) -> None:
    """Do FSDP2's work for a model that is not sharded yet, such as one that no optimizer has met."""
    if cp.size > 1 and not is_sharded(model):
        _complete_gradients(cp, parameters := trainable(model))
        for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
            grad.copy_(cp.sum(grad) / cp.size)


def _complete_gradients(world: Group, parameters: Sequence[Tensor]) -> None:
    """Give a zero gradient to each parameter that has one only on other ranks. One with none anywhere keeps none."""
    unused = world.least([parameter.grad is None for parameter in parameters]) if parameters else []
    for parameter, nowhere in zip(parameters, unused, strict=True):
        if parameter.grad is None and not nowhere:
            parameter.grad = torch.zeros_like(parameter)


def counts_unrounded(model: nn.Module) -> AbstractContextManager:
    """The replicas' mean count may be a fraction, and FSDP2 would round such a tensor to bf16."""

    def as_number(_: nn.Module, args: tuple, kwargs: Inputs) -> tuple[tuple, Inputs]:
        count = kwargs.get(COUNT)
        is_fraction = isinstance(count, Tensor) and count.is_floating_point()
        return args, kwargs | {COUNT: float(count)} if is_fraction else kwargs  # type: ignore[arg-type]

    return model.register_forward_pre_hook(as_number, prepend=True, with_kwargs=True)
