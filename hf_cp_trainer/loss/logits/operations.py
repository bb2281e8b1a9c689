"""Operations that treat each token alone. They are recorded, and evaluated once they remove the vocabulary axis."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import tensor_version, tree_flatten, tree_leaves, tree_map_only, view_base
from hf_cp_trainer.loss.logits.evaluate import evaluate
from hf_cp_trainer.loss.logits.graph import CannotStaySharded, Constant, Lazy, Map, Projection, Rows, Shard, Values
from hf_cp_trainer.plan.batch import Inputs, check_range

# Those that are not among torch's pointwise operators, or have another name there.
ELEMENTWISE = frozenset({
    "clone", "detach", "zeros_like", "ones_like", "empty_like", "full_like", "fill", "zero", "where", "masked_fill",
    "softplus", "log_sigmoid", "logsigmoid", "truediv", "rtruediv", "rdiv", "radd", "rsub", "rmul", "rpow", "divide",
    "multiply", "subtract", "negative", "invert", "and", "or", "xor", "isfinite", "special_entr", "special_xlogy",
})  # fmt: skip
ALONG_AXIS = frozenset({
    "softmax", "log_softmax", "special_softmax", "special_log_softmax", "cumsum", "logcumsumexp", "normalize",
    "scatter", "scatter_add", "index_fill", "index_select",
})  # fmt: skip
ASSOCIATIVE = frozenset({"sum", "nansum", "mean", "logsumexp", "amax", "amin", "max", "min", "any", "all"})
REDUCTIONS = ASSOCIATIVE | {
    "argmax", "argmin", "topk", "kthvalue", "median", "gather", "take_along_dim", "std", "var", "norm", "prod",
    "linalg_vector_norm", "count_nonzero", "special_logsumexp",
}  # fmt: skip
PAIRWISE_LOSSES = frozenset({"kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_DIM_IS_THIRD = frozenset({"topk", "kthvalue", "take_along_dim", "norm", "linalg_vector_norm", "normalize"})


@cache
def is_elementwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None)
    tags = {tag for overload in getattr(operator, "overloads", tuple)() for tag in getattr(operator, overload).tags}
    return name in ELEMENTWISE or (torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags)


def elementwise(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Lazy:
    node, shape, axis = _record(function, args, kwargs, broadcasts=True)
    if not isinstance(node.sample, Tensor) or node.sample.ndim != 2:
        raise CannotStaySharded
    return Lazy.of(node, shape, axis)


def on_hidden(function: Callable[..., Any], x: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    """Scale or cast hidden states. They are small, so this rank's are computed now."""
    if not isinstance(x.node, Shard) or any(isinstance(y, Tensor | Lazy) for y in tree_leaves((args, kwargs))):
        raise CannotStaySharded
    storage = replace(x.storage, node=x.node.holding(function(x.node.local, *args, **kwargs)))
    return replace(x, storage=storage)


def linear(x: Lazy, weight: Any, bias: Any = None) -> Lazy:
    """A head that is spelled out with its weight."""
    if not isinstance(x.node, Shard) or x.axis != x.ndim - 1 or not isinstance(weight, Tensor):
        raise CannotStaySharded
    if weight.shape[:-1] != (x.node.vocabulary,):
        raise CannotStaySharded
    constants = [Rows(_shared_constant(x.node, y), x.tokens) for y in (weight, bias) if y is not None]
    return Lazy.of(Projection(F.linear, [x.rows, *constants]), x.tokens.shape, x.axis)


def _shared_constant(shard: Shard, x: Tensor) -> Constant:
    """A loss that applies the head a chunk at a time needs only one copy of its weight."""
    base = x if (base := view_base(x)) is None else base
    if not isinstance(base, nn.Parameter) or base.is_inference():
        return Constant(x)
    in_use: WeakValueDictionary[Any, Constant] = shard.context.once("constants", WeakValueDictionary)
    key = (
        id(base),
        tensor_version(base),
        x.shape,
        x.stride(),
        x.storage_offset(),
        torch.is_grad_enabled() and x.requires_grad,
    )
    return in_use.get(key) or in_use.setdefault(key, Constant(x))


