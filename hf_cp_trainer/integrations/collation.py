"""What happens between a collator and the device: large media stay on the host, and a node may collate once."""

import os
import tempfile
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device

from hf_cp_trainer.compat.torch import saving_without_checksums
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.batches import like
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.on_host import media_left_on_host, stays_on_host

_SHARINGS: "WeakValueDictionary[str, _Sharing]" = WeakValueDictionary()  # by folder, for batches from worker processes


def collating_for_group(loader: Any, peers: Group, once: bool | None, has_towers: bool) -> Any:
    """Change a loader that Accelerate has prepared, and that puts its batches on the device."""
    if not isinstance(loader, DataLoaderShard) or loader.device is None or isinstance(loader.collate_fn, _Collation):
        return loader
    collate = loader.collate_fn
    if once is None:
        own = getattr(collate, "data_collator", collate)  # `Trainer` may have wrapped it
        once = isinstance(own, ChatCollator) and own.processor is not own.tokenizer
    if once or has_towers:
        sharing = _Sharing(peers) if once and peers.size > 1 else None
        loader.base_dataloader.collate_fn = _Collation(collate, peers.device, sharing)
    return loader


class _Sharing:
    """On each node the first rank of a CP group writes a batch to a file, and all of them map that."""

    def __init__(self, peers: Group) -> None:
        self.peers, self.folder = peers, tempfile.TemporaryDirectory(prefix="hf_cp_batches_")
        self.leader = max(0, peers.rank - int(os.environ.get("LOCAL_RANK", peers.rank)))
        _SHARINGS[self.folder.name] = self

    def read(self, own: "_Written") -> Any:
        written = self.peers.gather_objects(own)
        if error := next(filter(None, (x.error for x in written)), None):
            raise ValueError(f"The collator failed on a rank that collates for this group:\n{error}")
        with together(self.peers):
            batch = torch.load(written[self.leader].file, mmap=True, weights_only=False)
        if own.file:
            Path(own.file).unlink()
        return batch


class _Collation:
    """It may run in a worker process. Accelerate calls `to` on what it returns, in the rank's own."""

    def __init__(self, collate: Callable[[Any], Any], device: torch.device, sharing: _Sharing | None) -> None:
        self.collate, self.device, self.sharing = collate, device, sharing
        self.folder = sharing.folder.name if sharing else None
        self.leads = sharing is None or sharing.leader == sharing.peers.rank

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sharing": None}

    def __call__(self, rows: Any) -> Any:
        if self.folder is None:
            batch = self.collate(rows)
            is_large = isinstance(batch, Mapping) and any(stays_on_host(*pair, self.device) for pair in batch.items())
            return _Unpinned(batch) if is_large else batch
        if not self.leads:
            return _Written(self.folder)
        try:
            handle, file = tempfile.mkstemp(dir=self.folder)
            os.close(handle)
            with saving_without_checksums():
                torch.save(self.collate(rows), file)
        except Exception:
            return _Written(self.folder, error=traceback.format_exc())
        return _Written(self.folder, file)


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
class _Written:
    folder: str
    file: str = ""
    error: str = ""

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        return _Unpinned(_SHARINGS[self.folder].read(self)).to(device, non_blocking)
