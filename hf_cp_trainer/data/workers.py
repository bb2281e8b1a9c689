"""Sharing a rank's cores among the processes that read rows and the threads that decode them."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.utils.data import get_worker_info

Result = TypeVar("Result")
MAX_PROCESSES = 16
MAX_THREADS = 8


@dataclass(frozen=True)
class _Worker:
    """What a forked process inherits, so that the function needs no pickle."""

    function: Callable[[range], object]
    num_workers: int


_worker: _Worker | None = None


def cores_of_rank() -> int:
    """This rank's share of the cores that the job may use on its node."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def decoding_threads() -> int:
    """The threads that this process may decode on, given the other workers of its loader or of the data check."""
    worker = _worker or get_worker_info()
    processes = worker.num_workers if worker else 1
    return min(MAX_THREADS, math.ceil(cores_of_rank() / processes))


def map_in_processes(function: Callable[[range], Result], spans: Sequence[range]) -> Iterator[Result]:
    """Yield `function(span)` for each span in order, from forked processes if there are several spans and cores."""
    num_workers = min(len(spans), cores_of_rank(), MAX_PROCESSES)
    if num_workers < 2:
        yield from map(function, spans)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(num_workers, context, _start, (_Worker(function, num_workers),)) as pool:
        yield from pool.map(_run, spans)  # type: ignore[misc]


def in_spans(indices: range, size: int) -> list[range]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def _start(worker: _Worker) -> None:
    global _worker
    _worker = worker
    torch.set_num_threads(1)


def _run(span: range) -> object:
    assert _worker is not None
    return _worker.function(span)
