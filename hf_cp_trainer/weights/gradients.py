"""Keeping the ranks' gradients complete, and clearing those that FSDP2 holds back."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.fsdp import before_gradient_reduction, discard_unreduced_gradients
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import gradient_hooks
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.weights.usable import reshard


@contextmanager
def gradients_completed(model: nn.Module, world: Group) -> Iterator[None]:
    with ExitStack() as stack:
        for unit in model.modules():
            has_optional_parts = unit is model or any(isinstance(part, nn.ModuleList) for part in unit.modules())
            if isinstance(unit, FSDPModule) and has_optional_parts:  # towers, or a list of experts
                stack.enter_context(before_gradient_reduction(unit, partial(_complete_gradients, world)))
        yield


@contextmanager
def gradient_hooks_run(model: nn.Module, world: Group) -> Iterator[None]:
    """Autograd sees only the gathered weights, so the hooks on their shards would never run."""

    def run(shards: Mapping[Tensor, Tensor]) -> None:
        for weight, shard in shards.items():
            if weight.grad is not None and (hooks := gradient_hooks(shard)):
                grad = world.all_reduce(weight.grad.to(shard.dtype)) / world.size
                for hook in hooks.values():
                    grad = grad if (changed := hook(grad)) is None else changed
                weight.grad.copy_(grad)

    with ExitStack() as stack:
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                stack.enter_context(before_gradient_reduction(unit, run))
        yield


def average_gradients(model: nn.Module, cp: Group) -> None:
    """Do FSDP2's work for a model that is not sharded yet, such as one that no optimizer has met."""
    if cp.size > 1 and not is_sharded(model):
        _complete_gradients(cp, parameters := trainable(model))
        for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
            grad.copy_(cp.all_reduce(grad) / cp.size)


def _complete_gradients(world: Group, parameters: Collection[Tensor]) -> None:
    """Give a zero gradient to each parameter that has one only on other ranks. One with none anywhere keeps none."""
    if not parameters:
        return
    missing = [parameter.grad is None for parameter in parameters]
    missing_everywhere = world.all_reduce_min_async(missing)
    if any(missing):
        for parameter, is_unused in zip(parameters, missing_everywhere(), strict=True):
            if parameter.grad is None and not is_unused:
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def zero_grad_clearing_all(model: nn.Module) -> AbstractContextManager:
    """Until an accumulation ends, its gradients lie in FSDP2's own buffers, where `zero_grad` would leave them."""
    zero_grad = model.zero_grad

    def clear(set_to_none: bool = True) -> None:
        reshard(model)
        discard_unreduced_gradients(model)
        zero_grad(set_to_none)

    return patched(model, "zero_grad", clear)
