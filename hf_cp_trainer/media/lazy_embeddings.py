"""Lazy embeddings and features, on which the model's own code merges text and media.

A merge only moves vectors: it puts each media feature in the place of a placeholder token's embedding. So it can run
on the vectors' ids (see `vectors.py`) in place of their values. A lazy `[..., width]` tensor is a `[...]` tensor of
ids on the host, and each operation that moves complete vectors is applied to those:

    embeds = embed_tokens(input_ids)                    ids [3, 1, 1, 0, 4], which are the tokens'
    features = get_image_features(pixels)               ids [5, 6]
    embeds = embeds.masked_scatter(is_image, features)  ids [3, 5, 6, 0, 4]

At the decoder, each rank fetches only its own tokens' vectors. A rank with the first two tokens embeds token 3, and
gets feature 5 from the rank that encoded it. So no rank ever holds the embeddings of a full sequence.

Any other operation, such as `embeds * 2`, makes every rank gather the full tensor, and runs on that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import hollow_tensor, plain_tensor_functions, tensor_version, tree_leaves, tree_map_only
from hf_cp_trainer.media.vectors import ZERO_ID, ReplicatedVectors, VectorSource, VectorTable
from hf_cp_trainer.model.lazy_tensor import READS_METADATA_OF_OTHER, LazyTensor, TorchFunction, operation_name, to_host

T = TypeVar("T")

_METADATA = frozenset({
    "shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested", "size", "dim", "numel",
    "__len__", "is_floating_point", "element_size", "requires_grad",
})  # fmt: skip
_CASTS = frozenset({"to", "type", "type_as", "float", "double", "bfloat16", "half", "contiguous"})
_RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})
_JOINS = frozenset({"cat", "concat", "stack"})
_SPLITS = frozenset({"split", "split_with_sizes", "chunk", "unbind"})


class _NeedsValues(Exception):
    """The operation does more than move complete vectors."""


@dataclass(eq=False)
class _Storage:
    """What a lazy tensor and its views share, so that a change in place reaches them all.

    Args:
        table: Where the ids lead.
        ids: Those of the tensor that owns the storage. Its views' ids are views of them.
        grad_enabled: Whether autograd was on when the tensor was made.
        values: The full `[vectors, width]`, once an operation has needed them.
    """

    table: VectorTable
    ids: Tensor
    grad_enabled: bool
    values: Tensor | None = None


class LazyEmbeddings(LazyTensor):
    """Embeddings or features of shape `[..., width]`, which hold only the id of each vector.

    Attributes:
        ids: `[...]`, on the host.
    """

    ids: Tensor
    _storage: _Storage

    @classmethod
    def of(cls, table: VectorTable, source: VectorSource, shape: Sequence[int], dtype: torch.dtype) -> "LazyEmbeddings":
        """Add a source to the table, and return all its vectors as a lazy tensor of this shape."""
        ids = table.add(source, shape[:-1])
        return cls._new(_Storage(table, ids, torch.is_grad_enabled()), ids, shape[-1], dtype)

    @classmethod
    def _new(cls, storage: _Storage, ids: Tensor, width: int, dtype: torch.dtype) -> "LazyEmbeddings":
        self = hollow_tensor(cls, (*ids.shape, width), dtype, storage.table.cp.device)
        self.ids = ids
        self._storage = storage
        return self

    @property
    def is_lazy(self) -> bool:
        """Whether neither this tensor nor a view of it has been gathered. After that, its ids no longer count."""
        return self._storage.values is None

    def fetch_local(self, wanted: Sequence[Tensor]) -> Tensor:
        """Return the `[vectors, width]` that this rank wants. Every rank must call it.

        Args:
            wanted: For each rank, the flat indices in this tensor of the vectors that it wants.
        """
        ids = self.ids.flatten()
        return self._storage.table.fetch([ids[indices] for indices in wanted], self.shape[-1], self.dtype)

    def gathered(self, operation: str) -> Tensor:
        """Return the full tensor, as a view of the storage's values. Those are gathered at the first use."""
        storage = self._storage
        table = storage.table
        width = self.shape[-1]
        if storage.values is None:
            table.on_gather(operation)
            with torch.set_grad_enabled(storage.grad_enabled):
                wanted = [storage.ids.flatten()] * table.cp.size
                storage.values = table.fetch(wanted, width, self.dtype).clone()  # a view could not be changed in place
        strides = [*(stride * width for stride in self.ids.stride()), 1]
        offset = (self.ids.storage_offset() or 0) * width
        return storage.values.as_strided(self.shape, strides, offset)

    def with_ids(self, ids: Tensor, dtype: torch.dtype | None = None) -> "LazyEmbeddings":
        """Return the lazy tensor with these ids. It is a view of this one if they are a view of its ids."""
        storage = self._storage
        is_view = ids.untyped_storage().data_ptr() == storage.ids.untyped_storage().data_ptr()
        if not is_view:
            ids = ids.clone(memory_format=torch.contiguous_format)
            storage = _Storage(storage.table, ids, torch.is_grad_enabled())
        return self._new(storage, ids, self.shape[-1], dtype or self.dtype)

    def ids_of(self, operand: object) -> Tensor:
        """Return the ids of another operand's vectors in this tensor's table. An ordinary tensor is added to it."""
        if not isinstance(operand, Tensor) or operand.shape[-1:] != self.shape[-1:]:
            raise _NeedsValues
        table = self._storage.table
        if isinstance(operand, LazyEmbeddings) and operand._storage.table is table and operand.is_lazy:
            return operand.ids
        vectors = gather_embeddings(operand, "").reshape(-1, operand.shape[-1]).clone()
        source = ReplicatedVectors(table.cp, partial(vectors.index_select, 0))
        return table.add(source, operand.shape[:-1])

    def _can_stay_lazy(self) -> bool:
        """Whether an operation can run on the ids now. They could not record that `no_grad` cuts off a gradient."""
        return self.is_lazy and (torch.is_grad_enabled() or not self._storage.grad_enabled)

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        name = operation_name(func)
        kwargs = kwargs or {}
        is_first_argument = bool(args) and isinstance(args[0], cls)
        if name in (_METADATA if is_first_argument else READS_METADATA_OF_OTHER):
            with plain_tensor_functions():
                return func(*args, **kwargs)
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        if all(x._can_stay_lazy() for x in operands):
            try:
                return _apply_to_ids(name, func, operands[0], args, kwargs)
            except _NeedsValues:
                pass
        args, kwargs = gather_embeddings((args, kwargs), name.strip("_"))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: object, types: object, args: tuple = (), kwargs: object = None) -> NoReturn:  # type: ignore[override]
        """Refuse code that has bypassed `__torch_function__`, and would read memory that does not exist."""
        raise RuntimeError(f"{func} got media features that hold no memory yet.")


