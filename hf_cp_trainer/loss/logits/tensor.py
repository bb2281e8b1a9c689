"""The tensor that stands for the whole rows' hidden states or logits, and the choice of what each operation does."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.fsdp import is_fsdp_code
from hf_cp_trainer.compat.torch import opaque_subclass, plain_tensor_functions, tree_leaves, tree_map_only
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.loss.logits import operations, views
from hf_cp_trainer.loss.logits.evaluate import compute_whole
from hf_cp_trainer.loss.logits.graph import Alias, CannotStaySharded, Lazy, Map, Node, Shard, Values, linearize
from hf_cp_trainer.loss.logits.in_place import assign, change_whole, store
from hf_cp_trainer.plan.batch import Inputs

METADATA = frozenset({
    "size", "dim", "ndimension", "numel", "nelement", "len", "element_size", "is_floating_point", "is_complex",
    "is_inference", "get_device", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor",
})  # fmt: skip
CASTS = frozenset(
    {"to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "bool", "cpu", "cuda"}
)
_READ_ONLY_THE_SHAPE = frozenset({"expand_as", "view_as", "reshape_as", "type_as", "to"})  # of their second argument
_ON_GRADIENT = frozenset({"register_hook", "retain_grad", "grad"})
_IN_PLACE = {f"__i{name}__": f"__{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "and", "or")}


class ShardedLogits(Tensor):
    """It has the whole rows' shape and no memory. An operation that cannot stay sharded gets the real tensor."""

    lazy: Lazy
    _whole: tuple[Node, Tensor] | None

    @classmethod
    def of(cls, lazy: Lazy) -> "ShardedLogits":
        sample = lazy.node.sample
        with torch.set_grad_enabled(sample.requires_grad), plain_tensor_functions():
            self = _Placeholder.apply(sample, lazy.folded or lazy.shape)
        self.lazy, self._whole = lazy, None
        return self

    def whole(self, operation: str) -> Tensor:
        lazy = self.lazy
        if self._whole is None or self._whole[0] is not lazy.node:
            tensor = compute_whole(lazy, operation)
            if lazy.owns_storage and lazy.node.context and not isinstance(lazy.storage, Alias):
                lazy.storage.node = Values(tensor, lazy.axis)  # from now on, its uses go through this one
            elif tensor is not getattr(lazy.node, "tensor", None):
                lazy.storage.watch(tensor)
            with torch.set_grad_enabled(tensor.requires_grad):
                self._whole = lazy.node, tensor.view(lazy.folded) if lazy.folded else tensor
        return self._whole[1]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedLogits(size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        is_property = func.__name__ == "__get__"
        name = getattr(func.__self__, "__name__", "") if is_property else func.__name__
        if (answer := _describe(name, is_property, func, args, kwargs)) is not NotImplemented:
            return answer
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, cls):
                x.lazy.storage.check_copies(but=args[-1] if name == "__setitem__" else None)
        if name in _ON_GRADIENT and not is_property:
            for x in tree_leaves(args[1] if name == "grad" else args[0]):
                _give_own_gradient(x, name)
        if (
            args
            and isinstance(args[0], cls)
            and (name in (*_IN_PLACE, "__setitem__") or re.fullmatch(r"[a-z]\w*_", name))
        ):
            return _change_in_place(name, func, args[0], args[1:], kwargs)
        try:
            lazy_args, lazy_kwargs = tree_map_only(cls, _unwrapped, (args, kwargs))
            result = _stay_sharded(name.strip("_"), func, lazy_args, lazy_kwargs)
        except CannotStaySharded:
            args, kwargs = made_whole((args, kwargs), name.strip("_"))
            return func(*args, **kwargs)
        return tree_map_only(Lazy, lambda x: args[0] if x is getattr(args[0], "lazy", None) else cls.of(x), result)


def made_whole(values: Any, operation: str) -> Any:
    if not any(isinstance(x, ShardedLogits) for x in tree_leaves(values)):
        return values
    return tree_map_only(ShardedLogits, lambda x: x.whole(operation), values)


def _give_own_gradient(x: Any, operation: str) -> None:
    """Make every use of `x` go through one real tensor."""
    if not isinstance(x, ShardedLogits):
        return
    if x.lazy.node.context and x.lazy.node.has_readers:
        raise UnsupportedError(
            f"`{operation}` wants the gradient of sharded logits or hidden states that are in use already, and no rank "
            "has it. Call `retain_grad()` on them before any other use, or set `shard_logits=False`."
        )
    whole = x.whole(operation)
    if not x.lazy.owns_storage or x.lazy.folded or isinstance(x.lazy.storage, Alias):
        axis = whole.ndim - 1 if x.lazy.folded else x.lazy.axis
        x.lazy = Lazy.of(Values(whole, axis), whole.shape[:axis] + whole.shape[axis + 1 :], axis)


def _unwrapped(x: ShardedLogits) -> Any:
    return x.lazy if x.lazy.node.context else x.whole("")


def _describe(name: str, is_property: bool, func: Any, args: tuple, kwargs: Inputs) -> Any:
    """Answer what needs no values, or return `NotImplemented`."""
    self = args[0] if args else None
    if not isinstance(self, ShardedLogits):
        is_template = name in _READ_ONLY_THE_SHAPE
    elif name == "register_hook" and is_fsdp_code(args[1]):  # FSDP2 wants to know when the model's backward begins
        shards = [x.node.local for x in linearize([self.lazy.rows])[0] if isinstance(x.node, Shard)]
        wholes = [self.lazy.node.tensor] if isinstance(self.lazy.node, Values) else []
        return [x.register_hook(args[1]) for x in (*shards, *wholes) if x.requires_grad]
    elif name in ("requires_grad", "__format__"):
        return self.lazy.node.sample.requires_grad if name == "requires_grad" else repr(self)
    elif name in ("stride", "is_contiguous"):
        return func(torch.empty(self.shape, device="meta"), *args[1:], **kwargs)
    else:
        is_template = name.strip("_") in METADATA or (is_property and name not in ("T", "mT", "data", "grad", "real"))
    if not is_template:
        return NotImplemented
    with plain_tensor_functions():
        return func(*args, **kwargs)


