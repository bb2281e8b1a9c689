"""Handing a large batch from one process to others, through a file in memory that has no name.

A loader's own way goes through `/dev/shm`, which a container limits to 64 MB. A named file would outlive a killed job.
"""

import os
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import torch

from hf_cp_trainer.compat.torch import saving_without_checksums

IS_SUPPORTED = hasattr(os, "memfd_create")  # on Linux


class BatchFile:
    """Owns the file. A worker process can return it, and the loader's process then owns it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, batch: Any) -> "BatchFile":
        self = cls(os.memfd_create("hf_cp_batch"))
        with saving_without_checksums():
            torch.save(batch, self.path)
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
    return torch.load(path, mmap=True, weights_only=False)
