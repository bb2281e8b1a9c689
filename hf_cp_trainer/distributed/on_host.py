"""Media that stay in host memory until a tower reads them, so that a rank uploads only the items that it encodes."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import Operator, hollow_tensor, no_torch_function, tree_map_only, written_arguments
from hf_cp_trainer.tensors import on_threads, side_stream, upload

MIN_BYTES = 2**24  # smaller media are uploaded with the rest of the batch
PINNING_THREADS = 8  # one thread copies only 4 GB a second, and the device waits for the first chunk
MEDIA_WORDS = ("pixel", "features", "input_values")  # a batch's key for media contains one of these
T = TypeVar("T")
_aten = torch.ops.aten


@dataclass(eq=False)
class _Storage:
    """The host memory that an `OnHost` and its views share.

    Args:
        values: Flat. They may have another dtype than the `OnHost`, and are cast as they are uploaded.
        is_private: No other tensor reads them, such as the collator's or a cast, so they may be written.
    """

    values: Tensor
    is_private: bool = False


class OnHost(Tensor):
    """A tensor that claims to be on the device, while its values are in host memory.

    Views, casts, indexing and in-place changes leave it on the host. Any other operation uploads it.
    """

    _storage: _Storage
    __torch_function__ = no_torch_function

    @classmethod
    def of(cls, host: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> "OnHost":
        """Wrap a host tensor, without a copy. It then appears to be on `device`, with `dtype`."""
        extent = 1 + sum((size - 1) * stride for size, stride in zip(host.shape, host.stride(), strict=True))
        storage = _Storage(host.as_strided([extent if host.numel() else 0], [1]))
        return cls._new(storage, host, device, dtype or host.dtype)

    @classmethod
    @torch.inference_mode(False)  # a view of an ordinary tensor must be ordinary too
    def _new(cls, storage: _Storage, view: Tensor, device: torch.device, dtype: torch.dtype) -> "OnHost":
        offset = view.storage_offset() - storage.values.storage_offset()
        self = hollow_tensor(cls, view.shape, dtype, device, strides=view.stride(), storage_offset=offset)
        self._storage = storage
        return self

    @property
    def host(self) -> Tensor:
        """The values, as an ordinary host tensor of the stored dtype."""
        values = self._storage.values
        return values.as_strided(self.shape, self.stride(), values.storage_offset() + self.storage_offset())

    @property
    def stored(self) -> list[Tensor]:
        """The ordinary host tensors that determine the values."""
        return [self.host]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:  # such as `squeeze_`, which changes only the shape
            return super().__torch_dispatch__(func, types, args, kwargs)

        written = [x for x in written_arguments(func, args, kwargs) if isinstance(x, cls)]
        if written:
            for x in written:
                x._make_private()
            host_args, host_kwargs = tree_map_only(Tensor, _host_value, (args, kwargs))
            func(*host_args, **host_kwargs)
            return written[0]

        if args and isinstance(args[0], cls):
            result = args[0]._run_on_host(func, args[1:], kwargs)
            if result is not NotImplemented:
                return result

        with torch.inference_mode(False) if func.is_view else nullcontext():  # as in `_new`
            args, kwargs = tree_map_only(cls, lambda x: upload(x.host, x.device).to(x.dtype), (args, kwargs))
            return func(*args, **kwargs)

    def _run_on_host(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Return the result of an operation that needs no upload, or else `NotImplemented`."""
        if func is _aten._to_copy.default:
            return self._copy(kwargs.get("device", self.device), kwargs.get("dtype") or self.dtype)
        if func is _aten.any.dim:  # how padding images are found
            return func(self.host, *args, **kwargs).to(self.device)
        if func is _aten.index.Tensor:
            return OnHost.of(func(self.host, *tree_map_only(Tensor, _host_value, args)), self.device, self.dtype)
        is_view = func.is_view or func is _aten._unsafe_view.default
        if func is _aten.view.dtype or not is_view:
            return NotImplemented
        decomposed = func.decompose(self, *args, **kwargs)  # under inference mode, `to` arrives here as a view
        if decomposed is not NotImplemented:
            return decomposed
        views = func(self.host, *args, **kwargs)
        return tree_map_only(Tensor, lambda x: self._new(self._storage, x, self.device, self.dtype), views)

    def _make_private(self) -> None:
        """Copy the values before the first write."""
        storage = self._storage
        storage.values = storage.values.to(self.dtype, copy=not storage.is_private)
        storage.is_private = True

    def _copy(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Run `Tensor.to`. A cast on the device is put off until the upload."""
        if device.type == self.device.type and dtype != self.host.dtype and dtype.is_floating_point:
            self._storage.is_private = False
            return OnHost.of(self.host, self.device, dtype)
        return self.host.to(self.dtype).to(device, dtype, copy=True)

    def tolist(self) -> list[Any]:
        return _host_value(self).tolist()

    def __deepcopy__(self, memo: dict[int, object]) -> "OnHost":
        return OnHost.of(self.host.clone(), self.device, self.dtype)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        reduced: tuple[Any, ...] = _host_value(self).__reduce_ex__(protocol)
        return reduced

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OnHost({self.host!r})"


def stored_values(x: Tensor) -> Tensor:
    """Return the values of `x` where they are, without a cast or an upload."""
    return x.host if isinstance(x, OnHost) and not x.requires_grad else x


def _host_value(x: Tensor) -> Tensor:
    return x.host.to(x.dtype) if isinstance(x, OnHost) else x.cpu()


def stays_on_host(key: object, x: object, device: torch.device) -> bool:
    """Whether this entry of a batch is a large media tensor that should not be uploaded with the rest."""
    if isinstance(x, OnHost):
        return True
    if device.type == "cpu" or type(x) is not Tensor:
        return False
    is_media = x.is_floating_point() and any(word in str(key) for word in MEDIA_WORDS)
    return is_media and x.is_cpu and x.nbytes >= MIN_BYTES and not x.requires_grad


def media_left_on_host(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the batch with each large media tensor as an `OnHost`."""
    large = [key for key, x in batch.items() if type(x) is Tensor and stays_on_host(key, x, device)]
    return {**batch, **{key: OnHost.of(batch[key], device) for key in large}}


def uploaded(values: T) -> T:
    """Upload each `OnHost` among the values on a stream of its own, beside the work that is already queued."""
    result: T = tree_map_only(OnHost, _upload_on_side_stream, values)
    return result


def _upload_on_side_stream(x: OnHost) -> Tensor:
    if x.requires_grad or x.device.type != "cuda":
        return x.clone()
    side = side_stream(x.device)
    with torch.cuda.stream(side), on_threads(PINNING_THREADS):
        result = upload(x.host, x.device)
    torch.cuda.current_stream().wait_stream(side)
    result.record_stream(torch.cuda.current_stream())
    return result.to(x.dtype)
