"""Embeddings and features that hold no memory, on which the model's own merge runs.

Each has a row number where the real tensor has a row. Operations that only move whole rows move those numbers, so at
the decoder each rank knows which rows its tokens need. Any other operation gets the real tensor, on every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import hollow_tensor, plain_tensor_functions, tensor_version, tree_leaves, tree_map_only
from hf_cp_trainer.media.routing import ZERO, Replicated, RowTable, Source

_DESCRIBE = frozenset({
    "shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested", "size", "dim", "numel",
    "__len__", "is_floating_point", "element_size", "requires_grad",
})  # fmt: skip
_TAKE_A_TEMPLATE = frozenset({"expand_as", "view_as", "reshape_as", "type_as", "to"})  # as their second argument
_CASTS = frozenset({"to", "type", "type_as", "float", "double", "bfloat16", "half", "contiguous"})
_RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})


class _NotByRows(Exception):
    """The operation needs the real tensor."""


@dataclass(eq=False)
class _Storage:
    """What a tensor and its views share."""

    table: RowTable
    numbers: Tensor
    learns: bool
    real: Tensor | None = None  # from the first operation that needed it


class LazyRows(Tensor):
    """`[..., width]`, with `numbers` `[...]` on the host."""

    numbers: Tensor
    _storage: _Storage

    @classmethod
    def of(cls, table: RowTable, source: Source, shape: Sequence[int], dtype: torch.dtype) -> "LazyRows":
        numbers = table.add(source, shape[:-1])
        return cls._new(_Storage(table, numbers, torch.is_grad_enabled()), numbers, shape[-1], dtype)

    @classmethod
    def _new(cls, storage: _Storage, numbers: Tensor, width: int, dtype: torch.dtype) -> "LazyRows":
        self = hollow_tensor(cls, (*numbers.shape, width), dtype, storage.table.cp.device)
        self.numbers, self._storage = numbers, storage
        return self

    @property
    def is_lazy(self) -> bool:
        return self._storage.real is None

    def own_rows(self, wanted: Sequence[Tensor]) -> Tensor:
        """Return this rank's rows, given each rank's places among all of them."""
        numbers = self.numbers.flatten()
        return self._storage.table.fetch([numbers[places] for places in wanted], self.shape[-1], self.dtype)

    def gathered(self, operation: str) -> Tensor:
        storage, numbers, width = self._storage, self.numbers, self.shape[-1]
        if storage.real is None:
            storage.table.on_gather(operation)
            with torch.set_grad_enabled(storage.learns):
                storage.real = storage.table.fetch(
                    [storage.numbers.flatten()] * storage.table.cp.size, width, self.dtype
                )
                storage.real = storage.real.clone()  # not a view, so that it can be changed in place
        strides = [*(stride * width for stride in numbers.stride()), 1]
        return storage.real.as_strided(self.shape, strides, (numbers.storage_offset() or 0) * width)

    def like(self, numbers: Tensor, dtype: torch.dtype | None = None) -> "LazyRows":
        """A view if `numbers` is a view of this tensor's, and else a tensor of its own."""
        storage = self._storage
        if numbers.untyped_storage().data_ptr() != storage.numbers.untyped_storage().data_ptr():
            numbers = numbers.clone(memory_format=torch.contiguous_format)
            storage = _Storage(storage.table, numbers, torch.is_grad_enabled())
        return self._new(storage, numbers, self.shape[-1], dtype or self.dtype)

    def numbers_of(self, x: Any) -> Tensor:
        """Those of another operand, which may be a real tensor."""
        if not isinstance(x, Tensor) or x.shape[-1:] != self.shape[-1:]:
            raise _NotByRows
        if isinstance(x, LazyRows) and x._storage.table is self._storage.table and x.is_lazy:
            return x.numbers
        table, rows = self._storage.table, made_real(x, "").reshape(-1, x.shape[-1]).clone()
        return table.add(Replicated(table.cp, partial(rows.index_select, 0)), x.shape[:-1])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyRows(size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = (
            getattr(func.__self__, "__name__", "") if func.__name__ == "__get__" else func.__name__,
            kwargs or {},
        )
        if name in (_DESCRIBE if args and isinstance(args[0], cls) else _TAKE_A_TEMPLATE):
            with plain_tensor_functions():
                return func(*args, **kwargs)
        lazies = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        if all(x.is_lazy and x._storage.learns <= torch.is_grad_enabled() for x in lazies):
            try:
                return _by_rows(name, func, lazies[0], args, kwargs)
            except _NotByRows:
                pass
        args, kwargs = made_real((args, kwargs), name.strip("_"))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} got media features that hold no memory yet.")


