"""Media that stay in host memory until a tower reads them, so that a rank uploads only the items that it encodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import hollow_tensor, no_torch_function, tree_map_only, written_arguments
from hf_cp_trainer.tensors import on_threads, side_stream, upload

LEAST_BYTES = 2**24  # smaller media are uploaded with the rest of the batch
PINNING_THREADS = 8  # one copies only 4 GB a second, and the device waits for the first chunk
MEDIA_WORDS = ("pixel", "features", "input_values")
_aten = torch.ops.aten


@dataclass(eq=False)
class _Storage:
    """What a tensor and its views share."""

    values: Tensor  # flat. They may have another type, and are cast as they are uploaded.
    is_private: bool = False  # neither the collator's tensor nor a cast reads them, so they can be written


class OnHost(Tensor):
    """To all code it is a tensor on the device. Views and casts leave it on the host, and anything else uploads it."""

    _storage: _Storage
    __torch_function__ = no_torch_function

    @classmethod
    def of(cls, host: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> "OnHost":
        extent = 1 + sum((size - 1) * stride for size, stride in zip(host.shape, host.stride(), strict=True))
        storage = _Storage(host.as_strided([extent if host.numel() else 0], [1]))
        return cls._new(storage, host, device, dtype or host.dtype)

    @classmethod
    def _new(cls, storage: _Storage, view: Tensor, device: torch.device, dtype: torch.dtype) -> "OnHost":
        offset = view.storage_offset() - storage.values.storage_offset()
        self = hollow_tensor(cls, view.shape, dtype, device, strides=view.stride(), storage_offset=offset)
        self._storage = storage
        return self

    @property
    def host(self) -> Tensor:
        values = self._storage.values
        return values.as_strided(self.shape, self.stride(), values.storage_offset() + self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, kwargs = args[0] if args else None, kwargs or {}
        if torch.Tag.inplace_view in func.tags:  # such as `squeeze_`, which changes only the shape
            return super().__torch_dispatch__(func, types, args, kwargs)
        if written := [x for x in written_arguments(func, args, kwargs) if isinstance(x, cls)]:
            for x in written:
                x._make_private()
            on_host, options = tree_map_only(Tensor, _host_value, (args, kwargs))
            func(*on_host, **options)
            return written[0]
        if isinstance(self, cls) and (result := self._on_host(func, args[1:], kwargs)) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, lambda x: upload(x.host, x.device).to(x.dtype), (args, kwargs))
        return func(*args, **kwargs)

    def _on_host(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that needs no upload, or else `NotImplemented`."""
        if func is _aten._to_copy.default:
            return self._copy(kwargs.get("device", self.device), kwargs.get("dtype") or self.dtype)
        if func is _aten.any.dim:  # how padding images are found
            return func(self.host, *args, **kwargs).to(self.device)
        if func is _aten.index.Tensor:
            return OnHost.of(func(self.host, *tree_map_only(Tensor, _host_value, args)), self.device, self.dtype)
        if func is _aten.view.dtype or not (func.is_view or func is _aten._unsafe_view.default):
            return NotImplemented
        if (result := func.decompose(self, *args, **kwargs)) is not NotImplemented:  # `to`, under inference mode
            return result
        views = func(self.host, *args, **kwargs)
        return tree_map_only(Tensor, lambda x: self._new(self._storage, x, self.device, self.dtype), views)

    def _make_private(self) -> None:
        storage = self._storage
        storage.values, storage.is_private = storage.values.to(self.dtype, copy=not storage.is_private), True

    def _copy(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if device.type == self.device.type and dtype != self.host.dtype and dtype.is_floating_point:
            self._storage.is_private = False
            return OnHost.of(self.host, self.device, dtype)
        return self.host.to(self.dtype).to(device, dtype, copy=True)

    def tolist(self) -> Any:
        return _host_value(self).tolist()

    def __deepcopy__(self, memo: dict) -> "OnHost":
        return OnHost.of(self.host.clone(), self.device, self.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _host_value(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OnHost({self.host!r})"


def _host_value(x: Tensor) -> Tensor:
    return x.host.to(x.dtype) if isinstance(x, OnHost) else x.cpu()


def stays_on_host(key: Any, x: Any, device: torch.device) -> bool:
    is_media = type(x) is Tensor and any(word in str(key) for word in MEDIA_WORDS) and x.is_floating_point()
    return is_media and device.type != "cpu" and x.is_cpu and x.nbytes >= LEAST_BYTES and not x.requires_grad


def media_left_on_host(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return {key: OnHost.of(x, device) if stays_on_host(key, x, device) else x for key, x in batch.items()}


def uploaded(values: Any) -> Any:
    """Upload each `OnHost` among the values on a stream of its own, beside the work that is already queued."""
    return tree_map_only(OnHost, _upload_aside, values)


def _upload_aside(x: OnHost) -> Tensor:
    if x.requires_grad or x.device.type != "cuda":
        return x.clone()
    with torch.cuda.stream(side := side_stream(x.device)), on_threads(PINNING_THREADS):
        result = upload(x.host, x.device)
    torch.cuda.current_stream().wait_stream(side)
    result.record_stream(torch.cuda.current_stream())
    return result.to(x.dtype)
