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
from torch.nn import functional as F
from transformers.masking_utils import causal_mask_function

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.plan.layout import Zigzag
from hf_cp_trainer.plan.segments import NONE
from hf_cp_trainer.plan.shard_plan import ShardPlan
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
    real = context.plan.segments.non_padding
    is_right_padded = not (real[:, 1:] & ~real[:, :-1]).any()
    if isinstance(context.plan.layout, Zigzag) and is_right_padded and not context.plan.segments.is_packed:
        out = module(*(x.unflatten(0, (len(real), -1)).contiguous() for x in (q, k, v)))
        return out.view(len(q), -1, v.shape[2])
    thd = context.once("thd", partial(ThdLayout, context.plan))
    parts = thd.route(torch.cat([x.flatten(1) for x in (q, k, v)], 1)).split([x[0].numel() for x in (q, k, v)], 1)
    out = module(
        *(part.unflatten(1, x.shape[1:]).contiguous() for part, x in zip(parts, (q, k, v), strict=True)),
        qkv_format="thd",
        attn_mask_type="padding_causal",
        pad_between_seqs=False,  # a document's padding counts as its last tokens, which no real one sees
        **{f"cu_seqlens_{side}{kind}": thd.cu_seqlens for side in ("q", "kv") for kind in ("", "_padded")},
        **{f"max_seqlen_{side}": thd.max_seqlen for side in ("q", "kv")},
    )
    return thd.route.adjoint(out.flatten(1)).unflatten(1, (-1, v.shape[2]))


@cache
def _module(cp: Group, heads: int, key_heads: int, key_dim: int, value_dim: int, scores: Scores) -> Any:
    from transformer_engine.pytorch import DotProductAttention

    module = DotProductAttention(
        heads, (key_dim, value_dim), key_heads, scores.dropout, qkv_format="bshd", softmax_scale=scores.scale
    )
    if cp.handle is not None and cp.size > 1:
        module.set_context_parallel_group(cp.handle, dist.get_process_group_ranks(cp.handle), torch.cuda.Stream())
    return module


class ThdLayout:
    """Transformer Engine's layout for packed sequences: each document is padded to 2·cp chunks, and split in zigzag.

    Attributes:
        route: Moves the non-padding tokens there from this rank's flattened shard. Its adjoint moves them back.
        cu_seqlens: Of the padded documents.
        max_seqlen: The longest of them.
    """

    def __init__(self, plan: ShardPlan) -> None:
        cp, non_padding = plan.cp, plan.segments.non_padding
        sizes = plan.segments.ids[non_padding].unique_consecutive(return_counts=True)[1]
        chunk_lengths = (sizes + 2 * cp.size - 1) // (2 * cp.size)
        local_starts = F.pad(2 * chunk_lengths.cumsum(0), (1, 0))  # of the documents, among one rank's tokens
        self.cu_seqlens = upload((local_starts * cp.size).int(), cp.device)
        self.max_seqlen = 2 * cp.size * int(chunk_lengths.max())

        document = torch.repeat_interleave(sizes)
        offset = torch.arange(len(document)) - (sizes.cumsum(0) - sizes)[document]
        chunk_length = chunk_lengths[document]
        chunk = offset // chunk_length
        is_late = chunk >= cp.size
        rank = torch.where(is_late, 2 * cp.size - 1 - chunk, chunk)
        place = local_starts[document] + is_late * chunk_length + offset % chunk_length
        wanted = torch.full((cp.size, int(local_starts[-1])), NONE)
        wanted[rank, place] = plan.layout.slots[non_padding.flatten()]
        self.route = plan.fetch(list(wanted))
