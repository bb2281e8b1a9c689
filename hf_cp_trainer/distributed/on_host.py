"""Media that stay in host memory until a tower reads them, so that a rank uploads only the items that it encodes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import hollow_tensor, no_torch_function, tree_map_only, written_arguments
from hf_cp_trainer.tensors import side_stream, upload

LEAST_BYTES = 2**24  # smaller media are uploaded with the rest of the batch
MEDIA_WORDS = ("pixel", "features", "input_values")
_aten = torch.ops.aten


class OnHost(Tensor):
    """To all code it is a tensor on the device. Views and casts leave it on the host, and anything else uploads it."""

    host: Tensor  # it may have another type, and is cast as it is uploaded
    __torch_function__ = no_torch_function

    @classmethod
    def of(cls, host: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> "OnHost":
        self = hollow_tensor(
            cls, host.shape, dtype or host.dtype, device, strides=host.stride(), storage_offset=host.storage_offset()
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, kwargs = args[0] if args else None, kwargs or {}
        if written := [x for x in written_arguments(func, args, kwargs) if isinstance(x, cls)]:
            for x in written:
                x.host = x.host.to(x.dtype)
            on_host, options = tree_map_only(Tensor, _host_value, (args, kwargs))
            func(*on_host, **options)
            return written[0]
        if isinstance(self, cls):
            if func is _aten._to_copy.default:
                return self._copy(kwargs.get("device", self.device), kwargs.get("dtype") or self.dtype)
            if func.is_view or func in (_aten.index.Tensor, _aten._unsafe_view.default):
                result = func(self.host, *tree_map_only(Tensor, _host_value, args[1:]), **kwargs)
                return tree_map_only(Tensor, lambda x: cls.of(x, self.device, self.dtype), result)
            if func is _aten.any.dim:  # how padding images are found
                return func(self.host, *args[1:], **kwargs).to(self.device)
        args, kwargs = tree_map_only(cls, lambda x: upload(x.host, x.device).to(x.dtype), (args, kwargs))
        return func(*args, **kwargs)

    def _copy(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if device.type == self.device.type and dtype != self.host.dtype and dtype.is_floating_point:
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
    with torch.cuda.stream(side := side_stream(x.device)):
        result = upload(x.host, x.device)
    torch.cuda.current_stream().wait_stream(side)
    result.record_stream(torch.cuda.current_stream())
    return result.to(x.dtype)
