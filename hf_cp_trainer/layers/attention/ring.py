"""Ring attention: one block's queries attend to every block's keys. Keys and values travel, and the results merge.

A *block* is the tokens that one rank of the ring holds; see `Schedule`. Tensors are `[tokens, heads, dim]`.
A ring of one rank sends nothing, and only runs the kernel launches.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Pending
from hf_cp_trainer.layers.attention.kernels.base import Gradients, KernelOutput
from hf_cp_trainer.layers.attention.kernels.choice import Launch
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.tensors import pad_first_axis


def ring_forward(schedule: Schedule, launches: list[list[Launch]], q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
    """Attend from this rank's block to all blocks. `launches` has a list for each block of keys."""
    if _is_single_launch(launches, q):
        return launches[0][0].kernel.forward(q, k, v)
    must_merge = schedule.merges_launches
    out = q.new_zeros(*q.shape[:2], v.shape[-1], dtype=torch.float32 if must_merge else q.dtype)
    lse = q.new_full((q.shape[1], len(q)), -torch.inf, dtype=torch.float32)
    states: dict[int, object] = {}  # by the `id` of each launch
    for block, block_k, block_v in _circulate(schedule, k, v):
        for launch in launches[block]:
            queries = launch.queries
            part = launch.kernel.forward(q[queries], block_k[launch.keys], block_v[launch.keys])
            states[id(launch)] = part.state
            if must_merge:
                merge_into(out[queries], lse[:, queries], part.out, part.lse)
            else:
                out[queries] = part.out
                lse[:, queries] = part.lse
    return KernelOutput(out.to(q.dtype), lse, states)


def ring_backward(
    schedule: Schedule,
    launches: list[list[Launch]],
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: KernelOutput,
) -> Gradients:
    """Return the gradients of this rank's block, from the `result` of `ring_forward`.

    The gradients of a block's keys and values share one buffer, `dkv`. It follows the block around the ring, and so
    ends on the block's own rank. If the keys were all-gathered, the buffers of all blocks are reduce-scattered instead.
    """
    if _is_single_launch(launches, q):
        return launches[0][0].kernel.backward(dout, q, k, v, result)
    out, lse, states = result
    ring = schedule.context.ring
    key_dim = k.shape[-1]
    dq = torch.zeros_like(q, dtype=torch.float32 if schedule.merges_launches else q.dtype)
    dkv_shape = (_padded_block_size(schedule), k.shape[1], key_dim + v.shape[-1])
    dkv_dtype = torch.float32 if ring.size > 1 or _share_keys(launches[0]) else k.dtype
    all_dkv = None
    if schedule.context.gather_keys and ring.size > 1:
        all_dkv = k.new_zeros(ring.size, *dkv_shape, dtype=torch.float32)

    receive_dkv: Pending | None = None
    for block, block_k, block_v in _circulate(schedule, k, v):
        dkv = k.new_zeros(dkv_shape, dtype=dkv_dtype) if all_dkv is None else all_dkv[block]
        for launch in launches[block]:
            queries = launch.queries
            keys = launch.keys
            launch_result = KernelOutput(out[queries], lse[:, queries], states[id(launch)])
            grads = launch.kernel.backward(dout[queries], q[queries], block_k[keys], block_v[keys], launch_result)
            for total, grad in zip((dq[queries], dkv[keys, :, :key_dim], dkv[keys, :, key_dim:]), grads, strict=True):
                total += grad
        if all_dkv is None:
            if receive_dkv is not None:
                dkv.add_(receive_dkv())
            receive_dkv = ring.send_to_next_async(dkv)

    if all_dkv is None:
        assert receive_dkv is not None
        dkv = receive_dkv()
    else:
        dkv = ring.reduce_scatter(all_dkv)
    dkv = pad_first_axis(dkv[: schedule.key_counts[ring.rank]].to(k.dtype), len(k))
    return dq.to(q.dtype), dkv[..., :key_dim], dkv[..., key_dim:]


def _circulate(schedule: Schedule, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each block's number, keys and values, this rank's first. The next is in flight while one is used."""
    ring = schedule.context.ring
    if ring.size == 1:
        yield 0, k, v
        return
    key_dim = k.shape[-1]
    num_keys = schedule.key_counts[ring.rank]
    kv = pad_first_axis(torch.cat([k[:num_keys], v[:num_keys]], -1), _padded_block_size(schedule))
    all_kv = ring.all_gather(kv) if schedule.context.gather_keys else None
    for step in range(ring.size):
        block = (ring.rank - step) % ring.size
        receive_kv = None
        if all_kv is not None:
            kv = all_kv[block]
        elif step + 1 < ring.size:
            receive_kv = ring.send_to_next_async(kv)
        yield block, kv[..., :key_dim], kv[..., key_dim:]
        if receive_kv is not None:
            kv = receive_kv()


def _padded_block_size(schedule: Schedule) -> int:
    """Return the number of keys in the buffers that travel, which is the same for all blocks."""
    return max(1, *schedule.key_counts)


def _is_single_launch(launches: list[list[Launch]], q: Tensor) -> bool:
    """Whether one launch covers all queries and keys, so that its results need no copy."""
    if len(launches) != 1 or len(launches[0]) != 1:
        return False
    launch = launches[0][0]
    return launch.queries == launch.keys == slice(0, len(q))


def _share_keys(launches: list[Launch]) -> bool:
    """Whether any key is in two launches, so that its gradient is a sum."""
    spans = sorted((launch.keys for launch in launches), key=lambda span: span.start)
    return any(earlier.stop > later.start for earlier, later in pairwise(spans))