def gather_embeddings(values: T, operation: str) -> T:
    """Replace the lazy embeddings and features in nested containers with full tensors, for the named operation."""
    return LazyEmbeddings.gather_all(values, operation)


def version_of(x: Tensor) -> int | None:
    """Return a counter that changes in place advance, if `x` has one. Asking torch would gather a lazy tensor."""
    if isinstance(x, LazyEmbeddings):
        return version_of(x.ids) if x.is_lazy else None
    return None if x.is_inference() else tensor_version(x)


# The operations that only move vectors. Each raises `_NeedsValues` for arguments with which it would do more.


def _apply_to_ids(name: str, function: TorchFunction, x: LazyEmbeddings, args: tuple, kwargs: dict[str, Any]) -> object:
    """Run one of torch's functions on ids. `x` is the first lazy tensor among its arguments."""
    if name in _JOINS:
        return _join(function, x, *args, **kwargs)
    if name == "where":
        return _where(x, args, kwargs)
    if not args or args[0] is not x:
        raise _NeedsValues
    args = args[1:]
    if name in _CASTS:
        return _cast(function, x, args, kwargs)
    if name.startswith("new_"):
        return _create(name, function, x, args, kwargs)
    if name in _RESHAPES:
        return _reshape(function, x, args, kwargs)
    if name in _SPLITS:
        return _split(name, function, x, args, kwargs)
    if name not in _OTHER_OPERATIONS or kwargs:
        raise _NeedsValues
    return _OTHER_OPERATIONS[name](x, *args)


def _join(
    function: TorchFunction, x: LazyEmbeddings, tensors: Sequence[Tensor], dim: int = 0, **options: object
) -> LazyEmbeddings:
    """Run `cat` or `stack` along an axis before the last."""
    if options or not 0 <= dim < x.ndim - 1 or any(tensor.dtype != x.dtype for tensor in tensors):
        raise _NeedsValues
    return x.with_ids(function([x.ids_of(tensor) for tensor in tensors], dim))


def _where(x: LazyEmbeddings, args: tuple, kwargs: dict[str, object]) -> LazyEmbeddings:
    """Run `torch.where`, if it chooses between complete vectors of one dtype."""
    if kwargs or len(args) != 3:
        raise _NeedsValues
    condition, if_true, if_false = args
    if any(getattr(choice, "dtype", None) != x.dtype for choice in (if_true, if_false)):
        raise _NeedsValues
    return x.with_ids(torch.where(_vector_mask(condition), x.ids_of(if_true), x.ids_of(if_false)))


