"""What happens between a collator and the device: large media stay on the host, and a node may collate only once.

The collators here may run in a worker process. They return an object on which Accelerate calls `to(device)` in the
rank's own process, and that call finishes the work.
"""

import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, get_worker_info

from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.batches import like
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.on_host import media_left_on_host, stays_on_host
from hf_cp_trainer.integrations.accelerate import batch_files
from hf_cp_trainer.integrations.accelerate.batch_files import BatchFile, map_batch

Collator = Callable[[list], object]

# A group cannot be pickled, so a batch that comes from a worker process names its group by a key of this dict.
_GROUPS: "WeakValueDictionary[int, Group]" = WeakValueDictionary()


def wrap_collator(loader: DataLoader, peers: Group, collate_once: bool | None, has_towers: bool) -> None:
    """Wrap the collator of a loader that Accelerate has prepared, if that loader puts its batches on the device.

    Args:
        loader: The prepared loader, which is changed in place.
        peers: The ranks that share a batch.
        collate_once: The option of `ContextParallelConfig`.
        has_towers: Whether a model takes media.
    """
    if not isinstance(loader, DataLoaderShard) or loader.device is None:
        return
    collate = loader.collate_fn
    if isinstance(collate, _CollateOnce | _CollateOnEachRank):
        return
    if collate_once is None:
        collate_once = _decodes_media(collate)
    if collate_once and batch_files.IS_SUPPORTED:
        _GROUPS[id(peers)] = peers
        is_leader = _node_leader(peers) == peers.rank
        loader.base_dataloader.collate_fn = _CollateOnce(collate, id(peers), peers.size, is_leader)
    elif has_towers:
        loader.base_dataloader.collate_fn = _CollateOnEachRank(collate, peers.device)


def chat_collator_in(collate: Collator) -> ChatCollator | None:
    """Return the `ChatCollator` that a collator is or wraps. `Trainer`'s wrapper holds it as `data_collator`."""
    while hasattr(collate, "data_collator"):
        collate = collate.data_collator
    return collate if isinstance(collate, ChatCollator) else None


def _decodes_media(collate: Collator) -> bool:
    collator = chat_collator_in(collate)
    return collator is not None and collator.processor is not collator.tokenizer


def _node_leader(peers: Group) -> int:
    """Return the first of the group's ranks on this node."""
    local_rank = int(os.environ.get("LOCAL_RANK", peers.rank))
    return max(0, peers.rank - local_rank)


@dataclass
class _CollateOnEachRank:
    """Collates as usual, and keeps the loader from pinning or uploading large media."""

    collate: Collator
    device: torch.device

    def __call__(self, examples: list) -> object:
        batch = self.collate(examples)
        if isinstance(batch, Mapping) and any(stays_on_host(key, x, self.device) for key, x in batch.items()):
            return _UnpinnedBatch(batch)
        return batch


@dataclass
class _CollateOnce:
    """On each node, the first rank of a CP group collates into a file in memory, and all its ranks map that."""

    collate: Collator
    group_key: int
    group_size: int
    is_leader: bool

    def __call__(self, examples: list) -> "_SharedBatch | _UnpinnedBatch":
        if not self.is_leader:
            return _SharedBatch(self.group_key)
        if self.group_size == 1 and get_worker_info() is None:  # no other process needs it
            return _UnpinnedBatch(self.collate(examples))
        try:
            return _SharedBatch(self.group_key, BatchFile.write(self.collate(examples)))
        except Exception:
            return _SharedBatch(self.group_key, error=traceback.format_exc())


@dataclass
class _UnpinnedBatch:
    """Hides a batch from the loader's pinning. Its large media stay on the host when the rest is uploaded."""

    batch: object

    def to(self, device: torch.device, non_blocking: bool = False) -> object:
        if not isinstance(self.batch, Mapping):
            return send_to_device(self.batch, device, non_blocking)
        batch = media_left_on_host(self.batch, torch.device(device))
        return like(self.batch, send_to_device(batch, device, non_blocking))


@dataclass
class _SharedBatch:
    """Stands for a batch that is collated once on each node. Only a leader's has the file, or the collator's error."""

    group_key: int
    file: BatchFile | None = None
    error: str = ""

    def to(self, device: torch.device, non_blocking: bool = False) -> object:
        """Map the leader's file. Every rank of the group must call it."""
        peers = _GROUPS[self.group_key]
        own_path = self.file.path if self.file else None
        paths, errors = zip(*peers.all_gather_object((own_path, self.error)), strict=True)
        if any(errors):
            raise ValueError(f"The collator failed on a rank that collates for this group:\n{max(errors)}")
        with together(peers):  # which also keeps the leader from closing the file too soon
            batch = map_batch(paths[_node_leader(peers)])
        return _UnpinnedBatch(batch).to(device, non_blocking)
