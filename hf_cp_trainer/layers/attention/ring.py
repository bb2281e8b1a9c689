"""Ring attention: one block's queries to every block's keys. Keys and values travel, and results merge."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Pending
from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients
from hf_cp_trainer.layers.attention.kernels.choice import Launch
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.tensors import pad_first_axis


def ring_forward(schedule: Schedule, launches: list[list[Launch]], q: Tensor, k: Tensor, v: Tensor) -> Forward:
    if _is_one_launch(launches, q):
        return launches[0][0].kernel.forward(q, k, v)
    merging = len(launches) > 1
    out = q.new_zeros(*q.shape[:2], v.shape[-1], dtype=torch.float32 if merging else q.dtype)
    lse = q.new_full((q.shape[1], len(q)), -torch.inf, dtype=torch.float32)
    states: dict[int, Any] = {}
    for block, keys, values in _blocks(schedule, k, v):
        for launch in launches[block]:
            at = launch.queries
            part, part_lse, states[id(launch)] = launch.kernel.forward(q[at], keys[launch.keys], values[launch.keys])
            if merging:
                merge_into(out[at], lse[:, at], part, part_lse)
            else:
                out[at], lse[:, at] = part, part_lse
    return out.to(q.dtype), lse, states


def ring_backward(
    schedule: Schedule, launches: list[list[Launch]], dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward
) -> Gradients:
    if _is_one_launch(launches, q):
        return launches[0][0].kernel.backward(dout, q, k, v, result)
    (out, lse, states), ring, width = result, schedule.context.ring, k.shape[-1]
    dq = torch.zeros_like(q, dtype=torch.float32 if ring.size > 1 else q.dtype)
    gathered = schedule.context.gather_keys and ring.size > 1
    shape = (max(1, *schedule.key_counts), k.shape[1], width + v.shape[-1])
    every = k.new_zeros(ring.size, *shape, dtype=torch.float32) if gathered else None
    arriving: Pending | None = None
    adds_up = ring.size > 1 or any(a.keys.stop > b.keys.start for a, b in pairwise(_by_keys(launches[0])))
    for block, keys, values in _blocks(schedule, k, v):
        dkv = k.new_zeros(shape, dtype=torch.float32 if adds_up else k.dtype) if every is None else every[block]
        for launch in launches[block]:
            at, span = launch.queries, launch.keys
            grads = launch.kernel.backward(
                dout[at], q[at], keys[span], values[span], (out[at], lse[:, at], states[id(launch)])
            )
            for total, grad in zip((dq[at], dkv[span, :, :width], dkv[span, :, width:]), grads, strict=True):
                total += grad
        if every is None:  # a block's gradient follows it around the ring, and so comes home
            arriving = ring.send_to_next_async(dkv.add_(arriving()) if arriving else dkv)
    dkv = arriving() if arriving else ring.reduce_scatter(every)  # type: ignore[arg-type]
    dkv = pad_first_axis(dkv[: schedule.key_counts[ring.rank]].to(k.dtype), len(k))
    return dq.to(q.dtype), dkv[..., :width], dkv[..., width:]


def _by_keys(launches: list[Launch]) -> list[Launch]:
    return sorted(launches, key=lambda launch: launch.keys.start)


def _is_one_launch(launches: list[list[Launch]], q: Tensor) -> bool:
    return len(launches) == len(launches[0]) == 1 and launches[0][0].queries == launches[0][0].keys == slice(0, len(q))


def _blocks(schedule: Schedule, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each block's number, keys and values, this rank's first. The next is in flight while one is used."""
    ring, width = schedule.context.ring, k.shape[-1]
    if ring.size == 1:
        yield 0, k, v
        return
    count = schedule.key_counts[ring.rank]
    block = pad_first_axis(torch.cat([k[:count], v[:count]], -1), max(1, *schedule.key_counts))
    every = ring.all_gather(block) if schedule.context.gather_keys else None
    for step in range(ring.size):
        source = (ring.rank - step) % ring.size
        arriving = ring.send_to_next_async(block) if every is None and step + 1 < ring.size else None
        block = block if every is None else every[source]
        yield source, block[..., :width], block[..., width:]
        block = arriving() if arriving else block
