"""Turns a hang into an error when a script runs a collective on the first rank alone.

The other ranks cannot be asked by a collective, since they may never reach one.
So they count themselves in the job's key-value store, and the first rank watches the counters.
"""

import time
from collections import Counter

import torch
import torch.distributed as dist

from hf_cp_trainer.compat.torch import Store, job_store
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError

PATIENCE = 15  # the seconds that the first rank waits for the others
LOSS_PATIENCE_FACTOR = 20  # it waits this many times as long while they are still in the same loss

# A stage is a loss, from a call of the model on, or the time between two steps. Both tables are by the group's key.
_STAGES_BEGUN = Counter[str]()
_IS_IN_LOSS: dict[str, bool] = {}


def begin_stage(group: Group, is_loss: bool = False) -> None:
    """Record that this rank has begun a loss, or has left its step.

    Inside a loss a rank may be late for a good reason, as when it waits for a teacher.
    """
    store = _store(group)
    if store is None:
        return
    key = _key(group, "stages")
    if group.rank > 0:
        store.add(key, 1)
    _STAGES_BEGUN[key] += 1
    _IS_IN_LOSS[key] = is_loss


def expect_every_rank(group: Group, rule: str, remedy: str = "") -> None:
    """Wait on the first rank until the others have called this too. Raise there if they do not.

    Args:
        group: The ranks that must run the next collective.
        rule: The start of the error's message: what every rank must do.
        remedy: A further remedy for that message.
    """
    store = _store(group)
    if store is None:
        return
    arrived_key = _key(group, "waiting")
    if group.rank > 0:
        store.add(arrived_key, 1)
        return

    if group.device.type != "cpu":  # the others may still be running work that this rank has only queued
        torch.accelerator.synchronize(group.device)
    num_others = group.size - 1
    start = time.monotonic()
    while store.add(arrived_key, 0) < num_others:
        waited = time.monotonic() - start
        patience = PATIENCE * LOSS_PATIENCE_FACTOR if _others_are_in_this_loss(store, group) else PATIENCE
        if waited > patience:
            raise UnsupportedError(
                f"{rule}, and the others did not within {waited:.0f} s. Take it out of `if is_world_process_zero()` or "
                f"`if is_main_process`. If they are only late, call `accelerator.wait_for_everyone()` first. {remedy}"
            )
        time.sleep(min(waited / 10, 0.1))
    store.add(arrived_key, -num_others)


def expect_all_for_weights(world: Group, call: str) -> None:
    """Run `expect_every_rank` before a call that gathers sharded weights. `call` names it in the message."""
    expect_every_rank(world, f"Every rank must call {call}, because each holds a part of the weights")


def _others_are_in_this_loss(store: Store, group: Group) -> bool:
    """Whether the first rank is in a loss, and the others have not moved past it."""
    key = _key(group, "stages")
    if not _IS_IN_LOSS.get(key):
        return False
    return store.add(key, 0) <= _STAGES_BEGUN[key] * (group.size - 1)


def _store(group: Group) -> Store | None:
    if group.handle is None or group.size == 1:
        return None
    return job_store()


def _key(group: Group, name: str) -> str:
    assert group.handle is not None
    first_rank = dist.get_global_rank(group.handle, 0)
    return f"hf_cp_trainer/{name}/{first_rank}/{group.size}"
