"""Gradients under FSDP2: filling in missing ones, running the hooks on them, and clearing the unreduced ones."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hf_cp_trainer.compat.fsdp import before_gradient_reduction, before_last_reduction, discard_unreduced_gradients
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import gradient_hooks
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Axis, is_sharded
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.parallel.experts import may_skip_experts
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.weights.usable import reshard


@contextmanager
def gradients_completed(model: nn.Module, world: Group) -> Iterator[None]:
    """Make the ranks agree on which parameters have gradients, before FSDP2 reduces them.

    Only units with parts that a batch may leave unused need that: the root, with its towers, and layers with a
    list of experts or several sets of them.
    """
    with ExitStack() as stack:
        for unit in model.modules():
            has_optional_parts = unit is model or any(isinstance(part, nn.ModuleList) for part in unit.modules())
            if isinstance(unit, FSDPModule) and (has_optional_parts or may_skip_experts(unit)):
                stack.enter_context(before_gradient_reduction(unit, partial(_fill_missing_gradients, world)))
        yield


@contextmanager
def gradient_hooks_run(model: nn.Module, world: Group) -> Iterator[None]:
    """Run the hooks that were registered on sharded parameters, on their full gradients averaged over the ranks.

    Autograd sees only the gathered weights, so those hooks would otherwise never run.
    """

    def run_hooks(shards: Mapping[Tensor, Tensor]) -> None:
        for weight, shard in shards.items():
            hooks = gradient_hooks(shard)
            if weight.grad is None or not hooks:
                continue
            if weight.shape != shard.shape:
                raise UnsupportedError(
                    "A weight that `tp_size` or `ep_size` splits has a hook on its gradient, and no rank has all of "
                    "that. Remove the hook, and read `.grad` before the optimizer's step."
                )
            grad = world.all_reduce(weight.grad.to(shard.dtype)) / world.size
            for hook in hooks.values():
                replacement = hook(grad)
                if replacement is not None:
                    grad = replacement
            weight.grad.copy_(grad)

    with ExitStack() as stack:
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                stack.enter_context(before_gradient_reduction(unit, run_hooks))
        yield


@contextmanager
def averaged_over_axis(model: nn.Module, axis: Axis | None) -> Iterator[None]:
    """Complete the average over all ranks, for the units that FSDP2 shards and averages only over `axis.fsdp_mesh`."""
    assert axis is not None
    group = axis.group

    def average(shard: Tensor, gradient: Tensor) -> None:
        assert isinstance(shard, DTensor)
        if axis.name in (shard.device_mesh.mesh_dim_names or ()):  # only this rank of the group has that part
            gradient /= group.size
        elif shard.device_mesh == axis.fsdp_mesh:
            gradient.copy_(group.all_reduce(gradient.to(shard.dtype)) / group.size)

    with ExitStack() as stack:
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                stack.enter_context(before_last_reduction(unit, average))
        yield


def average_gradients(model: nn.Module, cp: Group) -> None:
    """Average the gradients over a CP group, as FSDP2 would, if the model is not sharded yet."""
    if cp.size == 1 or is_sharded(model):
        return
    parameters = trainable(model)
    _fill_missing_gradients(cp, parameters)
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.copy_(cp.all_reduce(parameter.grad) / cp.size)


def _fill_missing_gradients(world: Group, parameters: Collection[Tensor]) -> None:
    """Give a zero gradient to each parameter that has one only on other ranks. One with none anywhere keeps none."""
    if not parameters:
        return
    missing = [parameter.grad is None for parameter in parameters]
    wait_for_missing_everywhere = world.all_reduce_min_async(missing)
    if any(missing):
        for parameter, is_unused in zip(parameters, wait_for_missing_everywhere(), strict=True):
            if parameter.grad is None and not is_unused:
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def zero_grad_clearing_all(model: nn.Module) -> AbstractContextManager:
    """Return a context in which `model.zero_grad` also clears an unfinished accumulation, which FSDP2 holds."""
    stock_zero_grad = model.zero_grad

    def zero_grad(set_to_none: bool = True) -> None:
        reshard(model)
        discard_unreduced_gradients(model)
        stock_zero_grad(set_to_none)

    return patched(model, "zero_grad", zero_grad)
