"""Noticing that a script runs a collective on the first rank alone, through the job's key-value store."""

import time
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from hf_cp_trainer.compat.torch import job_store
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError

PATIENCE = 15  # seconds
_STAGES = Counter[str]()  # on a group's first rank: how many stages it has begun
_IN_LOSS: dict[str, bool] = {}


def begin_stage(group: Group, is_loss: bool = False) -> None:
    """Tell the first rank that this one has got here. In a loss it may be slow, as when it waits for a teacher."""
    if (store := _store(group)) is None:
        return
    key = _key(group, "stages")
    if group.rank:
        store.add(key, 1)
    _STAGES[key] += 1
    _IN_LOSS[key] = is_loss


def expect_every_rank(group: Group, rule: str, remedy: str = "") -> None:
    """Before such a collective: raise on the first rank, and do not hang."""
    if (store := _store(group)) is None:
        return
    key, stages, others = _key(group, "waiting"), _key(group, "stages"), group.size - 1
    if group.rank:
        store.add(key, 1)
        return
    if group.device.type != "cpu":  # until then, the others may be busy with what this rank has only queued
        torch.accelerator.synchronize(group.device)
    start = time.monotonic()
    while store.add(key, 0) < others:
        waited = time.monotonic() - start
        are_in_the_same_loss = _IN_LOSS.get(stages) and store.add(stages, 0) <= _STAGES[stages] * others
        if waited > PATIENCE * (20 if are_in_the_same_loss else 1):
            raise UnsupportedError(
                f"{rule}, and the others did not within {waited:.0f} s. Take it out of `if is_world_process_zero()` or "
                f"`if is_main_process`. If they are only late, call `accelerator.wait_for_everyone()` first. {remedy}"
            )
        time.sleep(min(waited / 10, 0.1))
    store.add(key, -others)


def expect_all_for_weights(world: Group, call: str) -> None:
    expect_every_rank(world, f"Every rank must call {call}, because each holds a part of the weights")


def _store(group: Group) -> Any:
    return None if group.handle is None or group.size == 1 else job_store()


def _key(group: Group, name: str) -> str:
    assert group.handle is not None
    return f"hf_cp_trainer/{name}/{dist.get_global_rank(group.handle, 0)}/{group.size}"
