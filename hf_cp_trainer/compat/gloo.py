"""Workarounds for two races in Gloo, the backend of CPU ranks."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hf_cp_trainer.compat.python import patched

_GLOO: Any = dist.ProcessGroupGloo
_STOCK_INIT = _GLOO.__init__


@cache
def wait_for_gloo_at_exit() -> None:
    """Give gloo's threads time to free the last collective's tensors, which needs the interpreter's lock.

    A thread that asks for it once Python is shutting down aborts the process. Nothing can join these threads, and
    `destroy_process_group` does not end them while a mesh holds the group.
    """
    atexit.register(time.sleep, 0.2)


def gloo_with_one_worker() -> AbstractContextManager:
    """Return a context in which new gloo groups get one worker thread.

    In torch 2.14, a group's two workers write the name of their last collective to one string with no lock.
    The name of `full_tensor`'s is long enough to be on the heap, which that race then corrupts.
    """

    def with_one_worker(self: Any, store: Any, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        options = _GLOO._Options()
        options._devices = [_GLOO.create_device(interface=interface) if interface else _GLOO.create_default_device()]
        options._threads = 1
        options._timeout = timeout
        _STOCK_INIT(self, store, rank, size, options)

    return patched(_GLOO, "__init__", with_one_worker)


@contextmanager
def mesh_safe_on_gloo() -> Iterator[None]:
    """Return a context in which a new mesh of CPU ranks has only groups with one worker.

    An axis that spans all ranks would take the default group, which the launcher's code has made with two.
    """
    if not dist.is_initialized() or dist.get_backend() != "gloo":
        yield
        return
    make_group: Any = DeviceMesh._init_one_process_group

    def make_new_group(layout: Any, ranks: Any, name: str, backend: tuple, *others: Any) -> Any:
        return make_group(layout, ranks, name, (backend[0] or "gloo", backend[1]), *others)

    with gloo_with_one_worker(), patched(DeviceMesh, "_init_one_process_group", staticmethod(make_new_group)):
        yield
