"""The tensor that a loss gets for the batch's logits or hidden states, and the dispatch of each operation on it.

`__torch_function__` tries these in order:

1. Metadata, such as `shape`, is answered directly.
2. A change in place goes to `in_place`.
3. `_stay_sharded` looks for the operation among the `views` and the `operations`.
4. If that raises `CannotStaySharded`, every rank gathers the full tensor, and torch's own function runs on it.
"""

import inspect
import re
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hf_cp_trainer.compat.fsdp import is_fsdp_code
from hf_cp_trainer.compat.torch import opaque_subclass, plain_tensor_functions, tree_leaves, tree_map_only
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.loss.logits import in_place, operations, views
from hf_cp_trainer.loss.logits.evaluate import compute_full
from hf_cp_trainer.loss.logits.graph import Alias, CannotStaySharded, Lazy, Map, Node, Replicated, Shard
from hf_cp_trainer.loss.logits.program import linearize
from hf_cp_trainer.model.lazy_tensor import (
    READS_METADATA_OF_OTHER,
    LazyTensor,
    TorchFunction,
    is_property,
    operation_name,
)
from hf_cp_trainer.plan.batch import Inputs

T = TypeVar("T")

_METADATA_METHODS = frozenset({
    "size", "dim", "ndimension", "numel", "nelement", "len", "element_size", "is_floating_point", "is_complex",
    "is_inference", "get_device", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor",
})  # fmt: skip
_PROPERTIES_WITH_VALUES = frozenset({"T", "mT", "data", "grad", "real"})  # all others are metadata
_CASTS = frozenset(
    {"to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "bool", "cpu", "cuda"}
)
# The operators of `x += y` and its relatives, with those of `x + y`.
_AUGMENTED_OPERATORS = {
    f"__i{name}__": f"__{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "and", "or")
}


class ShardedLogits(LazyTensor):
    """Logits or hidden states with the full batch's shape, and no memory.

    Attributes:
        lazy: What it stands for.
    """

    lazy: Lazy
    _gathered: tuple[Node, Tensor] | None  # the full tensor, and the node that it was computed for

    @classmethod
    def of(cls, lazy: Lazy) -> "ShardedLogits":
        """Wrap a view of the graph as a tensor."""
        prototype = lazy.node.prototype
        with torch.set_grad_enabled(prototype.requires_grad), plain_tensor_functions():
            self = _Placeholder.apply(prototype, lazy.folded or lazy.shape)
        self.lazy = lazy
        self._gathered = None
        return self

    def gathered(self, operation: str) -> Tensor:
        """Return the full tensor. It is computed again only after a change in place."""
        lazy = self.lazy
        if self._gathered is None or self._gathered[0] is not lazy.node:
            full = compute_full(lazy, operation)
            is_storage_itself = isinstance(lazy.node, Replicated) and full is lazy.node.tensor
            if lazy.owns_storage and lazy.node.is_sharded and not isinstance(lazy.storage, Alias):
                lazy.storage.node = Replicated(full, lazy.axis)  # from now on, all its uses go through this tensor
            elif not is_storage_itself:
                lazy.storage.watch_copy(full)
            if lazy.folded:
                with torch.set_grad_enabled(full.requires_grad):
                    full = full.view(lazy.folded)
            self._gathered = (lazy.node, full)
        return self._gathered[1]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: TorchFunction, types: object, args: tuple = (), kwargs: Inputs | None = None
    ) -> object:
        name = operation_name(func)
        kwargs = dict(kwargs or {})
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        answer = _answer_without_values(name, func, args, kwargs)
        if answer is not NotImplemented:
            return answer

        written_back = args[-1] if name == "__setitem__" else None
        for x in _sharded_among((args, kwargs)):
            x.lazy.storage.check_copies(written_back)
        for x in _sharded_among(_gradients_asked_for(name, func, args)):
            _gather_for_gradient(x, name)
        if args and isinstance(args[0], cls) and _is_in_place(name):
            return _change_in_place(name, func, args[0], args[1:], kwargs)

        try:
            lazy_args, lazy_kwargs = tree_map_only(cls, _unwrap, (args, kwargs))
            result = _stay_sharded(name.strip("_"), func, lazy_args, lazy_kwargs)
        except CannotStaySharded:
            args, kwargs = gather_logits((args, kwargs), name.strip("_"))
            return func(*args, **kwargs)

        def wrap(lazy: Lazy) -> Tensor:
            returns_its_input = isinstance(args[0], cls) and lazy is args[0].lazy  # as `contiguous()` may
            return args[0] if returns_its_input else cls.of(lazy)

        return tree_map_only(Lazy, wrap, result)


def gather_logits(values: T, operation: str) -> T:
    """Replace the sharded logits and hidden states in nested containers with full tensors, for the named operation."""
    return ShardedLogits.gather_all(values, operation)


def _sharded_among(values: object) -> list[ShardedLogits]:
    return [x for x in tree_leaves(values) if isinstance(x, ShardedLogits)]


