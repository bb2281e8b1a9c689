"""Fusing a few small operations into one kernel, with `torch.compile`.

A function is compiled once for all lengths. Its caller names the token axis of each argument that holds tokens, as
`vmap`'s `in_dims` would. That axis and the first, which counts the sequences, are symbolic. All else is a constant.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hf_cp_trainer.compat.torch import (
    mark_dynamic,
    parameters_replaced,
    tree_flatten,
    tree_leaves,
    with_fusion_settings,
)
from hf_cp_trainer.layers.context import ShardContext

# An entry for each of a call's first tensors. `None` stands for one that has an axis of sequences, but none of tokens.
TokenAxes = Sequence[int | None]


def fused(context: ShardContext, function: Callable[..., Any], token_axes: TokenAxes, *args: Any) -> Any:
    """Call `run_fused` if the context fuses, and otherwise the function itself."""
    return run_fused(function, token_axes, *args) if context.fuses else function(*args)


def run_fused(function: Callable[..., Any], token_axes: TokenAxes, /, *args: Any, **kwargs: Any) -> Any:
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
            return _call_compiled(function, token_axes, *args, **kwargs)

    return _Recomputed.apply(run, *tensors.values())


def compiled_for_all_lengths(function: Callable[..., Any], token_axes: TokenAxes) -> Callable[..., Any]:
    """Return the compiled function, which saves for backward whatever the compiler chooses."""
    return partial(_call_compiled, function, token_axes)


@cache
def compiled(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """`torch.compile`. Where that fails, the function runs uncompiled, with torch's warning."""
    return with_fusion_settings(torch.compile(function, dynamic=dynamic))


def _call_compiled(function: Callable[..., Any], token_axes: TokenAxes, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    inner_axes: list[tuple[int, int]] = []
    for number, (x, token_axis) in enumerate(zip(tensors, token_axes, strict=False)):
        mark_dynamic(x, 0)
        if token_axis is None:
            continue
        if x.shape[token_axis] <= 1:  # the compiler would make a kernel for this size alone
            return function(*args, **kwargs)
        mark_dynamic(x, token_axis)
        inner_axes += [(number, axis) for axis in _inner_axes(x, token_axis)]
    return compiled(_with_constant_strides, dynamic=False)(function, tuple(inner_axes), *args, **kwargs)


def _inner_axes(x: Tensor, token_axis: int) -> list[int]:
    """Return the axes whose strides do not depend on the length: the token axis, and those within it in memory."""
    sizes = x.shape
    strides = x.stride()
    return [axis for axis in range(x.ndim) if sizes[axis] > 1 and strides[axis] <= strides[token_axis]]


def _with_constant_strides(
    function: Callable[..., Any], inner_axes: Sequence[tuple[int, int]], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` under the compiler, which would take a slice's strides for unknown, and so read it unaligned."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    for number, axis in inner_axes:
        guard_scalar(tensors[number].stride(axis))
    return function(*args, **kwargs)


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