def matmul(x: Any, other: Any) -> Any:
    if not (isinstance(x, Lazy) and isinstance(other, Tensor)) or other.ndim > 2 or x.axis != x.ndim - 1:
        raise CannotStaySharded
    if isinstance(x.node, Shard):
        return linear(x, other.t())
    node = Map(torch.matmul, [x.rows, Rows(Constant(other), x.tokens)])
    if other.ndim == 2 and other.shape[1] >= x.width:
        return Lazy.of(node, x.tokens.shape, x.axis)
    return x.shaped(evaluate(node, x.tokens.numel()))


def along_axis(name: str, function: Callable[..., Any], x: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    dims, args, kwargs = _with_last_dim(name, x, args, kwargs)
    if dims != [x.axis]:
        raise CannotStaySharded
    if name.startswith("index_"):  # its index is the same for every token
        return elementwise(lambda y: function(y, *args, **kwargs), x)
    return Lazy.of(*_record(function, (x, *args), kwargs, broadcasts=False))


def reduce(name: str, function: Callable[..., Any], x: Lazy, *args: Any, **kwargs: Any) -> Any:
    dims, last_args, last_kwargs = _with_last_dim(name, x, args, kwargs)
    if dims is not None and x.axis not in dims:
        raise CannotStaySharded
    if dims is None or len(dims) > 1:
        return _reduce_several_axes(name, function, x, args, kwargs)
    index = next((y for y in tree_leaves((args, kwargs)) if isinstance(y, Tensor)), None)
    if name == "gather" and index is not None and index.ndim == x.ndim:  # its index may cover only the first tokens
        sizes = [size for axis, size in enumerate(index.shape) if axis != x.axis]
        x = replace(x, tokens=x.tokens[tuple(map(slice, sizes))])
    node, shape, axis = _record(function, (x, *last_args), last_kwargs, broadcasts=False)
    return tree_map_only(Tensor, Lazy.of(node, shape, axis).shaped, evaluate(node, math.prod(shape)))


def _reduce_several_axes(name: str, function: Callable[..., Any], x: Lazy, args: tuple, kwargs: Inputs) -> Tensor:
    """Reduce the vocabulary first, in fp32, and then call the function itself on what is left."""
    if name not in ASSOCIATIVE:
        raise CannotStaySharded
    first = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    dtype = function(x.node.sample.new_ones([1] * x.ndim), *args, **kwargs).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else None
    node = Map(lambda y: first(y.to(wide) if wide else y, -1, keepdim=True), [x.rows])
    return function(x.shaped(evaluate(node, x.tokens.numel())), *args, **kwargs).to(dtype)


def class_loss(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """`cross_entropy` and `nll_loss`."""
    options = _options(function, args, kwargs)
    x, target, weight, reduction = (options.pop(key) for key in ("input", "target", "weight", "reduction"))
    if not isinstance(x, Lazy) or x.axis != min(1, x.ndim - 1) or isinstance(weight, Lazy):
        raise CannotStaySharded
    weights = [] if weight is None else [Rows(Constant(weight), x.tokens)]

    def each(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return function(
            logits, target if target.is_floating_point() else target[:, 0], weight, reduction="none", **options
        )

    if isinstance(target, Lazy) or target.is_floating_point():  # probabilities
        if target.shape != x.shape:
            raise CannotStaySharded
        node = Map(each, [x.rows, _rows(target, x.tokens.shape, x.axis, x.ndim, False), *weights])
        return _reduced(x.shaped(evaluate(node, x.tokens.numel())), reduction, x.tokens.numel())
    if target.shape != x.tokens.shape:
        raise CannotStaySharded
    is_scored = target.flatten() != options["ignore_index"]
    scored, classes = is_scored.cpu().nonzero()[:, 0], target.flatten()[is_scored]
    check_range("target", classes, x.width)
    numbers = torch.arange(len(scored), device="cpu")
    node = Map(each, [Rows(x.node, x.rows.tokens[scored]), Rows(Values(classes[:, None], 1), numbers), *weights])
    losses = evaluate(node, len(scored))
    losses = losses.new_zeros(len(is_scored)).masked_scatter(is_scored, losses)
    return _reduced(x.shaped(losses), reduction, len(scored) if weight is None else weight[classes].sum())


def pairwise_loss(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`kl_div`, `mse_loss` and their relatives."""
    options = _options(function, args, kwargs)
    reduction = options.pop("reduction")
    if options.get("weight") is not None:
        raise CannotStaySharded
    each = elementwise(function, **options, reduction="none")
    if reduction == "none":
        return each
    sums = evaluate(
        Map(lambda y: y.sum(-1, dtype=torch.promote_types(y.dtype, torch.float32)), [each.rows]), each.tokens.numel()
    )
    count = options["input"].shape[0] if reduction == "batchmean" else each.shape.numel()
    return _reduced(sums, "mean" if reduction == "batchmean" else reduction, count).to(each.node.sample.dtype)


def _options(function: Callable[..., Any], args: tuple, kwargs: Inputs) -> Inputs:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    options = dict(bound.arguments)
    if (options.pop("size_average", None), options.pop("reduce", None)) != (None, None):
        raise CannotStaySharded
    return options


def _reduced(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction not in ("sum", "mean"):
        if reduction != "none":
            raise ValueError(f"{reduction} is not a valid value for reduction")
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total if reduction == "sum" else total / count).to(losses.dtype)


def _with_last_dim(name: str, x: Lazy, args: tuple, kwargs: Inputs) -> tuple[list[int] | None, tuple, Inputs]:
    """Return the axes that a call names, if any, and its arguments for `[tokens, width]`."""
    place = int(name in _DIM_IS_THIRD)
    key = next((key for key in ("dim", "axis") if key in kwargs), None)
    dim = kwargs[key] if key else args[place] if len(args) > place else -1 if name in ("topk", "kthvalue") else None
    if dim is None:
        return None, args, kwargs
    dims = list(dim) if isinstance(dim, tuple | list) else [dim]
    if not dims or any(type(axis) is not int or not -x.ndim <= axis < x.ndim for axis in dims):
        raise CannotStaySharded
    dims = [axis % x.ndim for axis in dims]
    if key or len(args) <= place:
        return dims, args, kwargs | {key or "dim": -1}
    return dims, (*args[:place], -1, *args[place + 1 :]), kwargs


def _record(function: Callable[..., Any], args: tuple, kwargs: Inputs, broadcasts: bool) -> tuple[Map, torch.Size, int]:
    """Line the tensors up by token. Return the node, the shape of its tokens, and the place of its width's axis."""
    leaves, structure = tree_flatten((args, kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor | Lazy)]
    ndim = max(leaves[i].ndim for i in places)
    axes = {x.axis + ndim - x.ndim for x in leaves if isinstance(x, Lazy)}
    if len(axes) != 1 or kwargs.get("out") is not None:
        raise CannotStaySharded
    (axis,) = axes
    shapes = [(1,) * (ndim - leaves[i].ndim) + tuple(leaves[i].shape) for i in places]
    shape = torch.broadcast_shapes(*(sizes[:axis] + sizes[axis + 1 :] for sizes in shapes))
    inputs = [_rows(leaves[i], shape, axis, ndim, broadcasts) for i in places]
    others = [None if i in places else x for i, x in enumerate(leaves)]

    def on_rows(*values: Tensor) -> Any:
        given = dict(zip(places, values, strict=True))
        args, kwargs = structure.unflatten([given.get(i, x) for i, x in enumerate(others)])
        return function(*args, **kwargs)

    return Map(on_rows, inputs), shape, axis


def _rows(x: Tensor | Lazy, shape: torch.Size, axis: int, ndim: int, broadcasts: bool) -> Rows:
    if isinstance(x, Lazy):
        if isinstance(x.node, Shard) or x.axis + ndim - x.ndim != axis:
            raise CannotStaySharded
        return Rows(x.node, x.tokens.expand(shape).flatten())
    if x.ndim == 0:
        return Rows(Constant(x), torch.empty(0))
    x = x[(None,) * (ndim - x.ndim)]
    if broadcasts and not x.requires_grad:  # an expanded mask need not be copied at its full size
        x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    own_shape = x.shape[:axis] + x.shape[axis + 1 :]
    if broadcasts and own_shape.numel() == 1:
        return Rows(Constant(x.reshape(1, -1)), torch.empty(0))
    is_small = x.numel() <= 2**24
    tokens = torch.arange(own_shape.numel(), device="cpu").view(own_shape)
    return Rows(Values(x.clone() if is_small else x, axis), tokens.expand(shape).flatten())
