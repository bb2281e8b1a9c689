"""FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed.fsdp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.python import defining_module, patched


def is_fsdp_code(function: Callable) -> bool:
    return defining_module(function).startswith("torch.distributed.fsdp")


@contextmanager
def only_fsdp_units(allowed: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Make Accelerate skip the FSDP units that are not `allowed`. Their parameters join the enclosing unit."""
    fully_shard = torch.distributed.fsdp.fully_shard

    def filtered(target: Any, **kwargs: Any) -> Any:
        if isinstance(target, list):
            target = [module for module in target if allowed(module)]
            return fully_shard(target, **kwargs) if target else None
        return fully_shard(target, **kwargs) if allowed(target) else target

    with patched(torch.distributed.fsdp, "fully_shard", filtered):
        yield


def in_fsdp_forward(root: FSDPModule) -> bool:
    return root._get_fsdp_state()._state_ctx.iter_forward_root is not None


def recover_fsdp(model: nn.Module) -> None:
    """After an exception, forget the unfinished pass, so that the model can be called again."""
    if isinstance(model, FSDPModule) and model._get_fsdp_state()._is_root:
        if hasattr(model, "reset_iter_state"):
            model.reset_iter_state()
            return
        context = model._get_fsdp_state()._state_ctx
        context.iter_forward_root = None
        for state in context.all_states:
            state._modules_to_run_forward.clear()


def before_gradient_reduction(unit: FSDPModule, hook: Callable[[list[nn.Parameter]], None]) -> AbstractContextManager:
    """Call `hook` with the unit's trainable, unsharded parameters just before FSDP2 reduces their gradients."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return nullcontext()
    reduce = group.post_backward

    def hooked(*args: Any) -> None:
        parameters = [getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params]
        hook([parameter for parameter in parameters if parameter is not None and parameter.requires_grad])
        reduce(*args)

    return patched(group, "post_backward", hooked)


@contextmanager
def checkpoint_rng_preserved(model: nn.Module) -> Iterator[None]:
    """Accelerate's checkpoint wrappers draw new dropout masks when they recompute, which gives wrong gradients."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, CheckpointWrapper):
                preserving = partial(module.checkpoint_fn, preserve_rng_state=True)
                stack.enter_context(patched(module, "checkpoint_fn", preserving))
        yield
