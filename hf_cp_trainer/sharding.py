"""Preparing a model for FSDP2 so that no batch can make the ranks disagree about collectives.

FSDP2 gathers a unit's weights over all ranks when the unit is called, and reduces whichever gradients exist. A tower
that only some replicas call would hang it. So towers belong to the root unit, which every rank enters exactly once, and
the ranks agree on which of the root's parameters have gradients.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from . import upstream
from .anatomy import Anatomy
from .chunks import trainable
from .collectives import Group
from .errors import UnsupportedError
from .merge import HOOK
from .mesh import is_sharded

_PREPARED: WeakSet[nn.Module] = WeakSet()


@contextmanager
def safe_units(anatomy: Anatomy, world: Group, head_is_called: bool) -> Iterator[None]:
    """Wrap Accelerate's `prepare`. `head_is_called` is false if a custom loss might read the head's weight instead."""
    if any(isinstance(module, FSDPModule) for module in anatomy.chain):
        raise UnsupportedError(
            "An earlier trainer has sharded this model, and it was wrapped afterwards. Add adapters before the first "
            "`evaluate` or `train`, or load the model again."
        )
    ends = {anatomy.head if head_is_called else None, None if anatomy.towers() else anatomy.embedding}
    if anatomy.custom or any(hasattr(module, HOOK) for module in anatomy.chain):  # might read their weights
        ends = set()
    shared = _sharing_weights(anatomy.model)

    def allowed(module: nn.Module) -> bool:
        if module is anatomy.model:
            return True
        in_layers = module is not anatomy.layers and module in anatomy.layers.modules()
        return (in_layers or module in ends) and shared.isdisjoint(module.modules())

    with upstream.only_fsdp_units(allowed):
        yield
    for name, parameter in anatomy.model.named_parameters():
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            raise UnsupportedError(
                f"FSDP2 did not shard `{name}`, so each rank would have only a part of its gradient. Freeze it, or "
                "take it out of `ignored_modules`."
            )
    _PREPARED.add(anatomy.model)
    if hasattr(anatomy.model, "generate"):  # `Trainer` does this only when it trains
        register_fsdp_forward_method(anatomy.model, "generate")
    upstream.preserve_checkpoint_rng(anatomy.model)
    for unit in anatomy.model.modules():
        has_optional_parts = unit is anatomy.model or any(isinstance(part, nn.ModuleList) for part in unit.modules())
        if isinstance(unit, FSDPModule) and has_optional_parts:  # towers, or a list of experts
            upstream.before_gradient_reduction(unit, partial(_complete_gradients, world))


@contextmanager
def optimizer_following(optimizer: torch.optim.Optimizer, model: nn.Module) -> Iterator[None]:
    """Sharding replaces the parameters. Give the new ones to an optimizer that was built before."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    yield
    sharded = {upstream.plain_name(name): parameter for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        group["params"] = [sharded[names[p]] if p in names else p for p in group["params"]]


def _sharing_weights(model: nn.Module) -> set[nn.Module]:
    """The modules that have a tied weight. It can be in only one unit, so they stay in the root."""
    owned = [(m, p) for _, m in model.named_modules(remove_duplicate=False) for p in m.parameters(recurse=False)]
    uses = Counter(id(parameter) for _, parameter in owned)
    return {module for module, parameter in owned if uses[id(parameter)] > 1}


def check_same_media(anatomy: Anatomy, world: Group, batch: Mapping[str, Any]) -> None:
    """For a model that was sharded by other code, which may have made towers into units that every rank must call."""
    modules = [] if anatomy.model in _PREPARED else [m for tower in anatomy.towers().values() for m in tower.modules()]
    learning = isinstance(anatomy.model, FSDPModule) and any(p.requires_grad for m in modules for p in m.parameters())
    if (learning and anatomy.model.training) or any(isinstance(module, FSDPModule) for module in modules):
        media = sorted(
            key for key, x in batch.items() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1
        )
        if len(set(world.gather_ints(zlib.crc32(repr(media).encode())))) > 1:
            raise UnsupportedError(
                f"The replicas' batches hold different kinds of media (here: {media or 'none'}), which hangs a model "
                "that was sharded as it loaded. Load it without `distributed_config`, or give all batches the same."
            )


def start_alike(model: nn.Module, world: Group) -> None:
    """Give every rank the first one's trainable weights and buffers. They are drawn before the seed is set."""
    buffers = [x for x in model.buffers() if x.is_floating_point() and x.is_contiguous()]
    parameters = [p for p in (*trainable(model), *buffers) if not isinstance(p, DTensor)]
    if world.least([not any(parameter.is_meta for parameter in parameters)])[0]:
        for parameter in parameters:
            parameter.data.copy_(world.broadcast(parameter.data))


def average_gradients(model: nn.Module, cp: Group) -> None:
    """Do FSDP2's work for a model that is not sharded yet, as when `training_step` is called before `train`."""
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