def _unwrap(x: ShardedLogits) -> Lazy | Tensor:
    """Return the view of the graph, or the ordinary tensor if that has been gathered already."""
    return x.lazy if x.lazy.node.is_sharded else x.gathered("")


# Metadata and gradients


def _answer_without_values(name: str, function: TorchFunction, args: tuple, kwargs: Inputs) -> object:
    """Return the result of a call that needs no values, or `NotImplemented` for any other."""
    x = args[0] if args else None
    if not isinstance(x, ShardedLogits):
        reads_only_metadata = name in READS_METADATA_OF_OTHER
    elif name == "register_hook" and is_fsdp_code(args[1]):
        return _register_fsdp_hook(x.lazy, args[1])
    elif name == "requires_grad":
        return x.lazy.node.prototype.requires_grad
    elif name == "__format__":
        return repr(x)
    elif name in ("stride", "is_contiguous"):
        return function(torch.empty(x.shape, device="meta"), *args[1:], **kwargs)
    else:
        is_metadata_property = is_property(function) and name not in _PROPERTIES_WITH_VALUES
        reads_only_metadata = is_metadata_property or name.strip("_") in _METADATA_METHODS
    if not reads_only_metadata:
        return NotImplemented
    with plain_tensor_functions():
        return function(*args, **kwargs)


def _register_fsdp_hook(lazy: Lazy, hook: TorchFunction) -> list[RemovableHandle]:
    """Put FSDP2's hook on the tensors behind a model's lazy output. It tells FSDP2 that the model's backward begins."""
    program, _ = linearize([lazy.selection])
    tensors = [instruction.node.local for instruction in program if isinstance(instruction.node, Shard)]
    if isinstance(lazy.node, Replicated):
        tensors.append(lazy.node.tensor)
    return [x.register_hook(hook) for x in tensors if x.requires_grad]


def _gradients_asked_for(name: str, function: TorchFunction, args: tuple) -> object:
    """Return the tensor or tensors whose own gradients a call wants, if it is such a call."""
    if name in ("register_hook", "retain_grad"):
        return args[0]
    if name == "grad" and not is_property(function):  # `torch.autograd.grad(outputs, inputs)`
        return args[1]
    return ()


def _gather_for_gradient(x: ShardedLogits, operation: str) -> None:
    """Make every later use of `x` go through one full tensor, which then gets all of its gradient."""
    if x.lazy.node.is_sharded and x.lazy.node.has_readers:
        raise UnsupportedError(
            f"`{operation}` wants the gradient of sharded logits or hidden states that are in use already, and no rank "
            "has it. Call `retain_grad()` on them before any other use, or set `shard_logits=False`."
        )
    full = x.gathered(operation)
    is_view = not x.lazy.owns_storage or x.lazy.folded or isinstance(x.lazy.storage, Alias)
    if is_view:  # its storage still leads to the graph, so it gets one of its own
        axis = full.ndim - 1 if x.lazy.folded else x.lazy.axis
        token_shape = full.shape[:axis] + full.shape[axis + 1 :]
        x.lazy = Lazy.of(Replicated(full, axis), token_shape, axis)


# Operations that stay sharded


def _stay_sharded(name: str, function: TorchFunction, args: tuple, kwargs: Inputs) -> object:
    """Record or evaluate a call whose sharded arguments are unwrapped. Raise `CannotStaySharded` if it is unknown.

    Args:
        name: The operation's, without underscores at its ends.
        function: Torch's.
        args: Its arguments.
        kwargs: Its other arguments.
    """
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Lazy)]
    x = args[0] if args and isinstance(args[0], Lazy) else None
    if x and name in views.RESHAPES:
        return views.reshape(function, *args, **kwargs)
    if not operands or any(operand.folded for operand in operands):
        raise CannotStaySharded

    # For both hidden states and logits
    if name in views.JOINS and args and kwargs.keys() <= {"dim"}:
        return views.join(function, *args, **kwargs)
    if x and name in _CASTS:
        return _cast(function, x, args[1:], kwargs)
    view = _view(name, function, x, args[1:], kwargs) if x else NotImplemented
    if view is not NotImplemented:
        return view
    if x and name == "linear":
        return operations.linear(*args, **kwargs)
    if name in ("matmul", "mm", "mv") and len(args) == 2:
        return operations.matmul(*args)

    # For hidden states
    if name == "data":
        name = "detach"
        function = Tensor.detach
    if any(isinstance(operand.node, Shard) for operand in operands):
        if not (x and _is_elementwise(name, args)):
            raise CannotStaySharded
        return operations.elementwise_on_hidden(function, *args, **kwargs)

    # For logits
    if name in operations.CLASS_LOSSES:
        return operations.class_loss(function, *args, **kwargs)
    if name in operations.PAIRWISE_LOSSES and inspect.isfunction(function):  # a builtin has no signature to bind
        return operations.pairwise_loss(function, *args, **kwargs)
    if _is_elementwise(name, args):
        return operations.elementwise(function, *args, **kwargs)
    if x and name in operations.ALONG_AXIS:
        return operations.along_vocabulary(name, function, *args, **kwargs)
    if x and name in operations.REDUCTIONS:
        mixture = views.reduce_few_tokens(name, function, *args, **kwargs)
        return operations.reduce(name, function, *args, **kwargs) if mixture is None else mixture
    raise CannotStaySharded


