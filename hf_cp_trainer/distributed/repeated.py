"""A batch's media in which some images or videos repeat, stored once."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import Operator, hollow_tensor, tree_map_only
from hf_cp_trainer.distributed.on_host import OnHost

_aten = torch.ops.aten
_ALONG_ONE_AXIS = (_aten.slice.Tensor, _aten.select.int, _aten.unsqueeze.default)


class RepeatedMedia(OnHost):
    """Stands for `distinct[order]`, which has the shape that the model expects, and takes the memory of `distinct`.

    Choosing among its entries, moving it and casting it only change the order or what it claims to be. Any other
    operation gets the real values. It cannot be changed in place.

    Attributes:
        distinct: `[entries, ...]`, on the host.
        order: On the host. Its shape is that of the leading axes.
    """

    distinct: Tensor
    order: Tensor

    @classmethod
    def concatenate(cls, parts: Sequence[Tensor], order: Sequence[int]) -> "RepeatedMedia":
        """Return `torch.cat([parts[i] for i in order])`."""
        bounds = list(accumulate(map(len, parts), initial=0))
        index = torch.cat([torch.arange(bounds[i], bounds[i + 1]) for i in order])
        distinct = parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
        return _make(distinct.contiguous(), index, distinct.device, distinct.dtype)

    @property
    def host(self) -> Tensor:
        """The values, as an ordinary host tensor. That is a view if the entries are consecutive."""
        index = self.order.flatten()
        if len(index) and bool((index.diff() == 1).all()):
            return self.distinct[int(index[0]) : int(index[-1]) + 1].view(self.shape)
        return self.distinct[self.order]

    @property
    def stored(self) -> list[Tensor]:
        return [self.distinct, self.order]

    def _run_on_host(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        num_leading = self.order.ndim
        if func is _aten._to_copy.default:
            dtype = kwargs.get("dtype") or self.dtype
            if dtype == self.dtype or (dtype.is_floating_point and self.dtype.is_floating_point):
                return _make(self.distinct, self.order, kwargs.get("device", self.device), dtype)
        elif func in (_aten.detach.default, _aten.alias.default):
            return self._with(self.distinct, self.order)
        elif func in _ALONG_ONE_AXIS and args and 0 <= args[0] < num_leading:
            return self._with(self.distinct, func(self.order, *args))
        elif func is _aten.index.Tensor and len(args[0]) == 1 and args[0][0].ndim <= num_leading:
            return self._with(self.distinct, func(self.order, tree_map_only(Tensor, Tensor.cpu, args[0])))
        elif func in (_aten.view.default, _aten._unsafe_view.default):
            return self._view(torch.empty(self.shape, device="meta").view(args[0]).shape)
        elif func is _aten.any.dim and args == (num_leading,) and self.distinct.ndim == 2:  # finds padding images
            return self.distinct.any(1)[self.order].to(self.device)
        elif func.is_view:
            return func.decompose(self, *args, **kwargs)  # under inference mode, `to` and `flatten` arrive here
        return NotImplemented

    def _view(self, shape: torch.Size) -> object:
        """Return a view whose last axes make up an entry or an equal part of one, or else `NotImplemented`."""
        for split in range(1, len(shape)):
            num_parts, remainder = divmod(math.prod(shape[:split]), max(1, self.order.numel()))
            if num_parts and not remainder:  # as when the frames of `[videos, frames, ...]` become the entries
                order = self.order[..., None] * num_parts + torch.arange(num_parts)
                return self._with(self.distinct.view(-1, *shape[split:]), order.reshape(shape[:split]))
        return NotImplemented

    def _with(self, distinct: Tensor, index: Tensor) -> "RepeatedMedia":
        return _make(distinct, index, self.device, self.dtype)

    def _make_private(self) -> None:
        raise ValueError("Media that repeat in a batch cannot be changed in place. Change a copy of them.")

    def __deepcopy__(self, memo: dict[int, object]) -> "RepeatedMedia":
        return self._with(self.distinct, self.order)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _make, (self.distinct, self.order, self.device, self.dtype)


@torch.inference_mode(False)  # a view of an ordinary tensor must be ordinary too
def _make(distinct: Tensor, index: Tensor, device: torch.device, dtype: torch.dtype) -> RepeatedMedia:
    media = hollow_tensor(RepeatedMedia, (*index.shape, *distinct.shape[1:]), dtype, device)
    media.distinct = distinct
    media.order = index
    return media
