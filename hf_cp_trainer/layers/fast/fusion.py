"""Fusing a few small operations into one kernel, with `torch.compile`.

A function is compiled once for all lengths. Its caller names the token axis of each argument that holds tokens, as
`vmap`'s `in_dims` would. That axis and the first, which counts the sequences, are symbolic. All else is a constant.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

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
from hf_cp_trainer.layers.fast.guards import are_plain_tensors

T = TypeVar("T")
# The token axis of each of a call's first tensors. `None` stands for one that has sequences, but no axis of tokens.
TokenAxes = Sequence[int | None]


def maybe_fused(context: ShardContext, function: Callable[..., T], token_axes: TokenAxes, *args: object) -> T:
    """Call the function through `run_fused` if the context fuses, and otherwise directly."""
    return run_fused(function, token_axes, *args) if context.fuses else function(*args)


def run_fused(function: Callable[..., T], token_axes: TokenAxes, /, *args: Any, **kwargs: Any) -> T:
    """Call a function as one compiled kernel that saves only its inputs. Backward runs it again.

    The function must draw no random numbers. If its first argument is a module, that module's own parameters are
    inputs too, and get gradients. With any tensor subclass among the inputs, the function is called directly.
    """
    module_parameters = dict(args[0].named_parameters(recurse=False)) if isinstance(args[0], nn.Module) else {}
    leaves, structure = tree_flatten((args, kwargs, module_parameters))
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    if not are_plain_tensors(*tensors.values()):
        return function(*args, **kwargs)
    # `run` lives until backward, so it must not refer to the tensors, which a checkpoint would free.
    tensor_indices = list(tensors)
    constants = [None if i in tensors else leaf for i, leaf in enumerate(leaves)]

    def run(*values: Tensor) -> T:
        by_index = dict(zip(tensor_indices, values, strict=True))
        args, kwargs, module_parameters = structure.unflatten([by_index.get(i, x) for i, x in enumerate(constants)])
        with parameters_replaced(args[0], module_parameters):
            return _call_compiled(function, token_axes, *args, **kwargs)

    return _Recomputed.apply(run, *tensors.values())


def compiled_for_all_lengths(function: Callable[..., T], token_axes: TokenAxes) -> Callable[..., T]:
    """Return the compiled function. Unlike `run_fused`, it saves for backward whatever the compiler chooses."""
    return partial(_call_compiled, function, token_axes)


@cache
def compiled(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """Return `torch.compile(function)`. Where compiling fails, the function runs uncompiled, with torch's warning."""
    return with_fusion_settings(torch.compile(function, dynamic=dynamic))


def _call_compiled(function: Callable[..., T], token_axes: TokenAxes, /, *args: Any, **kwargs: Any) -> T:
    """Mark the axes that are to be symbolic, and call the compiled function."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    constant_strides: list[tuple[int, int]] = []
    for number, (x, token_axis) in enumerate(zip(tensors, token_axes, strict=False)):
        mark_dynamic(x, 0)
        if token_axis is None:
            continue
        if x.shape[token_axis] <= 1:  # the compiler would make a kernel for this size alone
            return function(*args, **kwargs)
        mark_dynamic(x, token_axis)
        constant_strides += [(number, axis) for axis in _axes_with_constant_stride(x, token_axis)]
    return compiled(_call_with_constant_strides, dynamic=False)(function, tuple(constant_strides), *args, **kwargs)


def _axes_with_constant_stride(x: Tensor, token_axis: int) -> list[int]:
    """Return the axes whose strides do not depend on the length: the token axis, and those within it in memory."""
    sizes = x.shape
    strides = x.stride()
    return [axis for axis in range(x.ndim) if sizes[axis] > 1 and strides[axis] <= strides[token_axis]]


def _call_with_constant_strides(
    function: Callable[..., T], constant_strides: Sequence[tuple[int, int]], /, *args: Any, **kwargs: Any
) -> T:
    """Tell the compiler which strides are constants, and call the function.

    It would otherwise treat the strides of a slice as unknown, and read that slice unaligned.
    `constant_strides` has pairs of a tensor's number among the arguments and one of its axes.
    """
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    for number, axis in constant_strides:
        guard_scalar(tensors[number].stride(axis))
    return function(*args, **kwargs)


class _Recomputed(torch.autograd.Function):
    """Computes `run(*tensors)`, saves only the tensors, and runs it again in backward.

    So what is saved does not depend on the compiled graph, which may change before a checkpoint recomputes it.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx: Any, run: Callable[..., T], *tensors: Tensor) -> T:
        ctx.run = run
        ctx.save_for_backward(*tensors)
        return run(*(x.detach() for x in tensors))

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[1:]
        inputs = [x.detach().requires_grad_(needs) for x, needs in zip(ctx.saved_tensors, needs_grad, strict=True)]
        with torch.enable_grad():
            pairs = [(x, grad) for x, grad in zip(tree_leaves(ctx.run(*inputs)), grads, strict=True) if x.requires_grad]
        outputs, output_grads = zip(*pairs, strict=True)
        leaves = [x for x in inputs if x.requires_grad]
        input_grads = iter(torch.autograd.grad(outputs, leaves, output_grads, allow_unused=True))
        return None, *(next(input_grads) if needs else None for needs in needs_grad)