def _is_elementwise(name: str, args: tuple) -> bool:
    """Whether a call is elementwise. `max` and `min` are if they get two tensors, and are reductions otherwise."""
    if name in ("max", "min"):
        return len(args) == 2 and isinstance(args[1], Tensor | Lazy)
    return name not in operations.REDUCTIONS and operations.is_elementwise(name)


def _view(name: str, function: TorchFunction, x: Lazy, args: tuple, kwargs: Inputs) -> object:
    """Run one of the `views` on `x` and the arguments after it, or return `NotImplemented` for another operation."""
    if name in views.PERMUTES:
        return views.rearrange(x, lambda tokens: function(tokens, *args, **kwargs))
    if name == "index_select":
        dim = kwargs["dim"] if "dim" in kwargs else args[0]
        if dim % x.ndim == x.axis:  # it chooses entries, not tokens
            return NotImplemented
    if name in views.ALONG_TOKENS:
        return views.along_tokens(name, function, x, *args, **kwargs)
    if name in ("detach", "data") and not isinstance(x.node, Shard):
        return views.alias(x)
    if name == "contiguous":
        return views.contiguous(x)
    if name == "getitem":
        return views.get_item(x, *args, **kwargs)
    if name == "pad":
        return views.pad(x, *args, **kwargs)
    if name == "masked_select":
        return views.masked_select(x, *args, **kwargs)
    return NotImplemented


def _cast(function: TorchFunction, x: Lazy, args: tuple, kwargs: Inputs) -> object:
    """Record a cast to another dtype. The prototype shows what the call does."""
    prototype = x.node.prototype
    args = tree_map_only(Lazy, lambda other: other.node.prototype, args)
    result = function(prototype, *args, **kwargs)
    if result is prototype:
        return x
    if not isinstance(result, Tensor):  # `x.type()` returns a name
        return result
    if result.device != prototype.device:
        raise CannotStaySharded
    if isinstance(x.node, Shard):
        return operations.elementwise_on_hidden(Tensor.to, x, result.dtype)
    return operations.elementwise(Tensor.to, x, result.dtype)


# Changes in place


def _is_in_place(name: str) -> bool:
    """Whether an operation is an assignment, an operator such as `+=`, or a method such as `mul_`."""
    return name == "__setitem__" or name in _AUGMENTED_OPERATORS or bool(re.fullmatch(r"[a-z]\w*_", name))


def _change_in_place(
    name: str, function: TorchFunction, x: ShardedLogits, args: tuple, kwargs: Inputs
) -> Tensor | None:
    """Record a change of `x` if that is possible, and otherwise make it on the full tensor."""
    try:
        _record_change(name, x.lazy, args, kwargs)
    except CannotStaySharded:
        args, kwargs = gather_logits((args, kwargs), name.strip("_"))
        in_place.change_full(x.lazy, name.strip("_"), lambda full: function(full, *args, **kwargs))
    return None if name == "__setitem__" else x


def _record_change(name: str, lazy: Lazy, args: tuple, kwargs: Inputs) -> None:
    """Record an assignment, or the operation's out-of-place form as the new value of `lazy`."""
    is_hidden_from_autograd = lazy.node.prototype.requires_grad and not torch.is_grad_enabled()
    if lazy.folded or not isinstance(lazy.node, Map) or is_hidden_from_autograd:
        raise CannotStaySharded
    args, kwargs = tree_map_only(ShardedLogits, _unwrap, (args, kwargs))
    if name == "__setitem__":
        in_place.assign(lazy, *args)
        return
    pure_name = _AUGMENTED_OPERATORS.get(name, name.removesuffix("_"))
    pure_functions: dict[str, TorchFunction] = {"fill": torch.full_like, "zero": torch.zeros_like}
    pure_function = pure_functions.get(pure_name) or getattr(Tensor, pure_name, None)
    if pure_function is None:
        raise CannotStaySharded
    in_place.store(lazy, _stay_sharded(pure_name.strip("_"), pure_function, (lazy, *args), kwargs))


class _Placeholder(torch.autograd.Function):
    """Makes the tensor under a `ShardedLogits`: one value, expanded to the full shape.

    Code that reads it without going through torch's functions gets NaN, and an error in backward.
    """

    @staticmethod
    def forward(ctx: Any, prototype: Tensor, shape: tuple[int, ...]) -> Tensor:
        fill = torch.nan if prototype.is_floating_point() else 0
        return opaque_subclass(prototype.new_full((), fill).expand(shape), ShardedLogits)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise UnsupportedError(
            "The sharded logits or hidden states went straight to code that cannot gather them, such as a custom "
            "autograd function's `apply` that was looked up before the step. Set `shard_logits=False`."
        )
