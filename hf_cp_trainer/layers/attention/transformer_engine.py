"""Attention by Transformer Engine's own ring.

Unpacked sequences in our zigzag already have its `bshd` layout. For `thd` it wants each document padded and split on
its own, so the tokens move to that layout for the attention call, and back. The rest of the decoder keeps ours.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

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
    """Raise unless Transformer Engine is installed, and can run on this device."""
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
    """Run causal attention across the CP group. Tensors are `[local tokens, heads, dim]`."""
    _check_features(mask, scores, q.dtype, sinks)
    plan = context.plan
    value_dim = v.shape[2]
    module = _attention_module(context.cp, q.shape[1], k.shape[1], k.shape[2], value_dim, scores)
    if _has_bshd_layout(plan):
        out = module(*(x.unflatten(0, (plan.layout.batch_size, -1)).contiguous() for x in (q, k, v)))
        return out.view(len(q), -1, value_dim)

    thd = context.once("thd", partial(ThdLayout, plan))
    qkv = thd.route(torch.cat([x.flatten(1) for x in (q, k, v)], 1))
    parts = qkv.split([x[0].numel() for x in (q, k, v)], 1)
    out = module(
        *(part.unflatten(1, x.shape[1:]).contiguous() for part, x in zip(parts, (q, k, v), strict=True)),
        qkv_format="thd",
        attn_mask_type="padding_causal",
        pad_between_seqs=False,  # a document's padding counts as its last tokens, which no other token sees
        cu_seqlens_q=thd.cu_seqlens,
        cu_seqlens_q_padded=thd.cu_seqlens,
        cu_seqlens_kv=thd.cu_seqlens,
        cu_seqlens_kv_padded=thd.cu_seqlens,
        max_seqlen_q=thd.max_seqlen,
        max_seqlen_kv=thd.max_seqlen,
    )
    return torch.unflatten(thd.route.adjoint(out.flatten(1)), 1, (-1, value_dim))


def _check_features(mask: Mask, scores: Scores, dtype: torch.dtype, sinks: Tensor | None) -> None:
    """Raise if the layer needs something that Transformer Engine's ring lacks."""
    features = {
        f"this mask ({mask.name()})": mask.function is not causal_mask_function,
        "attention sinks": sinks is not None,
        "a soft cap": bool(scores.softcap),
        "float32 (set `bf16=True`)": dtype == torch.float32,
    }
    for feature, is_needed in features.items():
        if is_needed:
            raise UnsupportedError(f"Transformer Engine's context parallelism does not support {feature}. {USE_AUTO}")


def _has_bshd_layout(plan: ShardPlan) -> bool:
    """Whether the shards are in zigzag, and each sequence is one document with padding only on the right."""
    non_padding = plan.segments.non_padding
    is_right_padded = not (non_padding[:, 1:] & ~non_padding[:, :-1]).any()
    return isinstance(plan.layout, Zigzag) and is_right_padded and not plan.segments.is_packed


@cache
def _attention_module(
    cp: Group, num_heads: int, num_kv_heads: int, key_dim: int, value_dim: int, scores: Scores
) -> Callable[..., Tensor]:
    from transformer_engine.pytorch import DotProductAttention

    module = DotProductAttention(
        num_heads, (key_dim, value_dim), num_kv_heads, scores.dropout, qkv_format="bshd", softmax_scale=scores.scale
    )
    if cp.handle is not None and cp.size > 1:
        module.set_context_parallel_group(cp.handle, dist.get_process_group_ranks(cp.handle), torch.cuda.Stream())
    attend: Callable[..., Tensor] = module
    return attend


class ThdLayout:
    """Transformer Engine's layout for packed sequences: each document is padded to 2·cp chunks, and split in zigzag.

    That is its own convention, whichever layout the plan has.

    Attributes:
        route: Moves the non-padding tokens there from this rank's flattened shard. Its adjoint moves them back.
        cu_seqlens: The offsets of the padded documents.
        max_seqlen: The length of the longest padded document.
    """

    def __init__(self, plan: ShardPlan) -> None:
        cp = plan.cp
        non_padding = plan.segments.non_padding
        num_chunks = 2 * cp.size

        # For each document
        lengths = plan.segments.ids[non_padding].unique_consecutive(return_counts=True)[1]
        chunk_lengths = (lengths + num_chunks - 1) // num_chunks
        local_starts = F.pad(2 * chunk_lengths.cumsum(0), (1, 0))  # among one rank's tokens
        self.cu_seqlens = upload((local_starts * cp.size).int(), cp.device)
        self.max_seqlen = num_chunks * int(chunk_lengths.max())

        # For each non-padding token
        document = torch.repeat_interleave(lengths)
        offset = torch.arange(len(document)) - (lengths.cumsum(0) - lengths)[document]
        chunk_length = chunk_lengths[document]
        chunk = offset // chunk_length
        is_second_chunk = chunk >= cp.size
        rank = torch.where(is_second_chunk, num_chunks - 1 - chunk, chunk)
        local_index = local_starts[document] + chunk_length.where(is_second_chunk, 0) + offset % chunk_length

        wanted = torch.full((cp.size, int(local_starts[-1])), NONE)
        wanted[rank, local_index] = plan.layout.slots[non_padding.flatten()]
        self.route = plan.fetch(list(wanted))