def _stay_sharded(name: str, func: Any, args: tuple, kwargs: Inputs) -> Any:
    lazies = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Lazy)]
    x = args[0] if args and isinstance(args[0], Lazy) else None
    if x and name in views.RESHAPES:
        return views.reshape(func, *args, **kwargs)
    if not lazies or any(lazy.folded for lazy in lazies):
        raise CannotStaySharded
    if x and name in CASTS:
        return _cast(func, x, args[1:], kwargs)
    if (result := _view(name, func, x, args, kwargs)) is not NotImplemented:
        return result
    if name == "linear" and x:
        return operations.linear(*args, **kwargs)
    if name in ("matmul", "mm", "mv") and len(args) == 2:
        return operations.matmul(*args)
    name, func = ("detach", Tensor.detach) if name == "data" else (name, func)
    is_binary = name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor | Lazy)
    is_elementwise = is_binary or (name not in operations.REDUCTIONS and operations.is_elementwise(name))
    if any(isinstance(lazy.node, Shard) for lazy in lazies):
        if not (x and is_elementwise):
            raise CannotStaySharded
        return operations.on_hidden(func, *args, **kwargs)
    if name in ("cross_entropy", "nll_loss"):
        return operations.class_loss(func, *args, **kwargs)
    if name in operations.PAIRWISE_LOSSES and inspect.isfunction(func):
        return operations.pairwise_loss(func, *args, **kwargs)
    if is_elementwise:
        return operations.elementwise(func, *args, **kwargs)
    if x and name in operations.ALONG_AXIS:
        return operations.along_axis(name, func, *args, **kwargs)
    if x and name in operations.REDUCTIONS:
        if (mixed := views.reduce_few_tokens(name, func, *args, **kwargs)) is not None:
            return mixed
        return operations.reduce(name, func, *args, **kwargs)
    raise CannotStaySharded


def _view(name: str, func: Any, x: Lazy | None, args: tuple, kwargs: Inputs) -> Any:
    if name in ("cat", "concat", "concatenate", "stack") and args and kwargs.keys() <= {"dim"}:
        return views.concatenate(func, *args, **kwargs)
    if x is None:
        return NotImplemented
    if name in views.PERMUTES:
        return views.rearrange(x, lambda tokens: func(tokens, *args[1:], **kwargs))
    if name == "index_select" and (kwargs["dim"] if "dim" in kwargs else args[1]) % x.ndim == x.axis:
        return NotImplemented
    if name in views.ALONG_TOKENS:
        return views.along_tokens(name, func, *args, **kwargs)
    if name in ("detach", "data") and not isinstance(x.node, Shard):
        return views.alias(x)
    if name == "contiguous":
        return views.contiguous(x)
    handler: Any = {"getitem": views.index, "pad": views.pad, "masked_select": views.masked_select}.get(name)
    return handler(*args, **kwargs) if handler else NotImplemented


def _cast(func: Any, x: Lazy, args: tuple, kwargs: Inputs) -> Any:
    sample = x.node.sample
    args = tree_map_only(Lazy, lambda other: other.node.sample, args)
    cast = func(sample, *args, **kwargs)
    if cast is sample or not isinstance(cast, Tensor):
        return x if cast is sample else cast
    if cast.device != sample.device:
        raise CannotStaySharded
    record = operations.on_hidden if isinstance(x.node, Shard) else operations.elementwise
    return record(Tensor.to, x, cast.dtype)


def _change_in_place(name: str, func: Any, self: ShardedLogits, args: tuple, kwargs: Inputs) -> Any:
    lazy = self.lazy
    try:
        is_hidden_from_autograd = lazy.node.sample.requires_grad and not torch.is_grad_enabled()
        if lazy.folded or not isinstance(lazy.node, Map) or is_hidden_from_autograd:
            raise CannotStaySharded
        lazy_args, lazy_kwargs = tree_map_only(ShardedLogits, _unwrapped, (args, kwargs))
        if name == "__setitem__":
            assign(lazy, *lazy_args)
        else:
            plain = _IN_PLACE.get(name, name[:-1])
            function = {"fill": torch.full_like, "zero": torch.zeros_like}.get(plain) or getattr(Tensor, plain, None)
            store(lazy, _stay_sharded(plain.strip("_"), function, (lazy, *lazy_args), lazy_kwargs))
    except CannotStaySharded:
        args, kwargs = made_whole((args, kwargs), name.strip("_"))
        change_whole(lazy, name.strip("_"), lambda x: func(x, *args, **kwargs))
    return None if name == "__setitem__" else self


class _Placeholder(torch.autograd.Function):
    """Code that reads the tensor without going through torch's functions gets NaN, and an error in backward."""

    @staticmethod
    def forward(ctx: Any, sample: Tensor, shape: tuple[int, ...]) -> Tensor:
        nothing = sample.new_full((), torch.nan if sample.is_floating_point() else 0).expand(shape)
        return opaque_subclass(nothing, ShardedLogits)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise UnsupportedError(
            "The sharded logits or hidden states went straight to code that cannot gather them, such as a custom "
            "autograd function's `apply` that was looked up before the step. Set `shard_logits=False`."
        )
