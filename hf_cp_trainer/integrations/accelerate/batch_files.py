"""Handing a large batch from one process to others, through a file in memory that has no name.

A loader's own way goes through `/dev/shm`, which a container limits to 64 MB. A named file would outlive a killed job.
The file holds the tensors' bytes, then a pickle of the rest of the batch, and last the offset of that pickle.
"""

import io
import mmap
import os
import pickle
import threading
import weakref
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.tensors import as_bytes

IS_SUPPORTED = hasattr(os, "memfd_create")  # on Linux
ALIGNMENT = 64
OFFSET_BYTES = 8
UNMAP_DELAY = 0.1  # seconds, by which the last tensor has let go of the mapping


class _Place(NamedTuple):
    """Where a tensor lies in the file."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


class BatchFile:
    """Owns the file. A worker process can return it, and the loader's process then owns it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, batch: Any) -> "BatchFile":
        self = cls(os.memfd_create("hf_cp_batch"))
        with open(self.path, "wb") as file:

            class Writer(pickle.Pickler):
                def persistent_id(self, x: Any) -> _Place | None:
                    if type(x) is not Tensor or x.requires_grad or not (x.is_cpu and x.numel()):
                        return None
                    start = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
                    file.write(as_bytes(x.contiguous()).numpy().data)
                    return _Place(start, file.tell(), x.dtype, x.shape)

            Writer(rest := io.BytesIO()).dump(batch)
            file.write(rest.getvalue() + file.tell().to_bytes(OFFSET_BYTES))
        return self

    @property
    def path(self) -> str:
        """By which any of the user's processes on this machine can open it, while this object lives."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def __reduce__(self) -> tuple:
        return _received, (DupFd(self._descriptor),)


def _received(duplicate: Any) -> BatchFile:
    return BatchFile(duplicate.detach())


def mapped_batch(path: str) -> Any:
    """Return the batch. Its tensors share the file's memory, and keep it alive."""
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    contents = np.frombuffer(mapping, np.uint8)
    weakref.finalize(contents, _unmap_in_background, [mapping]).atexit = False
    offset = int.from_bytes(mapping[-OFFSET_BYTES:])
    return _Reader(mapping[offset:], contents).load()


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, contents: np.ndarray) -> None:
        super().__init__(io.BytesIO(pickled))
        self.contents = contents

    def persistent_load(self, place: _Place) -> Tensor:
        return torch.from_numpy(self.contents[place.start : place.stop]).view(place.dtype).view(place.shape)


def _unmap_in_background(mappings: list[mmap.mmap]) -> None:
    """Freeing takes 0.3 s for each GB, which would fall between two steps."""
    timer = threading.Timer(UNMAP_DELAY, mappings.clear)
    timer.daemon = True
    timer.start()
