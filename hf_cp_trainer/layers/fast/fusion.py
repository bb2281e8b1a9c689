"""Fusing a few small operations into one kernel, with `torch.compile`.

A function is compiled once for all lengths. Its caller names the token axis of each argument that holds tokens, as
`vmap`'s `in_dims` would. That axis and the first, which counts the sequences, are symbolic. All else is a constant.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hf_cp_trainer.compat.torch import (
    TreeSpec,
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
    """Call a function as one compiled kernel that saves only its inputs. Its backward is another, made from those.

    The function must draw no random numbers. If its first argument is a module, that module's own parameters are
    inputs too, and get gradients. With any tensor subclass among the inputs, the function is called directly.
    """
    module_parameters = dict(args[0].named_parameters(recurse=False)) if isinstance(args[0], nn.Module) else {}
    leaves, structure = tree_flatten((args, kwargs, module_parameters))
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    if not are_plain_tensors(*tensors.values()):
        return function(*args, **kwargs)
    constants = [None if i in tensors else leaf for i, leaf in enumerate(leaves)]
    return _Recomputed.apply(_Call(function, token_axes, structure, constants, list(tensors)), *tensors.values())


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


@dataclass(frozen=True)
class _Call:
    """A call of `run_fused` without its tensors. It lives until backward, and a checkpoint must be able to free those.

    Args:
        function: What is called.
        token_axes: Those of its first tensors.
        structure: How the leaves form the arguments, the keyword arguments and the module's parameters.
        constants: The leaves, with `None` for each tensor.
        tensor_indices: Where the tensors are among the leaves.
    """

    function: Callable[..., object]
    token_axes: TokenAxes
    structure: TreeSpec
    constants: list[object]
    tensor_indices: list[int]

    def run(self, tensors: Sequence[Tensor]) -> object:
        """Return the function's result for these tensors."""
        args, kwargs, module_parameters = self._arguments(tensors)
        with parameters_replaced(args[0], module_parameters):
            return _call_compiled(self.function, self.token_axes, *args, **kwargs)

    def gradients(self, tensors: Sequence[Tensor], output_grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Return the gradients of those tensors that require one. The function's result itself is not computed."""
        args, kwargs, module_parameters = self._arguments(tensors)
        leaves = [x for x in tensors if x.requires_grad]
        token_axes = [*(self._token_axis_of(grad, tensors[0]) for grad in output_grads), *self.token_axes]
        with parameters_replaced(args[0], module_parameters), torch.enable_grad():
            leading = (self.function, len(output_grads), *output_grads)
            return _call_compiled(_gradients, token_axes, *leading, *args, **kwargs, leaves=leaves)

    def _arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple, dict[str, object], dict[str, Tensor]]:
        by_index = dict(zip(self.tensor_indices, tensors, strict=True))
        return self.structure.unflatten([by_index.get(i, x) for i, x in enumerate(self.constants)])

    def _token_axis_of(self, output: Tensor, first_input: Tensor) -> int | None:
        """Return the first axis of an output that is as long as the first input's token axis, if there is one."""
        axis = self.token_axes[0]
        if axis is None or first_input.shape[axis] not in output.shape[min(axis, 1) :]:
            return None
        return output.shape.index(first_input.shape[axis], min(axis, 1))


def _gradients(
    function: Callable[..., object], num_outputs: int, /, *args: Any, leaves: list[Tensor], **kwargs: Any
) -> Sequence[Tensor | None]:
    """Return the gradients of `leaves`. `args` are the gradients of the function's outputs, and then its arguments."""
    outputs = tree_leaves(function(*args[num_outputs:], **kwargs))
    used = [number for number, x in enumerate(outputs) if x.requires_grad]
    return torch.autograd.grad([outputs[i] for i in used], leaves, [args[i] for i in used], allow_unused=True)


def _with_usual_stride(x: Tensor) -> Tensor:
    """Detach `x`. The stride of a first axis of size 1 is arbitrary, and each new one would be compiled for."""
    return (x[0][None] if x.shape[:1] == (1,) else x).detach()


class _Recomputed(torch.autograd.Function):
    """Computes a `_Call` on its tensors, and saves only those.

    So what is saved does not depend on the compiled graph, which may change before a checkpoint recomputes it.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> object:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        return call.run([x.detach() for x in tensors])

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[1:]
        inputs = [x.detach().requires_grad_(needs) for x, needs in zip(ctx.saved_tensors, needs_grad, strict=True)]
        input_grads = iter(ctx.call.gradients(inputs, [_with_usual_stride(grad) for grad in grads]))
        return None, *(next(input_grads) if needs else None for needs in needs_grad)
