"""Edits of a part of a sharded weight, such as `weight.data[5].copy_(weight.data[6])`.

Along the sharded axis, a slice of a `DTensor` is a gathered copy, so torch silently loses a change to it.
It also loses an assignment to `.data`.
Here both reach the shards. They are collectives, so every rank must make them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hf_cp_trainer.compat.fsdp import local_part, whole_tensor
from hf_cp_trainer.compat.torch import plain_tensor_functions, tensor_version, tree_leaves, tree_map_only
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.weights.usable import sharded_like

SLICING_METHODS = ("__getitem__", "select", "narrow", "split", "chunk", "unbind")
_WORLDS: dict[DeviceMesh, Group] = {}  # of the meshes on which a prepared model's weights lie


@contextmanager
def edits_kept(model: nn.Module, world: Group) -> Iterator[None]:
    """Make edits work on the model's weights, on their gradients, and on any other tensor of their meshes.

    It is not undone, since other models may lie on the same meshes.
    """
    _WORLDS.update({x.device_mesh: world for x in model.parameters() if isinstance(x, DTensor)})
    _patch_dtensor()
    yield


@cache
def _patch_dtensor() -> None:
    methods = {name: _slicing(getattr(Tensor, name)) for name in SLICING_METHODS}
    for name, value in (methods | {"__setitem__": _set_item, "data": property(_get_data, _set_data)}).items():
        setattr(DTensor, name, value)


class _Slice(DTensor):
    """A gathered part of a sharded tensor, or a view of such a part. A change to it is written back."""

    __slots__ = ()
    write_back: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        slices = [x for x in tree_leaves((args, kwargs)) if isinstance(x, _Slice)]
        with plain_tensor_functions():
            versions = list(map(tensor_version, slices))
            result = func(*args, **kwargs or {})
            for part, version in zip(slices, versions, strict=True):
                if tensor_version(part) != version:
                    part.write_back()
                for output in tree_leaves(result):
                    if type(output) is DTensor and _share_memory(output, part):
                        _as_slice(output, part.write_back)
        return result


def _as_slice(part: Any, write_back: Callable[[], None]) -> None:
    part.__class__, part.write_back = _Slice, write_back


def _share_memory(first: DTensor, second: DTensor) -> bool:
    return local_part(first).untyped_storage() is local_part(second).untyped_storage()


def _is_ours(x: DTensor) -> bool:
    return type(x) is DTensor and x.device_mesh in _WORLDS


def _slicing(method: Callable[..., Any]) -> Callable[..., Any]:
    def sliced(x: DTensor, /, *args: Any, **kwargs: Any) -> Any:
        result = method(x, *args, **kwargs)
        if not _is_ours(x) or (x.requires_grad and torch.is_grad_enabled()):
            return result
        for number, part in enumerate(tree_leaves(result)):
            if not (part.is_inference() or _share_memory(part, x)):
                _as_slice(part, partial(_write_part, x, lambda y: method(y, *args, **kwargs), number, part.detach()))
        return result

    return sliced


def _write_part(x: DTensor, take: Callable[[Tensor], Any], number: int, part: DTensor) -> None:
    """`part` is result `number` of `take(x)`. If that would be a copy for a whole tensor too, nothing changes."""
    _edit(x, lambda whole: tree_leaves(take(whole))[number].copy_(whole_tensor(part)))


@torch.no_grad()
def _edit(x: DTensor, change: Callable[[Tensor], Any]) -> None:
    expect_all_for_weights(_WORLDS[x.device_mesh], "the code that edits a weight or a gradient")
    whole = whole_tensor(x)
    change(whole)
    x.copy_(sharded_like(x, whole))


def _set_item(x: DTensor, key: Any, value: Any) -> None:
    if not _is_ours(x):
        Tensor.__setitem__(x, key, value)
        return
    _edit(x, lambda whole: whole.__setitem__(*tree_map_only(DTensor, whole_tensor, (key, value))))


def _get_data(x: DTensor) -> Tensor:
    return Tensor.data.__get__(x)  # type: ignore[attr-defined]


def _set_data(x: DTensor, value: Tensor) -> None:
    if _is_ours(x) and (x.shape, x.dtype) == (value.shape, value.dtype):
        x.detach().copy_(value if isinstance(value, DTensor) else sharded_like(x, value))
    else:
        Tensor.data.__set__(x, value)  # type: ignore[attr-defined]
