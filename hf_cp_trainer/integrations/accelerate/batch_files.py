"""Handing a large batch from one process to others, through an anonymous file in memory.

A loader's own transport uses `/dev/shm`, which a container limits to 64 MB. A named file would outlive a killed job.
The file holds the tensors' bytes, then a pickle of the rest of the batch, and last the offset of that pickle.
"""

import io
import mmap
import os
import pickle
import threading
import weakref
from multiprocessing.reduction import DupFd
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.tensors import as_bytes

IS_SUPPORTED = hasattr(os, "memfd_create")  # on Linux
ALIGNMENT = 64
OFFSET_BYTES = 8
UNMAP_DELAY = 0.1  # seconds, after which the last tensor has released the mapping


class _TensorRecord(NamedTuple):
    """What the pickle holds in place of a tensor: the range of its bytes in the file, and how to read them."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


class BatchFile:
    """Owns an open file that holds a batch. If a worker process returns it, the loader's process owns the file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def write(cls, batch: object) -> "BatchFile":
        """Write a batch to a new file."""
        batch_file = cls(os.memfd_create("hf_cp_batch"))
        pickled = io.BytesIO()
        with open(batch_file.path, "wb") as file:
            _Writer(pickled, file).dump(batch)
            pickle_offset = file.tell()
            file.write(pickled.getvalue() + pickle_offset.to_bytes(OFFSET_BYTES))
        return batch_file

    @property
    def path(self) -> str:
        """The path at which any of the user's processes on this machine can open the file, while this object lives."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def __reduce__(self) -> tuple:
        return _receive, (DupFd(self._descriptor),)


def _receive(duplicate: Any) -> BatchFile:
    return BatchFile(duplicate.detach())


def map_batch(path: str) -> Any:
    """Return the batch in the file at `BatchFile.path`. Its tensors share the file's memory, and keep it alive."""
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    contents = np.frombuffer(mapping, np.uint8)
    finalizer = weakref.finalize(contents, _unmap_in_background, [mapping])
    finalizer.atexit = False
    pickle_offset = int.from_bytes(mapping[-OFFSET_BYTES:])
    return _Reader(mapping[pickle_offset:], contents).load()


def _unmap_in_background(mappings: list[mmap.mmap]) -> None:
    """Drop the last reference to a mapping on another thread. Freeing takes 0.3 s a GB, which would delay a step."""
    timer = threading.Timer(UNMAP_DELAY, mappings.clear)
    timer.daemon = True
    timer.start()


class _Writer(pickle.Pickler):
    """Pickles a batch, but writes the bytes of its ordinary host tensors to `tensor_file`."""

    def __init__(self, pickled: BinaryIO, tensor_file: BinaryIO) -> None:
        super().__init__(pickled)
        self.tensor_file = tensor_file

    def persistent_id(self, x: object) -> _TensorRecord | None:
        if type(x) is not Tensor or x.requires_grad or not x.is_cpu or x.numel() == 0:
            return None
        padding = -self.tensor_file.tell() % ALIGNMENT
        start = self.tensor_file.seek(padding, os.SEEK_CUR)
        self.tensor_file.write(as_bytes(x.contiguous()).numpy().data)
        return _TensorRecord(start, self.tensor_file.tell(), x.dtype, x.shape)


class _Reader(pickle.Unpickler):
    """Unpickles a batch whose tensors are views of the file's `contents`."""

    def __init__(self, pickled: bytes, contents: np.ndarray) -> None:
        super().__init__(io.BytesIO(pickled))
        self.contents = contents

    def persistent_load(self, record: _TensorRecord) -> Tensor:
        tensor_bytes = torch.from_numpy(self.contents[record.start : record.stop])
        return tensor_bytes.view(record.dtype).view(record.shape)
