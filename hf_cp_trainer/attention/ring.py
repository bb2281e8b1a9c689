"""Attention of one block's queries to every block's keys. Keys and values travel; results merge by log-sum-exp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..collectives import Pending, pad_rows
from .kernels import Forward, Gradients
from .pieces import Piece
from .route import Route


def forward(route: Route, pieces: list[list[Piece]], q: Tensor, k: Tensor, v: Tensor) -> Forward:
    if _is_one_piece(pieces, q):
        return pieces[0][0].kernel.forward(q, k, v)
    merging = len(pieces) > 1
    out = q.new_zeros(*q.shape[:2], v.shape[-1], dtype=torch.float32 if merging else q.dtype)
    lse = q.new_full((q.shape[1], len(q)), -torch.inf, dtype=torch.float32)
    states: dict[int, Any] = {}
    for block, keys, values in _blocks(route, k, v):
        for piece in pieces[block]:
            at = piece.queries
            part, part_lse, states[id(piece)] = piece.kernel.forward(q[at], keys[piece.keys], values[piece.keys])
            if merging:
                total = torch.logaddexp(lse[:, at], part_lse)
                out[at].mul_((lse[:, at] - total).exp().T[..., None]).addcmul_(
                    part, (part_lse - total).exp().T[..., None]
                )
                lse[:, at] = total
            else:
                out[at], lse[:, at] = part, part_lse
    return out.to(q.dtype), lse, states


def backward(
    route: Route, pieces: list[list[Piece]], dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward
) -> Gradients:
    if _is_one_piece(pieces, q):
        return pieces[0][0].kernel.backward(dout, q, k, v, result)
    (out, lse, states), ring, width = result, route.plan.ring, k.shape[-1]
    dq = torch.zeros_like(q, dtype=torch.float32 if ring.size > 1 else q.dtype)
    gathered = route.plan.gather_keys and ring.size > 1
    shape = (max(1, *route.key_counts), k.shape[1], width + v.shape[-1])
    every = k.new_zeros(ring.size, *shape, dtype=torch.float32) if gathered else None
    arriving: Pending | None = None
    for block, keys, values in _blocks(route, k, v):
        dkv = k.new_zeros(shape, dtype=torch.float32) if every is None else every[block]
        for piece in pieces[block]:
            at, span = piece.queries, piece.keys
            grads = piece.kernel.backward(
                dout[at], q[at], keys[span], values[span], (out[at], lse[:, at], states[id(piece)])
            )
            for total, grad in zip((dq[at], dkv[span, :, :width], dkv[span, :, width:]), grads, strict=True):
                total += grad
        if every is None:  # a block's gradient follows it around the ring, and so comes home
            arriving = ring.start_shift(dkv.add_(arriving()) if arriving else dkv)
    dkv = arriving() if arriving else ring.reduce_scatter(every)  # type: ignore[arg-type]
    dkv = pad_rows(dkv[: route.key_counts[ring.rank]].to(k.dtype), len(k))
    return dq.to(q.dtype), dkv[..., :width], dkv[..., width:]


def _is_one_piece(pieces: list[list[Piece]], q: Tensor) -> bool:
    return len(pieces) == len(pieces[0]) == 1 and pieces[0][0].queries == pieces[0][0].keys == slice(0, len(q))


def _blocks(route: Route, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each block's number, keys and values, this rank's first. The next is in flight while one is used."""
    ring, width = route.plan.ring, k.shape[-1]
    if ring.size == 1:
        yield 0, k, v
        return
    count = route.key_counts[ring.rank]
    block = pad_rows(torch.cat([k[:count], v[:count]], -1), max(1, *route.key_counts))
    every = ring.all_gather(block) if route.plan.gather_keys else None
    for step in range(ring.size):
        source = (ring.rank - step) % ring.size
        arriving = ring.start_shift(block) if every is None and step + 1 < ring.size else None
        block = block if every is None else every[source]
        yield source, block[..., :width], block[..., width:]
        block = arriving() if arriving else block
