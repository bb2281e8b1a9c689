"""Gives all ranks of a group the same batch. A cheap hash shows whether they have it already."""

import hashlib
from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import tree_flatten, tree_leaves, tree_map_only
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.on_host import OnHost
from hf_cp_trainer.distributed.randomness import share_random_state
from hf_cp_trainer.tensors import as_bytes, pad_first_axis

T = TypeVar("T")

SAMPLED_BYTES = 2**26  # about this much of a large tensor is hashed, if it is sampled
SAMPLED_RUN = 61  # the consecutive elements of one sample
PIECE = 2**26  # the elements of a host tensor that pass through the device at a time
CHECKSUM_WIDTH = 509  # a tensor is summed as a matrix of 8-byte words with this many columns


def same_for_group(group: Group, batches: list[T]) -> list[T]:
    """Return the first rank's batches on every rank, and copy its random state. Equal batches are not sent."""
    if group.size == 1:
        return batches
    had_same_random_state = share_random_state(group)
    if group.all_equal(fingerprint(batches, samples=had_same_random_state)):
        return batches
    own_example = next(iter(batches), None)
    return [like(own_example, batch) for batch in broadcast_batches(group, batches)]


def fingerprint(batches: list[T], samples: bool = False) -> int:
    """Return a 56-bit hash that changes when values change or move.

    Args:
        batches: Nested lists and mappings. Each tensor is read on its own device.
        samples: Whether only samples of large floating-point tensors are read.
    """
    digest = hashlib.blake2b(digest_size=7)
    for leaf in tree_leaves(_as_builtins(batches, sorts_keys=True)):
        if isinstance(leaf, Tensor):
            digest.update(repr((leaf.shape, leaf.dtype)).encode())
            for values in leaf.stored if isinstance(leaf, OnHost) else [leaf.detach()]:
                digest.update(_checksums(_sample(values) if samples else values))
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
        else:  # its `repr` may hold an address, which differs between ranks that agree
            digest.update(repr(type(leaf)).encode())
    return int.from_bytes(digest.digest(), "big")


def _checksums(x: Tensor) -> bytes:
    """Read the tensor's bytes as a matrix of integers, and return its sums along both axes."""
    data = as_bytes(x.contiguous())
    if data.storage_offset() % 8:
        data = data.clone()
    line_bytes = 8 * CHECKSUM_WIDTH
    aligned_bytes = len(data) // line_bytes * line_bytes
    sums = []
    for block in (data[:aligned_bytes], pad_first_axis(data[aligned_bytes:], line_bytes)):
        if len(block):
            matrix = block.view(torch.int64).view(-1, CHECKSUM_WIDTH)
            sums += [matrix.sum(0), matrix.sum(1)]
    return torch.cat(sums).cpu().numpy().tobytes()


def _sample(x: Tensor) -> Tensor:
    """Return short, evenly spaced runs of a large tensor. Changing one frame in thousands still changes many."""
    stride = x.nbytes // SAMPLED_BYTES | 1  # odd, so that the runs do not line up with the last axis
    if stride == 1 or not (x.is_floating_point() and x.is_contiguous()):
        return x
    return x.view(-1).unfold(0, SAMPLED_RUN, stride * SAMPLED_RUN)


@dataclass
class _TensorSpec:
    """Takes a tensor's place while the batch's structure is broadcast."""

    shape: torch.Size
    dtype: torch.dtype
    is_on_host: bool

    @classmethod
    def of(cls, x: Tensor) -> "_TensorSpec":
        return cls(x.shape, x.dtype, isinstance(x, OnHost))


def broadcast_batches(group: Group, batches: list[T], source: int = 0) -> list[T]:
    """Return the batches of rank `source` on every rank, with mappings as dicts. Media on the host stay there."""
    batches = _as_builtins(batches)
    own_tensors = iter([leaf for leaf in tree_leaves(batches) if isinstance(leaf, Tensor)])
    structure = group.broadcast_object(tree_map_only(Tensor, _TensorSpec.of, batches), source)

    def broadcast_tensor(spec: _TensorSpec) -> Tensor:
        own = next(own_tensors) if group.rank == source else None
        if spec.is_on_host:
            return _broadcast_on_host(group, spec, own, source)
        if own is None:
            own = torch.empty(spec.shape, dtype=spec.dtype, device=group.device)
        return group.broadcast(own, source)

    received: list[T] = tree_map_only(_TensorSpec, broadcast_tensor, structure)
    return received


def _broadcast_on_host(group: Group, spec: _TensorSpec, own: Tensor | None, source: int) -> OnHost:
    """Broadcast a host tensor through the device, piece by piece. Only the source has `own`."""
    if isinstance(own, OnHost):
        host = own.host.to(spec.dtype).contiguous()
    else:
        host = torch.empty(spec.shape, dtype=spec.dtype)
    for piece in host.view(-1).split(PIECE):
        received = group.broadcast(piece, source)
        if group.rank != source:
            piece.copy_(received)
    return OnHost.of(host, group.device)


def _as_builtins(value: Any, sorts_keys: bool = False) -> Any:
    """Turn mappings of any class into dicts, or sorted pairs, so that torch's tree functions look inside them."""
    if isinstance(value, Mapping):
        pairs = [(key, _as_builtins(item, sorts_keys)) for key, item in value.items()]
        return sorted(pairs, key=lambda pair: str(pair[0])) if sorts_keys else dict(pairs)
    if type(value) in (list, tuple):
        return type(value)(_as_builtins(item, sorts_keys) for item in value)
    return value


def like(original: object, batch: Any) -> Any:
    """Give `batch` the class of `original`, if that is a `UserDict` such as `BatchEncoding`."""
    return type(original)(batch) if isinstance(original, UserDict) else batch


def broadcast_keeping_devices(group: Group, value: T | None) -> T:
    """Return the first rank's value. Tensors on its GPU arrive on this rank's GPU, and not on the one pickle names."""
    is_on_device = [isinstance(x, Tensor) and x.device.type != "cpu" for x in tree_leaves(value)]
    on_host = tree_map_only(Tensor, Tensor.cpu, value)
    on_host, is_on_device = group.broadcast_object((on_host, is_on_device))
    if group.rank == 0:
        return cast(T, value)
    leaves, structure = tree_flatten(on_host)
    moved = [x.to(group.device) if moves else x for x, moves in zip(leaves, is_on_device, strict=True)]
    result: T = structure.unflatten(moved)
    return result
