"""Operations that treat each token alone. Each adds a node, and one that removes the vocabulary axis evaluates it.

A node's function is torch's own, called on `[tokens, width]` matrices. So recording a call means lining its tensors up
by token, and pointing its `dim` at the last axis. A call that cannot take that form raises `CannotStaySharded`.
"""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import tensor_version, tree_flatten, tree_leaves, tree_map_only, view_base
from hf_cp_trainer.loss.logits.evaluate import evaluate
from hf_cp_trainer.loss.logits.graph import (
    CannotStaySharded,
    Constant,
    Lazy,
    Map,
    Projection,
    Replicated,
    Selection,
    Shard,
    number_tokens,
)
from hf_cp_trainer.model.lazy_tensor import TorchFunction
from hf_cp_trainer.plan.batch import Inputs, check_range

# The elementwise operations that are not among torch's pointwise operators, or have another name there.
ELEMENTWISE = frozenset({
    "clone", "detach", "zeros_like", "ones_like", "empty_like", "full_like", "fill", "zero", "where", "masked_fill",
    "softplus", "log_sigmoid", "logsigmoid", "truediv", "rtruediv", "rdiv", "radd", "rsub", "rmul", "rpow", "divide",
    "multiply", "subtract", "negative", "invert", "and", "or", "xor", "isfinite", "special_entr", "special_xlogy",
})  # fmt: skip
# Those that run along an axis, and keep it.
ALONG_AXIS = frozenset({
    "softmax", "log_softmax", "special_softmax", "special_log_softmax", "cumsum", "logcumsumexp", "normalize",
    "scatter", "scatter_add", "index_fill", "index_select",
})  # fmt: skip
# The reductions that can reduce several axes one after the other.
ASSOCIATIVE = frozenset({"sum", "nansum", "mean", "logsumexp", "amax", "amin", "max", "min", "any", "all"})
REDUCTIONS = ASSOCIATIVE | {
    "argmax", "argmin", "topk", "kthvalue", "median", "gather", "take_along_dim", "std", "var", "norm", "prod",
    "linalg_vector_norm", "count_nonzero", "special_logsumexp",
}  # fmt: skip
CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss"})
PAIRWISE_LOSSES = frozenset({"kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_DIM_IS_THIRD = frozenset({"topk", "kthvalue", "take_along_dim", "norm", "linalg_vector_norm", "normalize"})
_DIM_DEFAULTS_TO_LAST = frozenset({"topk", "kthvalue"})
# An ordinary operand up to this size is copied, so that the loss may change it in place afterwards.
_MAX_COPIED_ELEMENTS = 2**24


# Operations that keep the vocabulary axis


@cache
def is_elementwise(name: str) -> bool:
    """Whether the operation of this name is elementwise, and draws no random numbers."""
    if name in ELEMENTWISE:
        return True
    operator = getattr(torch.ops.aten, name, None)
    if operator is None or not hasattr(operator, "overloads"):
        return False
    tags = {tag for overload in operator.overloads() for tag in getattr(operator, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def elementwise(function: TorchFunction, *args: object, **kwargs: object) -> Lazy:
    """Record an elementwise function of lazy tensors, ordinary tensors and numbers, which broadcast as usual."""
    node, token_shape, axis = _record(function, args, kwargs, broadcasts=True)
    if not isinstance(node.prototype, Tensor) or node.prototype.ndim != 2:
        raise CannotStaySharded
    return Lazy.of(node, token_shape, axis)


def elementwise_on_hidden(function: TorchFunction, x: Lazy, *args: object, **kwargs: object) -> Lazy:
    """Scale or cast hidden states. They are small, so this rank's are computed now, and the result is a `Shard` too."""
    has_other_tensors = any(isinstance(argument, Tensor | Lazy) for argument in tree_leaves((args, kwargs)))
    if not isinstance(x.node, Shard) or has_other_tensors:
        raise CannotStaySharded
    shard = x.node.with_local(function(x.node.local, *args, **kwargs))
    return replace(x, storage=replace(x.storage, node=shard))


def along_vocabulary(name: str, function: TorchFunction, x: Lazy, *args: object, **kwargs: object) -> Lazy:
    """Record one of `ALONG_AXIS`, if its axis is the vocabulary's."""
    dims, args, kwargs = _point_dim_at_last_axis(name, x, args, kwargs)
    if dims != [x.axis]:
        raise CannotStaySharded
    if name.startswith("index_"):  # its index is the same for every token
        return elementwise(lambda values: function(values, *args, **kwargs), x)
    return Lazy.of(*_record(function, (x, *args), kwargs, broadcasts=False))


# Products with a matrix


def linear(x: Lazy, weight: object, bias: Tensor | None = None) -> Lazy:
    """Record a head that the loss applies itself, as `F.linear(hidden_states, lm_head.weight)`."""
    shard = x.node
    if not isinstance(shard, Shard) or x.axis != x.ndim - 1:
        raise CannotStaySharded
    if not isinstance(weight, Tensor) or weight.shape[:-1] != (shard.vocabulary,):
        raise CannotStaySharded
    constants = [_shared_constant(shard, tensor) for tensor in (weight, bias) if tensor is not None]
    inputs = [x.selection, *map(Selection.of_constant, constants)]
    return Lazy.of(Projection(F.linear, inputs), x.tokens.shape, x.axis)


def _shared_constant(shard: Shard, x: Tensor) -> Constant:
    """Return `Constant(x)`, and the same object for the same view of an unchanged parameter.

    So a loss that applies the head a chunk at a time makes only one copy of its weight.
    """
    base = view_base(x)
    if base is None:
        base = x
    if not isinstance(base, nn.Parameter) or base.is_inference():
        return Constant(x)
    constants: WeakValueDictionary[tuple, Constant] = shard.context.once("constants", WeakValueDictionary)
    gets_gradient = torch.is_grad_enabled() and x.requires_grad
    key = (id(base), tensor_version(base), x.shape, x.stride(), x.storage_offset(), gets_gradient)
    return constants.get(key) or constants.setdefault(key, Constant(x))


def matmul(x: object, other: object) -> Lazy | Tensor:
    """Run `x @ other` for an ordinary vector or matrix. It is evaluated if the result is narrower than `x`."""
    if not (isinstance(x, Lazy) and isinstance(other, Tensor)) or other.ndim > 2 or x.axis != x.ndim - 1:
        raise CannotStaySharded
    if isinstance(x.node, Shard):
        return linear(x, other.t())
    node = Map(torch.matmul, [x.selection, Selection.of_constant(Constant(other))])
    if other.ndim == 2 and other.shape[1] >= x.width:
        return Lazy.of(node, x.tokens.shape, x.axis)
    return _evaluate_like(x, node)


# Reductions


def reduce(name: str, function: TorchFunction, x: Lazy, *args: object, **kwargs: object) -> Tensor:
    """Evaluate one of the `REDUCTIONS`, if its axes include the vocabulary's. Some return values and indices."""
    dims, matrix_args, matrix_kwargs = _point_dim_at_last_axis(name, x, args, kwargs)
    if dims is not None and x.axis not in dims:
        raise CannotStaySharded
    if dims is None or len(dims) > 1:
        return _reduce_several_axes(name, function, x, args, kwargs)
    index = next((argument for argument in tree_leaves((args, kwargs)) if isinstance(argument, Tensor)), None)
    if name == "gather" and index is not None and index.ndim == x.ndim:  # its index may cover only the first tokens
        covered = tuple(slice(size) for size in _without_axis(index.shape, x.axis))
        x = replace(x, tokens=x.tokens[covered])
    node, token_shape, axis = _record(function, (x, *matrix_args), matrix_kwargs, broadcasts=False)
    return _evaluate_like(Lazy.of(node, token_shape, axis), node)


def _reduce_several_axes(name: str, function: TorchFunction, x: Lazy, args: tuple, kwargs: Inputs) -> Tensor:
    """Reduce the vocabulary first, in at least fp32, and then call the function itself on what is left."""
    if name not in ASSOCIATIVE:
        raise CannotStaySharded
    reduce_axis = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    dtype = function(x.node.prototype.new_ones([1] * x.ndim), *args, **kwargs).dtype

    def reduce_vocabulary(values: Tensor) -> Tensor:
        if dtype.is_floating_point:
            values = values.to(_at_least_fp32(dtype))
        return reduce_axis(values, -1, keepdim=True)

    per_token = _evaluate_like(x, Map(reduce_vocabulary, [x.selection]))
    return function(per_token, *args, **kwargs).to(dtype)


def _evaluate_like(x: Lazy, node: Map) -> Tensor:
    """Evaluate a node that has a token for each of those of `x`, and arrange its results as `x` is."""
    return tree_map_only(Tensor, x.unflatten, evaluate(node, x.tokens.numel()))


# Losses


def class_loss(function: TorchFunction, *args: object, **kwargs: object) -> Tensor:
    """Evaluate `cross_entropy` or `nll_loss`: each token's loss on its rank, and then their reduction on all ranks."""
    options = _bind_loss_arguments(function, args, kwargs)
    x = options.pop("input")
    target = options.pop("target")
    class_weights = options.pop("weight")
    reduction = options.pop("reduction")
    if not isinstance(x, Lazy) or x.axis != min(1, x.ndim - 1) or isinstance(class_weights, Lazy):
        raise CannotStaySharded
    weight_inputs = [] if class_weights is None else [Selection.of_constant(Constant(class_weights))]

    def token_losses(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        if not target.is_floating_point():
            target = target[:, 0]
        return function(logits, target, weight, reduction="none", **options)

    has_probabilities = isinstance(target, Lazy) or target.is_floating_point()
    if has_probabilities:
        if target.shape != x.shape:
            raise CannotStaySharded
        target_input = _select_operand(target, x.tokens.shape, x.axis, broadcasts=False)
        node = Map(token_losses, [x.selection, target_input, *weight_inputs])
        return _apply_reduction(_evaluate_like(x, node), reduction, x.tokens.numel())

    # With class indices, the head runs only on the tokens that are scored.
    if target.shape != x.tokens.shape:
        raise CannotStaySharded
    is_scored = target.flatten() != options["ignore_index"]
    scored = is_scored.cpu().nonzero()[:, 0]
    classes = target.flatten()[is_scored]
    check_range("target", classes, x.width)
    logits_input = Selection(x.node, x.selection.tokens[scored])
    target_input = Selection(Replicated(classes[:, None], axis=1), number_tokens([len(scored)]))
    losses = evaluate(Map(token_losses, [logits_input, target_input, *weight_inputs]), len(scored))
    losses = losses.new_zeros(len(is_scored)).masked_scatter(is_scored, losses)
    divisor = len(scored) if class_weights is None else class_weights[classes].sum()
    return _apply_reduction(x.unflatten(losses), reduction, divisor)


def pairwise_loss(function: TorchFunction, *args: object, **kwargs: object) -> Lazy | Tensor:
    """Run one of the `PAIRWISE_LOSSES`. Without a reduction it is elementwise, and stays lazy."""
    options = _bind_loss_arguments(function, args, kwargs)
    reduction = options.pop("reduction")
    if options.get("weight") is not None:
        raise CannotStaySharded
    losses = elementwise(function, **options, reduction="none")
    if reduction == "none":
        return losses

    def sum_vocabulary(values: Tensor) -> Tensor:
        return values.sum(-1, dtype=_at_least_fp32(values.dtype))

    token_sums = evaluate(Map(sum_vocabulary, [losses.selection]), losses.tokens.numel())
    if reduction == "batchmean":
        loss = _apply_reduction(token_sums, "mean", options["input"].shape[0])
    else:
        loss = _apply_reduction(token_sums, reduction, losses.shape.numel())
    return loss.to(losses.node.prototype.dtype)


def _bind_loss_arguments(function: TorchFunction, args: tuple, kwargs: Inputs) -> Inputs:
    """Return all of a loss's arguments by name, with their defaults. Its two deprecated ones must be unset."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    options = dict(bound.arguments)
    for deprecated in ("size_average", "reduce"):
        if options.pop(deprecated, None) is not None:
            raise CannotStaySharded
    return options


def _apply_reduction(losses: Tensor, reduction: str, divisor: Tensor | int) -> Tensor:
    """Apply a loss's `reduction`. The mean is the sum over `divisor`."""
    if reduction == "none":
        return losses
    if reduction not in ("sum", "mean"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    total = losses.sum(dtype=_at_least_fp32(losses.dtype))
    if reduction == "mean":
        total = total / divisor
    return total.to(losses.dtype)


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


# Rewriting a call for `[tokens, width]` matrices


class _MatrixCall(NamedTuple):
    """The arguments after the tensor of a call along some axes."""

    dims: list[int] | None  # the axes of the tensor that the call named, if any
    args: tuple  # with -1 in the place of those
    kwargs: Inputs


class _Recorded(NamedTuple):
    """A new node, and how its tensor is arranged."""

    node: Map
    token_shape: torch.Size
    axis: int


def _point_dim_at_last_axis(name: str, x: Lazy, args: tuple, kwargs: Inputs) -> _MatrixCall:
    """Find the `dim` argument of a call on `x`, and replace it with -1."""
    position = 1 if name in _DIM_IS_THIRD else 0
    keyword = next((key for key in ("dim", "axis") if key in kwargs), None)
    is_positional = keyword is None and len(args) > position
    if keyword is not None:
        dim = kwargs[keyword]
    elif is_positional:
        dim = args[position]
    else:
        dim = -1 if name in _DIM_DEFAULTS_TO_LAST else None
    if dim is None:
        return _MatrixCall(None, args, kwargs)

    dims = list(dim) if isinstance(dim, tuple | list) else [dim]
    if not dims or any(type(axis) is not int or not -x.ndim <= axis < x.ndim for axis in dims):
        raise CannotStaySharded
    dims = [axis % x.ndim for axis in dims]
    if is_positional:
        return _MatrixCall(dims, (*args[:position], -1, *args[position + 1 :]), kwargs)
    return _MatrixCall(dims, args, kwargs | {keyword or "dim": -1})


def _record(function: TorchFunction, args: tuple, kwargs: Inputs, broadcasts: bool) -> _Recorded:
    """Add the node for a call, whose lazy and ordinary tensors are lined up by token as broadcasting would.

    Args:
        function: Torch's.
        args: Its arguments, with any `dim` already pointing at the last axis.
        kwargs: Its other arguments.
        broadcasts: Whether the function broadcasts its operands, so that an ordinary one may stay smaller.
    """
    arguments, structure = tree_flatten((args, kwargs))
    operands = {position: x for position, x in enumerate(arguments) if isinstance(x, Tensor | Lazy)}
    ndim = max(x.ndim for x in operands.values())
    axes = {_broadcast_axis(x, ndim) for x in operands.values() if isinstance(x, Lazy)}
    if len(axes) != 1 or kwargs.get("out") is not None:
        raise CannotStaySharded
    (axis,) = axes
    shapes = [(1,) * (ndim - x.ndim) + tuple(x.shape) for x in operands.values()]
    token_shape = torch.broadcast_shapes(*(_without_axis(shape, axis) for shape in shapes))
    inputs = [_select_operand(x, token_shape, axis, broadcasts) for x in operands.values()]

    # The node's function must not refer to the operands, or it would keep them alive.
    positions = list(operands)
    other_arguments = [None if position in operands else x for position, x in enumerate(arguments)]

    def call_on_matrices(*matrices: Tensor) -> Any:
        by_position = dict(zip(positions, matrices, strict=True))
        args, kwargs = structure.unflatten([by_position.get(position, x) for position, x in enumerate(other_arguments)])
        return function(*args, **kwargs)

    return _Recorded(Map(call_on_matrices, inputs), token_shape, axis)


def _select_operand(x: Tensor | Lazy, token_shape: torch.Size, axis: int, broadcasts: bool) -> Selection:
    """Return an operand as the input of a node with tokens in `token_shape`, and its width on `axis`."""
    ndim = len(token_shape) + 1
    if isinstance(x, Lazy):
        if isinstance(x.node, Shard) or _broadcast_axis(x, ndim) != axis:
            raise CannotStaySharded
        return Selection(x.node, x.tokens.expand(token_shape).flatten())
    if x.ndim == 0:
        return Selection.of_constant(Constant(x))
    x = x[(None,) * (ndim - x.ndim)]
    if broadcasts and not x.requires_grad:  # undo `expand`, so that a mask is not copied at the size of the logits
        x = x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]
    own_token_shape = _without_axis(x.shape, axis)
    if broadcasts and own_token_shape.numel() == 1:
        return Selection.of_constant(Constant(x.reshape(1, -1)))
    could_change_unseen = x.is_inference() and torch.is_grad_enabled()  # before backward: it has no version counter
    if x.numel() <= _MAX_COPIED_ELEMENTS or could_change_unseen:
        x = x.clone()
    return Selection(Replicated(x, axis), number_tokens(own_token_shape).expand(token_shape).flatten())


def _broadcast_axis(x: Lazy, ndim: int) -> int:
    """Return where the vocabulary axis of `x` is, once broadcasting has given it `ndim` axes."""
    return x.axis + ndim - x.ndim


def _without_axis(shape: tuple[int, ...], axis: int) -> torch.Size:
    return torch.Size([*shape[:axis], *shape[axis + 1 :]])