def made_real(values: Any, operation: str) -> Any:
    if not any(isinstance(x, LazyRows) for x in tree_leaves(values)):
        return values
    return tree_map_only(LazyRows, lambda x: x.gathered(operation), values)


def version_of(x: Tensor) -> int | None:
    """A counter that changes in place advance, if there is one. Asking torch for it would gather lazy rows."""
    if isinstance(x, LazyRows):
        return version_of(x.numbers) if x.is_lazy else None
    return None if x.is_inference() else tensor_version(x)


def _by_rows(name: str, func: Any, some: LazyRows, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`some` is one of the lazy operands."""
    if name in ("cat", "concat", "stack", "where"):
        return _where(some, *args, **kwargs) if name == "where" else _join(func, some, *args, **kwargs)
    if not args or args[0] is not some:
        raise _NotByRows
    if name in _CASTS or name.startswith("new_"):
        return _from_sample(name, func, some, args[1:], kwargs)
    if name in _RESHAPES:
        shape = func(torch.empty(some.shape, device="meta"), *args[1:], **kwargs).shape
        if shape[-1:] != some.shape[-1:]:
            raise _NotByRows
        return some.like(some.numbers.reshape(shape[:-1]))
    if name in ("split", "split_with_sizes", "chunk", "unbind"):
        dim = kwargs.get("dim", args[-1] if len(args) > 1 + (name != "unbind") else 0)
        if not 0 <= dim < some.ndim - 1:
            raise _NotByRows
        return tuple(map(some.like, func(some.numbers, *_on_host(args[1:]), **_on_host(kwargs))))
    operation = _OPERATIONS.get(name)
    if operation is None or kwargs:
        raise _NotByRows
    return operation(*args)


def _from_sample(name: str, func: Any, x: LazyRows, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Casts and factories."""
    args, kwargs = tree_map_only(LazyRows, _sample, (args, kwargs))
    if name == "new_zeros" and not kwargs:
        shape = list(map(int, args[0] if isinstance(args[0], Sequence) else args))
        if len(shape) > 1 and shape[-1] == x.shape[-1]:
            return x.like(torch.full(shape[:-1], ZERO))
    result = func(sample := _sample(x), *args, **kwargs)
    if name.startswith("new_") or not isinstance(result, Tensor):
        return result
    if result.device != sample.device or not result.is_floating_point():
        raise _NotByRows
    return x if result is sample else x.like(x.numbers.clone(), result.dtype)


def _sample(x: LazyRows) -> Tensor:
    return torch.empty(0, dtype=x.dtype, device=x.device)


def _join(func: Any, some: LazyRows, tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> LazyRows:
    if options or not 0 <= dim < some.ndim - 1 or any(x.dtype != some.dtype for x in tensors):
        raise _NotByRows
    return some.like(func([some.numbers_of(x) for x in tensors], dim))


def _where(some: LazyRows, *args: Any, **options: Any) -> LazyRows:
    if options or len(args) != 3 or any(getattr(x, "dtype", None) != some.dtype for x in args[1:]):
        raise _NotByRows
    return some.like(torch.where(_row_mask(args[0]), some.numbers_of(args[1]), some.numbers_of(args[2])))


def _scatter(x: LazyRows, mask: Tensor, source: Tensor) -> LazyRows:
    chosen, rows = _row_mask(mask).expand(x.numbers.shape), x.numbers_of(source)
    if source.dtype != x.dtype or rows.numel() < chosen.sum():
        raise _NotByRows
    return x.like(x.numbers.masked_scatter(chosen, rows))


def _assign(x: LazyRows, key: Any, value: Any) -> None:
    x.numbers[_row_key(x, key)] = x.numbers_of(value)


def _row_mask(mask: Any) -> Tensor:
    """A mask that is the same along the width."""
    if (
        type(mask) is not Tensor
        or mask.dtype != torch.bool
        or not mask.ndim
        or (mask.shape[-1] > 1 and mask.stride(-1))
    ):
        raise _NotByRows
    return mask[..., 0].cpu()


def _row_key(x: LazyRows, key: Any) -> tuple:
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(part is Ellipsis or isinstance(part, LazyRows | bool | list) for part in parts):
        raise _NotByRows
    axes = sum(part.ndim if getattr(part, "dtype", None) == torch.bool else part is not None for part in parts)
    if axes == x.ndim and isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return _on_host(tuple(parts[:-1]))
    if axes >= x.ndim:
        raise _NotByRows
    return _on_host(tuple(parts))


def _on_host(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, values)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "clone": lambda x: x.like(x.numbers.clone()),
    "zeros_like": lambda x: x.like(torch.full_like(x.numbers, ZERO)),
    "masked_scatter": _scatter,
    "__getitem__": lambda x, key: x.like(x.numbers[_row_key(x, key)]),
    "__setitem__": _assign,
}