def _cast(function: TorchFunction, x: LazyEmbeddings, args: tuple, kwargs: dict[str, object]) -> object:
    """Note a cast to a floating-point type, which the fetch will make. An empty tensor shows what the call does."""
    args, kwargs = tree_map_only(LazyEmbeddings, _prototype, (args, kwargs))
    prototype = _prototype(x)
    result = function(prototype, *args, **kwargs)
    if not isinstance(result, Tensor):  # `x.type()` returns a name
        return result
    if result.device != prototype.device or not result.is_floating_point():
        raise _NeedsValues
    return x if result is prototype else x.with_ids(x.ids.clone(), result.dtype)


def _create(name: str, function: TorchFunction, x: LazyEmbeddings, args: tuple, kwargs: dict[str, object]) -> Tensor:
    """Run a `new_*` method. Zero vectors of the same width are lazy, since a merge may go on to fill them."""
    args, kwargs = tree_map_only(LazyEmbeddings, _prototype, (args, kwargs))
    if name == "new_zeros" and not kwargs:
        sizes = args[0] if isinstance(args[0], Sequence) else args
        shape = list(map(int, sizes))
        if len(shape) > 1 and shape[-1] == x.shape[-1]:
            return x.with_ids(torch.full(shape[:-1], ZERO_ID))
    return function(_prototype(x), *args, **kwargs)


def _reshape(function: TorchFunction, x: LazyEmbeddings, args: tuple, kwargs: dict[str, object]) -> LazyEmbeddings:
    """Run a reshape that leaves the last axis alone."""
    shape = function(torch.empty(x.shape, device="meta"), *args, **kwargs).shape
    if shape[-1:] != x.shape[-1:]:
        raise _NeedsValues
    return x.with_ids(x.ids.reshape(shape[:-1]))


def _split(
    name: str, function: TorchFunction, x: LazyEmbeddings, args: tuple, kwargs: dict[str, Any]
) -> tuple[Tensor, ...]:
    """Run `split`, `chunk` or `unbind` along an axis before the last."""
    num_args_before_dim = 0 if name == "unbind" else 1
    positional_dim = args[-1] if len(args) > num_args_before_dim else 0
    dim = kwargs.get("dim", positional_dim)
    if not 0 <= dim < x.ndim - 1:
        raise _NeedsValues
    return tuple(map(x.with_ids, function(x.ids, *to_host(args), **to_host(kwargs))))


def _clone(x: LazyEmbeddings) -> LazyEmbeddings:
    return x.with_ids(x.ids.clone())


def _zeros_like(x: LazyEmbeddings) -> LazyEmbeddings:
    return x.with_ids(torch.full_like(x.ids, ZERO_ID))


def _masked_scatter(x: LazyEmbeddings, mask: Tensor, source: Tensor) -> LazyEmbeddings:
    is_replaced = _vector_mask(mask).expand(x.ids.shape)
    source_ids = x.ids_of(source)
    if source.dtype != x.dtype or source_ids.numel() < is_replaced.sum():
        raise _NeedsValues
    return x.with_ids(x.ids.masked_scatter(is_replaced, source_ids))


def _get_item(x: LazyEmbeddings, key: object) -> LazyEmbeddings:
    return x.with_ids(x.ids[_vector_key(x, key)])


def _set_item(x: LazyEmbeddings, key: object, value: object) -> None:
    x.ids[_vector_key(x, key)] = x.ids_of(value)


_OTHER_OPERATIONS: dict[str, Callable[..., LazyEmbeddings | None]] = {
    "clone": _clone,
    "zeros_like": _zeros_like,
    "masked_scatter": _masked_scatter,
    "__getitem__": _get_item,
    "__setitem__": _set_item,
}


def _prototype(x: LazyEmbeddings) -> Tensor:
    """Return an empty, ordinary tensor with the dtype and the device of `x`."""
    return torch.empty(0, dtype=x.dtype, device=x.device)


def _vector_mask(mask: object) -> Tensor:
    """Return one flag for each vector on the host, from a `[..., width]` mask that is broadcast along the width."""
    if type(mask) is not Tensor or mask.dtype != torch.bool or mask.ndim == 0:
        raise _NeedsValues
    is_broadcast = mask.shape[-1] <= 1 or mask.stride(-1) == 0
    if not is_broadcast:
        raise _NeedsValues
    return mask[..., 0].cpu()


def _vector_key(x: LazyEmbeddings, key: object) -> tuple:
    """Return the index into the ids that equals `x[key]`, if that takes complete vectors."""
    parts = tuple(key) if isinstance(key, tuple) else (key,)
    if any(part is Ellipsis or isinstance(part, LazyEmbeddings | bool | list) for part in parts):
        raise _NeedsValues
    num_axes = sum(map(_count_indexed_axes, parts))
    if num_axes < x.ndim:
        return to_host(parts)
    if num_axes == x.ndim and isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return to_host(parts[:-1])
    raise _NeedsValues


def _count_indexed_axes(part: object) -> int:
    """Return how many of a tensor's axes one part of an index uses up."""
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.ndim
    return 0 if part is None else 1
