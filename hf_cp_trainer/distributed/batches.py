"""Giving the ranks of a group one batch, and noticing cheaply whether they have it already."""

import hashlib
from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import tree_flatten, tree_leaves, tree_map_only
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.on_host import OnHost
from hf_cp_trainer.distributed.randomness import share_random_state
from hf_cp_trainer.tensors import as_bytes, pad_first_axis

SAMPLED_BYTES, SAMPLED_RUN = 2**26, 61
PIECE = 2**26  # elements of a host tensor that pass through the device at a time
FOLD = 509  # the width at which a tensor's words are laid out to be summed


def same_for_group(group: Group, batches: list[Any]) -> list[Any]:
    """Return the first rank's batches, and take over its random state. Only what differs is sent."""
    if group.size == 1:
        return batches
    drew_alike = share_random_state(group)
    if group.all_equal(fingerprint(batches, samples=drew_alike)):
        return batches
    return [like(next(iter(batches), None), batch) for batch in broadcast_batches(group, batches)]


def fingerprint(batches: list[Any], samples: bool = False) -> int:
    """A hash that changes when values change or move. It reads each tensor where it lies, or `samples` a large one."""
    digest = hashlib.blake2b(digest_size=7)
    for leaf in tree_leaves(_plain(batches, ordered=True)):
        if isinstance(leaf, Tensor):
            values = leaf.host if isinstance(leaf, OnHost) else leaf.detach()
            data = as_bytes((_sample(values) if samples else values).contiguous())
            data = data if data.storage_offset() % 8 == 0 else data.clone()
            whole = len(data) // (8 * FOLD) * 8 * FOLD
            blocks = (data[:whole], pad_first_axis(data[whole:], 8 * FOLD))
            sums = [
                block.view(torch.int64).view(-1, FOLD).sum(axis) for block in blocks if len(block) for axis in (0, 1)
            ]
            digest.update(repr((leaf.shape, leaf.dtype)).encode() + torch.cat(sums).cpu().numpy().tobytes())
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            digest.update(leaf.tobytes())
        else:  # an object's address would differ between ranks that agree
            digest.update(repr(leaf if isinstance(leaf, str | bytes | int | float) else type(leaf)).encode())
    return int.from_bytes(digest.digest(), "big")


def _sample(x: Tensor) -> Tensor:
    """Short runs, evenly spread. An augmentation of one frame in thousands still meets many of them."""
    step = x.nbytes // SAMPLED_BYTES | 1  # odd, so that it does not fall in with the width of a row
    if step == 1 or not (x.is_floating_point() and x.is_contiguous()):
        return x
    return x.view(-1).unfold(0, SAMPLED_RUN, step * SAMPLED_RUN)


@dataclass
class _Slot:
    shape: torch.Size
    dtype: torch.dtype
    on_host: bool


def broadcast_batches(group: Group, batches: list[Any], source: int = 0) -> list[Any]:
    """Return rank `source`'s batches on every rank. Media that it holds on the host stay on the host."""
    batches, is_source = _plain(batches), group.rank == source
    tensors = iter([leaf for leaf in tree_leaves(batches) if isinstance(leaf, Tensor)])
    slots = tree_map_only(Tensor, lambda x: _Slot(x.shape, x.dtype, isinstance(x, OnHost)), batches)

    def fill(slot: _Slot) -> Tensor:
        own: Any = next(tensors) if is_source else None
        if not slot.on_host:
            buffer = own if is_source else torch.empty(slot.shape, dtype=slot.dtype, device=group.device)
            return group.broadcast(buffer, source)
        host = own.host.to(slot.dtype).contiguous() if is_source else torch.empty(slot.shape, dtype=slot.dtype)
        for piece in host.view(-1).split(PIECE):
            arrived = group.broadcast(piece, source)
            if not is_source:
                piece.copy_(arrived)
        return OnHost.of(host, group.device)

    return tree_map_only(_Slot, fill, group.broadcast_object(slots, source))


def _plain(value: Any, ordered: bool = False) -> Any:
    """Turn mappings of any class into what torch's tree functions look inside."""
    if isinstance(value, Mapping):
        pairs = [(key, _plain(item, ordered)) for key, item in value.items()]
        return sorted(pairs, key=lambda pair: str(pair[0])) if ordered else dict(pairs)
    return type(value)(_plain(item, ordered) for item in value) if type(value) in (list, tuple) else value


def like(original: Any, batch: Any) -> Any:
    """Give `batch` the class of `original`, such as `BatchEncoding`."""
    return type(original)(batch) if isinstance(original, UserDict) else batch


def broadcast_keeping_devices(group: Group, value: Any) -> Any:
    """The first rank's value. A tensor on its device comes to this rank's, not to the one that pickle would name."""
    is_on_device = [isinstance(x, Tensor) and x.device.type != "cpu" for x in tree_leaves(value)]
    on_host, is_on_device = group.broadcast_object((tree_map_only(Tensor, Tensor.cpu, value), is_on_device))
    if group.rank == 0:
        return value
    leaves, structure = tree_flatten(on_host)
    return structure.unflatten(
        [x.to(group.device) if moves else x for x, moves in zip(leaves, is_on_device, strict=True)]
    )
