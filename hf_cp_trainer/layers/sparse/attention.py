"""Attention to the keys that an indexer chose."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.cudnn import top_k_kernels
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.tiles import Operands, Part, Seen, Tiles, tile_size
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.sparse.cudnn import QUERIES, CudnnTiles, suits_cudnn
from hf_cp_trainer.tensors import upload

ALIGNED = 16  # fast matrix products need a multiple of this many keys


@dataclass(frozen=True)
class Chosen:
    """What the model passes to attention in place of a length x length mask."""

    indices: Tensor  # [rows, local tokens, chosen], or with key heads second; from each document's start, or -1
    block: int = 1  # the consecutive keys that an index stands for


def attend_to_tokens(context: ShardContext, chosen: Chosen, scores: Scores, x: Operands) -> Part:
    """`x` holds this rank's tokens."""
    pieces, device = context.plan.pieces, context.device

    def whole(table: Tensor) -> Tensor:
        return context.plan.all_gather(table.unflatten(0, (context.plan.layout.batch_size, -1))).flatten(0, 1)

    def on_device() -> list[Tensor]:
        return [
            upload(y, device)
            for y in (pieces.local_firsts, pieces.local_flat_indices, context.plan.segments.non_padding.flatten())
        ]

    firsts, places, real = context.once("chosen tokens", on_device)
    x = x._replace(k=whole(x.k), v=None if x.v is None else whole(x.v))
    return attend_to_rows(
        context, chosen, scores, x, firsts, lambda span, rows: real[rows] & (rows <= places[span, None, None])
    )


def attend_to_rows(
    context: ShardContext,
    chosen: Chosen,
    scores: Scores,
    x: Operands,
    firsts: Tensor,
    allows: Callable[[slice, Tensor], Tensor] | None = None,
) -> Part:
    """`x` holds a table of all the keys, in which each query's document begins at its entry of `firsts`."""
    indices = chosen.indices[:, :, None] if chosen.indices.ndim == 3 else chosen.indices.transpose(1, 2)
    indices, device = indices.flatten(0, 1), context.device
    keys = len(x.k)  # `seen` lives until backward, so it must not hold the operands that a checkpoint would free
    padding = -indices.shape[-1] * chosen.block % ALIGNED
    count = indices.shape[-1] * chosen.block + padding
    # Slots that hold no key point at different rows, so that their zero gradients do not queue at one.
    unused = torch.arange(count, device=device) % keys

    def seen(span: slice) -> Seen:
        offsets = (indices[span, ..., None] * chosen.block + torch.arange(chosen.block, device=device)).flatten(2)
        offsets = F.pad(offsets, (0, padding), value=-1)
        rows = offsets + firsts[span, None, None]
        visible = (offsets >= 0) & (rows < keys)
        rows = rows.where(visible, unused)
        return Seen(rows, visible & allows(span, rows) if allows else visible)

    if suits_cudnn(scores, x):
        if top_k_kernels():
            return CudnnTiles(context, scores, QUERIES, seen).attend(x)
        warn_once("cuDNN's top-k attention is faster for this model. In the checkout, run: pip install '.[fast]'")
    width = sum(table[0].numel() for table in (x.k, x.v) if table is not None) + x.q.shape[1]
    return Tiles(context, scores, tile_size(device, count * width), seen).attend(x)
