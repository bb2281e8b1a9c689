"""Attention by Transformer Engine's own ring.

Unpacked rows already have its `bshd` layout. For `thd` it wants each document padded and split on its own, so the
tokens move to that layout for the attention call, and back. The rest of the decoder keeps ours.
"""

from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.tensors import upload

USE_AUTO = "Use `strategy='auto'`."


def check_transformer_engine(device: torch.device) -> None:
    if find_spec("transformer_engine") is None:
        raise UnsupportedError(
            "`strategy='transformer_engine'` needs Transformer Engine. Install it with "
            "`pip install '.[transformer-engine]'`, or use `strategy='auto'`."
        )
    if device.type != "cuda":
        raise UnsupportedError(f"Transformer Engine runs only on NVIDIA GPUs, and this job is on {device}. {USE_AUTO}")


def attend_with_transformer_engine(
    context: ShardContext, mask: Mask, scores: Scores, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> Tensor:
    """Tensors are `[this rank's tokens, heads, dim]`."""
    lacks = {
        f"this mask ({mask.name()})": mask.function is not causal_mask_function,
        "attention sinks": sinks is not None,
        "a soft cap": bool(scores.softcap),
        "float32 (set `bf16=True`)": q.dtype == torch.float32,
    }
    for what in (what for what, needed in lacks.items() if needed):
        raise UnsupportedError(f"Transformer Engine's context parallelism does not support {what}. {USE_AUTO}")
    module = _module(context.cp, q.shape[1], k.shape[1], k.shape[2], v.shape[2], scores)
    real = context.documents.real
    if not context.documents.packed and not (real[:, 1:] & ~real[:, :-1]).any():  # no real token follows padding
        out = module(*(x.unflatten(0, (len(real), -1)).contiguous() for x in (q, k, v)))
        return out.view(len(q), -1, v.shape[2])
    move = context.once("thd", partial(ByDocument, context))
    parts = move.there(torch.cat([x.flatten(1) for x in (q, k, v)], 1)).split([x[0].numel() for x in (q, k, v)], 1)
    out = module(
        *(part.unflatten(1, x.shape[1:]).contiguous() for part, x in zip(parts, (q, k, v), strict=True)),
        qkv_format="thd",
        attn_mask_type="padding_causal",
        pad_between_seqs=False,  # a document's padding counts as its last tokens, which no real one sees
        **{f"cu_seqlens_{side}{kind}": move.edges for side in ("q", "kv") for kind in ("", "_padded")},
        **{f"max_seqlen_{side}": move.longest for side in ("q", "kv")},
    )
    return move.back(out.flatten(1)).unflatten(1, (-1, v.shape[2]))


@cache
def _module(cp: Group, heads: int, key_heads: int, key_dim: int, value_dim: int, scores: Scores) -> Any:
    from transformer_engine.pytorch import DotProductAttention

    module = DotProductAttention(
        heads, (key_dim, value_dim), key_heads, scores.dropout, qkv_format="bshd", softmax_scale=scores.scale
    )
    if cp.handle is not None and cp.size > 1:
        module.set_context_parallel_group(cp.handle, dist.get_process_group_ranks(cp.handle), torch.cuda.Stream())
    return module


class ByDocument:
    """Moves the real tokens to a layout in which each document is padded to 2·cp chunks and split in zigzag."""

    def __init__(self, context: ShardContext) -> None:
        self.cp, layout, real = context.cp, context.layout, context.documents.real
        ranks, device = self.cp.size, self.cp.device
        sizes = context.documents.ids[real].unique_consecutive(return_counts=True)[1]
        chunks = -(-sizes // (2 * ranks))
        edges = torch.nn.functional.pad(2 * chunks.cumsum(0), (1, 0))  # in one rank's tokens
        self.edges, self.longest = upload((edges * ranks).int(), device), 2 * ranks * int(chunks.max())
        self.lengths = layout.rows * layout.local, int(edges[-1])

        document = torch.repeat_interleave(sizes)
        offset, chunk = torch.arange(len(document)) - (sizes.cumsum(0) - sizes)[document], chunks[document]
        late = offset // chunk >= ranks
        to_rank = torch.where(late, 2 * ranks - 1 - offset // chunk, offset // chunk)
        to_slot = edges[document] + late * chunk + offset % chunk
        held = layout.holders[real]
        from_rank, from_slot = held // self.lengths[0], held % self.lengths[0]

        def side(rank: Tensor, slot: Tensor, peer: Tensor) -> tuple[Tensor, list[int]]:
            """This rank's slots in the order of their peers, and how many each peer has."""
            slot, peer = slot[rank == self.cp.rank], peer[rank == self.cp.rank]
            return upload(slot[peer.argsort(stable=True)], device), peer.bincount(minlength=ranks).tolist()

        self.sides = side(from_rank, from_slot, to_rank), side(to_rank, to_slot, from_rank)

    def there(self, x: Tensor) -> Tensor:
        return self._move(x, 0, 1)

    def back(self, x: Tensor) -> Tensor:
        """Padding gets zeros."""
        return self._move(x, 1, 0)

    def _move(self, x: Tensor, source: int, target: int) -> Tensor:
        (leaving, send), (arriving, receive) = self.sides[source], self.sides[target]
        x = self.cp.all_to_all(x.index_select(0, leaving), receive, send)
        return x.new_zeros(self.lengths[target], x.shape[1]).index_copy(0, arriving, x)
