"""Keeping the checkpointed layers' inputs in host memory. The copies run on a side stream, beside the layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.torch import tensor_version
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.memory.pinned import POOL
from hf_cp_trainer.tensors import as_bytes, side_stream

MAX_PREFETCHED_BYTES = 2**31  # a larger input's layer runs for so long that the copy need not overlap with it


class Offload:
    """Offloads the inputs of the layers, for one pass through them.

    An input is copied to the host while its layer runs, and back while the backward of the layer after it runs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last_layers_copies: list[_HostCopy] = []

    @contextmanager
    def layer(self) -> Iterator[None]:
        """Wrap the call of one layer's checkpoint function, and offload the hidden states that it saves."""
        to_prefetch = self._last_layers_copies
        copies: list[_HostCopy] = []
        versions: list[tuple[Tensor, int]] = []  # this also keeps the tensors alive while they are copied
        self._last_layers_copies = copies

        def pack(x: Tensor) -> Tensor | _HostCopy:
            if x.device.type != self.device.type or x.ndim < 3 or not x.is_floating_point():
                return x.detach()
            versions.append((x, tensor_version(x)))
            copies.append(_HostCopy(x))
            return copies[-1]

        def unpack(saved: Tensor | _HostCopy) -> Tensor:
            if not isinstance(saved, _HostCopy):
                return saved
            x = saved.take()
            while to_prefetch:
                to_prefetch.pop().prefetch()
            return x

        try:
            with saved_tensors_hooks(pack, unpack):
                yield
        finally:  # the tensors on the device may be freed from here on
            _wait_for_copies(self.device)
        if any(tensor_version(x) != version for x, version in versions):
            raise UnsupportedError("A layer changes its input in place, so it cannot be checkpointed. Change a copy.")
        versions.clear()


def checkpoint_on_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call torch's `checkpoint` with the inputs offloaded. It sees only one layer, so it prefetches nothing."""
    device = next(x.device for x in args if isinstance(x, Tensor))
    with Offload(device).layer():
        return checkpoint(function, *args, **kwargs)


class _HostCopy:
    """A copy of a tensor in blocks of pinned host memory. Copying begins when it is created."""

    def __init__(self, x: Tensor) -> None:
        self.device = x.device
        self._layout = torch.empty_like(x, device="meta")  # it has the strides of `x`, less any gaps and overlaps
        self._blocks: list[Tensor] = []
        self._on_device: Tensor | None = None  # while it is being copied back
        source = x.detach() if x.stride() == self._layout.stride() else self._empty_on_device().copy_(x.detach())
        pieces = as_bytes(source).split(POOL.block_bytes)
        self._blocks = POOL.take(len(pieces), self.device)
        with _on_side_stream(self.device):
            for piece, block in zip(pieces, self._blocks, strict=True):
                block[: len(piece)].copy_(piece, non_blocking=True)
        if source.data_ptr() != x.data_ptr():  # this temporary is freed now
            _wait_for_copies(self.device)

    def prefetch(self) -> None:
        """Begin to copy it back to the device, unless it is very large."""
        if self._layout.nbytes <= MAX_PREFETCHED_BYTES:
            self._start_fetch()

    def take(self) -> Tensor:
        """Return it on the device, ready for the current stream."""
        x = self._start_fetch()
        self._on_device = None
        _wait_for_copies(self.device)
        return x

    def _start_fetch(self) -> Tensor:
        if self._on_device is None:
            self._on_device = self._empty_on_device()
            with _on_side_stream(self.device):
                for piece, block in zip(as_bytes(self._on_device).split(POOL.block_bytes), self._blocks, strict=True):
                    piece.copy_(block[: len(piece)], non_blocking=True)
        return self._on_device

    def _empty_on_device(self) -> Tensor:
        return torch.empty_like(self._layout, device=self.device)

    def __del__(self) -> None:
        if self._on_device is not None:  # backward stopped before its layer, and the copy may still be writing
            self.take()
        POOL.give_back(self._blocks)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """Queue the block's copies on the side stream, after all the work that the current stream has so far."""
    device_module = torch.get_device_module(device)
    stream = side_stream(device)
    stream.wait_stream(device_module.current_stream())
    with device_module.stream(stream):
        yield


def _wait_for_copies(device: torch.device) -> None:
    """Make the current stream wait for the side stream. The host does not wait."""
    torch.get_device_module(device).current_stream().wait_stream(side_stream(device))
