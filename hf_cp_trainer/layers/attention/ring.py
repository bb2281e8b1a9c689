"""Ring attention: one block's queries attend to each block's keys. Keys and values travel, and the results merge.

A *block* is the tokens that one rank of the ring holds; see `Schedule`. Tensors are `[tokens, heads, dim]`.
A ring of one rank sends nothing, and only runs the kernel launches.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Gradients, KernelOutput
from hf_cp_trainer.layers.attention.kernels.choice import Launch
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.tensors import pad_first_axis

Blocks = Iterator[tuple[int, Tensor, Tensor]]  # each block's number, keys and values, this rank's first
BlockBackward = Callable[[int, Tensor, Tensor, Tensor], None]  # takes those, and the `dkv` that it adds to


def ring_forward(schedule: Schedule, launches: list[list[Launch]], q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
    """Attend from this rank's block to all blocks. `launches` has a list for each block of keys."""
    if _is_single_launch(launches, q):
        return launches[0][0].kernel.forward(q, k, v)
    must_merge = schedule.merges_launches
    out = q.new_zeros(*q.shape[:2], v.shape[-1], dtype=torch.float32 if must_merge else q.dtype)
    lse = q.new_full((q.shape[1], len(q)), -torch.inf, dtype=torch.float32)
    states: dict[int, object] = {}  # by the `id` of each launch
    blocks = _gathered_blocks if schedule.gathers_keys else _transferred_blocks
    for block, block_k, block_v in blocks(schedule, k, v):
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

    The gradients of a block's keys and values share one buffer, `dkv`, which goes back to the block's own rank.
    """
    if _is_single_launch(launches, q):
        return launches[0][0].kernel.backward(dout, q, k, v, result)
    out, lse, states = result
    ring = schedule.context.ring
    key_dim = k.shape[-1]
    dq = torch.zeros_like(q, dtype=torch.float32 if schedule.merges_launches else q.dtype)

    def add_gradients(block: int, block_k: Tensor, block_v: Tensor, dkv: Tensor) -> None:
        for launch in launches[block]:
            queries = launch.queries
            keys = launch.keys
            launch_result = KernelOutput(out[queries], lse[:, queries], states[id(launch)])
            grads = launch.kernel.backward(dout[queries], q[queries], block_k[keys], block_v[keys], launch_result)
            for total, grad in zip((dq[queries], dkv[keys, :, :key_dim], dkv[keys, :, key_dim:]), grads, strict=True):
                total += grad

    if schedule.gathers_keys:
        dkv = _backward_by_gathering(schedule, k, v, add_gradients)
    else:
        is_sum = ring.size > 1 or _share_keys(launches[0])
        dkv = _backward_by_transfers(schedule, k, v, add_gradients, torch.float32 if is_sum else k.dtype)
    dkv = pad_first_axis(dkv[: schedule.key_counts[ring.rank]].to(k.dtype), len(k))
    return dq.to(q.dtype), dkv[..., :key_dim], dkv[..., key_dim:]


# From rank to rank


def _transferred_blocks(schedule: Schedule, k: Tensor, v: Tensor) -> Blocks:
    """Yield this rank's block, and then what each transfer brings. The next is in flight while one is used."""
    block = schedule.context.ring.rank
    key_dim = k.shape[-1]
    if schedule.transfers:
        own_kv = _own_keys_and_values(schedule, k, v)
    for transfer in schedule.transfers:
        receive_kv = transfer.start(own_kv)
        yield block, k, v
        block = transfer.block
        k, v = receive_kv().tensor_split([key_dim], -1)
    yield block, k, v


def _backward_by_transfers(
    schedule: Schedule, k: Tensor, v: Tensor, add_gradients: BlockBackward, dtype: torch.dtype
) -> Tensor:
    """Return this rank's `dkv`. Each other block's is on its way back while the next is computed."""
    shape = (k.shape[1], k.shape[-1] + v.shape[-1])
    blocks = _transferred_blocks(schedule, k, v)
    own_dkv = k.new_zeros(schedule.key_counts[schedule.context.ring.rank], *shape, dtype=dtype)
    add_gradients(*next(blocks), own_dkv)
    returning = None
    for transfer, (block, block_k, block_v) in zip(schedule.transfers, blocks, strict=True):
        dkv = k.new_zeros(len(block_k), *shape, dtype=dtype)
        add_gradients(block, block_k, block_v, dkv)
        if returning is not None:
            returning()
        returning = transfer.start_return(dkv, total=own_dkv)
    if returning is not None:
        returning()
    return own_dkv


# By all-gather


def _gathered_blocks(schedule: Schedule, k: Tensor, v: Tensor) -> Blocks:
    """Yield all blocks, each padded to the size of the largest."""
    ring = schedule.context.ring
    key_dim = k.shape[-1]
    all_kv = ring.all_gather(pad_first_axis(_own_keys_and_values(schedule, k, v), _padded_block_size(schedule)))
    for distance in range(ring.size):
        block = (ring.rank - distance) % ring.size
        yield block, all_kv[block, ..., :key_dim], all_kv[block, ..., key_dim:]


def _backward_by_gathering(schedule: Schedule, k: Tensor, v: Tensor, add_gradients: BlockBackward) -> Tensor:
    """Return this rank's padded `dkv`, by a reduce-scatter of all blocks'."""
    ring = schedule.context.ring
    shape = (ring.size, _padded_block_size(schedule), k.shape[1], k.shape[-1] + v.shape[-1])
    all_dkv = k.new_zeros(shape, dtype=torch.float32)
    for block, block_k, block_v in _gathered_blocks(schedule, k, v):
        add_gradients(block, block_k, block_v, all_dkv[block])
    return ring.reduce_scatter(all_dkv)


def _padded_block_size(schedule: Schedule) -> int:
    """Return the number of keys that each rank gives to the all-gather."""
    return max(1, *schedule.key_counts)


# For both


def _own_keys_and_values(schedule: Schedule, k: Tensor, v: Tensor) -> Tensor:
    """Return this rank's keys and values side by side, without the padding tokens."""
    num_keys = schedule.key_counts[schedule.context.ring.rank]
    return torch.cat([k[:num_keys], v[:num_keys]], -1)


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
