"""Keeping the checkpointed layers' inputs in host memory, with the copies running beside the layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.torch import tensor_version
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.tensors import side_stream

MOST_PREFETCHED = 2**31  # bytes. A larger input's layer runs for so long that its copy need not hide.


class Offload:
    """One pass through the layers. An input leaves while its layer runs, and returns in the next layer's backward."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._previous = device, list[_OnHost]()

    @contextmanager
    def layer(self) -> Iterator[None]:
        """Wrap the call of a checkpoint function."""
        earlier, copies, sources = self._previous, list[_OnHost](), list[tuple[Tensor, int]]()
        self._previous = copies

        def pack(x: Tensor) -> Any:
            if x.device.type != self.device.type or x.ndim < 3 or not x.is_floating_point():
                return x.detach()
            sources.append((x, tensor_version(x)))
            copies.append(_OnHost(x))
            return copies[-1]

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _OnHost):
                return saved
            x = saved.take()
            while earlier:
                earlier.pop().prefetch()
            return x

        try:
            with saved_tensors_hooks(pack, unpack):
                yield
        finally:  # the device's copies may be freed from here on
            torch.get_device_module(self.device).current_stream().wait_stream(side_stream(self.device))
        if any(tensor_version(x) != version for x, version in sources):
            raise UnsupportedError("A layer changes its input in place, so it cannot be checkpointed. Change a copy.")
        sources.clear()


def checkpoint_on_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`checkpoint` for one layer on its own."""
    with Offload(next(x.device for x in args if isinstance(x, Tensor))).layer():
        return checkpoint(function, *args, **kwargs)


class _OnHost:
    def __init__(self, x: Tensor) -> None:
        self.device, self.host = x.device, torch.empty_like(x, device="cpu", pin_memory=x.device.type != "cpu")
        self._arriving: Tensor | None = None
        self._copy(self.host, x.detach())

    def prefetch(self) -> None:
        if self.host.nbytes <= MOST_PREFETCHED:
            self._fetch()

    def take(self) -> Tensor:
        x, self._arriving = self._fetch(), None
        torch.get_device_module(self.device).current_stream().wait_stream(side_stream(self.device))
        return x

    def _fetch(self) -> Tensor:
        if self._arriving is None:
            self._arriving = torch.empty_like(self.host, device=self.device)
            self._copy(self._arriving, self.host)
        return self._arriving

    def _copy(self, target: Tensor, x: Tensor) -> None:
        module, side = torch.get_device_module(self.device), side_stream(self.device)
        side.wait_stream(module.current_stream())
        with module.stream(side):
            target.copy_(x, non_blocking=True)

    def __del__(self) -> None:
        if self._arriving is not None:  # backward stopped before its layer, and the copy may still be writing
            self.take()
