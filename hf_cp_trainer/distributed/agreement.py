"""Errors that every rank raises together, so that none is left waiting in a collective."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.distributed as dist

from hf_cp_trainer.compat.torch import job_store
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError, is_shareable

PATIENCE = 15  # seconds


def agree(group: Group, error: BaseException | None = None, offer: int = 0) -> int:
    """Meet the other ranks. If any brings an error, all raise. Otherwise return the least `offer`."""
    fine, least = group.least([error is None, offer])
    if fine:
        return least
    messages = group.gather_objects(None if error is None else f"{type(error).__name__}: {error}")
    if error is not None:
        raise error
    rank, message = next((rank, message) for rank, message in enumerate(messages) if message)
    raise ValueError(f"Rank {rank} of this group failed with {message}")


class Rendezvous:
    """A block in which the ranks meet once. Up to the meeting, an error on one rank is raised on all.

    The ranks meet when the block calls `meet`, or on an error. So the code before `meet` must not wait for the group.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.has_met = group, False

    def meet(self, offer: int = 0) -> int:
        """Return the least of the ranks' offers."""
        self.has_met = True
        return agree(self.group, offer=offer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None and not self.has_met and is_shareable(error):
            agree(self.group, error)


@contextmanager
def together(group: Group) -> Iterator[None]:
    """Run a block that does not communicate. If it fails on one rank, it fails on all."""
    with Rendezvous(group) as rendezvous:
        yield
        rendezvous.meet()


def expect_every_rank(group: Group, rule: str, remedy: str = "") -> None:
    """Before a collective that scripts often run on the first rank alone: raise there, and do not hang."""
    if group.handle is None or group.size == 1 or (store := job_store()) is None:
        return
    key = f"hf_cp_trainer/waiting/{dist.get_global_rank(group.handle, 0)}/{group.size}"
    if group.rank:
        store.add(key, 1)
        return
    if group.device.type != "cpu":  # until then, the others may be busy with what this rank has only queued
        torch.accelerator.synchronize(group.device)
    start = time.monotonic()
    while store.add(key, 0) < group.size - 1:
        if (waited := time.monotonic() - start) > PATIENCE:
            raise UnsupportedError(
                f"{rule}, and the others did not within {PATIENCE} s. Take it out of `if is_world_process_zero()` or "
                f"`if is_main_process`. If they are only late, call `accelerator.wait_for_everyone()` first. {remedy}"
            )
        time.sleep(waited / 10)
    store.add(key, 1 - group.size)


def expect_all_for_weights(world: Group, call: str) -> None:
    expect_every_rank(world, f"Every rank must call {call}, because each holds a part of the weights")
