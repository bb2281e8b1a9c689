"""What happens between a collator and the device: large media stay on the host, and a node may collate once."""

import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils.data import get_worker_info

from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.batches import like
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.on_host import media_left_on_host, stays_on_host
from hf_cp_trainer.integrations.accelerate import batch_files
from hf_cp_trainer.integrations.accelerate.batch_files import BatchFile, mapped_batch

# A batch that comes from a worker process names its group by this key.
_GROUPS: "WeakValueDictionary[int, Group]" = WeakValueDictionary()


def collating_for_group(loader: Any, peers: Group, once: bool | None, has_towers: bool) -> Any:
    """Change a loader that Accelerate has prepared, and that puts its batches on the device."""
    if not isinstance(loader, DataLoaderShard) or loader.device is None or isinstance(loader.collate_fn, _Collation):
        return loader
    collate = loader.collate_fn
    if once is None:
        own = getattr(collate, "data_collator", collate)  # `Trainer` may have wrapped it
        once = isinstance(own, ChatCollator) and own.processor is not own.tokenizer
    if once and batch_files.IS_SUPPORTED:
        _GROUPS[id(peers)] = peers
        loader.base_dataloader.collate_fn = _CollationOnce(collate, id(peers), peers.size, _leader(peers) == peers.rank)
    elif has_towers:
        loader.base_dataloader.collate_fn = _CollationOnEachRank(collate, peers.device)
    return loader


def _leader(peers: Group) -> int:
    """The first of the group's ranks on this node."""
    return max(0, peers.rank - int(os.environ.get("LOCAL_RANK", peers.rank)))


@dataclass
class _Collation:
    """It may run in a worker process. Accelerate calls `to` on what it returns, in the rank's own."""

    collate: Callable[[Any], Any]


@dataclass
class _CollationOnEachRank(_Collation):
    device: torch.device

    def __call__(self, rows: Any) -> Any:
        batch = self.collate(rows)
        is_large = isinstance(batch, Mapping) and any(stays_on_host(*pair, self.device) for pair in batch.items())
        return _Unpinned(batch) if is_large else batch


@dataclass
class _CollationOnce(_Collation):
    """On each node, the first rank of a CP group collates into a file in memory, and all of them map that."""

    group_key: int
    group_size: int
    leads: bool

    def __call__(self, rows: Any) -> Any:
        if not self.leads:
            return _Shared(self.group_key)
        if self.group_size == 1 and get_worker_info() is None:  # no other process needs it
            return _Unpinned(self.collate(rows))
        try:
            return _Shared(self.group_key, BatchFile.of(self.collate(rows)))
        except Exception:
            return _Shared(self.group_key, error=traceback.format_exc())


@dataclass
class _Unpinned:
    """A batch that the loader neither pins nor uploads whole."""

    batch: Any

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        if not isinstance(self.batch, Mapping):
            return send_to_device(self.batch, device, non_blocking)
        return like(
            self.batch, send_to_device(media_left_on_host(self.batch, torch.device(device)), device, non_blocking)
        )


@dataclass
class _Shared:
    """What a rank's loader gives for a batch that is collated once. Only a leader's has a file."""

    group_key: int
    file: BatchFile | None = None
    error: str = ""

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        peers = _GROUPS[self.group_key]
        paths, errors = zip(*peers.all_gather_object((self.file and self.file.path, self.error)), strict=True)
        if any(errors):
            raise ValueError(f"The collator failed on a rank that collates for this group:\n{max(errors)}")
        with together(peers):  # which also keeps the leader from closing the file too soon
            batch = mapped_batch(paths[_leader(peers)])
        return _Unpinned(batch).to(device, non_blocking)
