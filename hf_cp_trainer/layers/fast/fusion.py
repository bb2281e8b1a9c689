"""Fusing a few small operations into one kernel, with `torch.compile`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from hf_cp_trainer.compat.torch import fusion_compile_settings, parameters_replaced, tree_flatten, tree_leaves
from hf_cp_trainer.layers.context import ShardContext


def fused(context: ShardContext, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`run_fused` if the context fuses, and else a plain call."""
    return run_fused(function, *args, **kwargs) if context.fuses else function(*args, **kwargs)


def run_fused(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that draws no random numbers. It is compiled, and saves only its inputs.

    A module that is its first argument gets the gradients of its own parameters.
    """
    own = dict(args[0].named_parameters(recurse=False)) if isinstance(args[0], nn.Module) else {}
    leaves, structure = tree_flatten((args, kwargs, own))
    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    if any(type(x) not in (Tensor, nn.Parameter) for x in tensors.values()):
        return function(*args, **kwargs)
    places, constants = list(tensors), [None if i in tensors else x for i, x in enumerate(leaves)]

    def run(*values: Tensor) -> Any:
        given = dict(zip(places, values, strict=True))
        args, kwargs, own = structure.unflatten([given.get(i, x) for i, x in enumerate(constants)])
        with parameters_replaced(args[0], own):
            return compiled(function)(*args, **kwargs)

    return _Recomputed.apply(run, *tensors.values())


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs uncompiled, with torch's warning, where that fails."""
    return fusion_compile_settings()(torch.compile(function))


class _Recomputed(torch.autograd.Function):
    """What it saves does not depend on the compiled graph, which may change before a checkpoint recomputes it."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx: Any, run: Callable[..., Any], *tensors: Tensor) -> Any:
        ctx.run = run
        ctx.save_for_backward(*tensors)
        return run(*(x.detach() for x in tensors))

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        needs = ctx.needs_input_grad[1:]
        inputs = [x.detach().requires_grad_(need) for x, need in zip(ctx.saved_tensors, needs, strict=True)]
        with torch.enable_grad():
            pairs = [(x, grad) for x, grad in zip(tree_leaves(ctx.run(*inputs)), grads, strict=True) if x.requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], seeds, allow_unused=True))
        return None, *(next(found) if need else None for need in needs)
