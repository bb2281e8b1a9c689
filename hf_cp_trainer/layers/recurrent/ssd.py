"""Mamba2's scan as 16-bit matrix products (the state space duality), for GPUs without `mamba_ssm`.

That package needs a compiler to install. transformers' stand-in for it works in fp32, one pass at a time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import fused

CHUNK = 128
SPAN_HEADS = 2**20  # the tokens times heads of one call; the states between its chunks cost their number squared
MOST_CHUNKS = 1024
_CHUNK_AXES = (1, 1, 1, 1, 1, None, None)  # of the arguments of `_scan_span`


def ssd_scan(
    context: ShardContext,
    hidden_states: Tensor,  # [rows, tokens, heads, dim]
    dt: Tensor,  # [rows, tokens, heads]
    A: Tensor,  # [heads]
    B: Tensor,  # [rows, tokens, groups, state]
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    seq_idx: Tensor | None = None,  # [rows, tokens]: each token's document, rising
    **_: Any,
) -> Tensor:
    """It takes the arguments of transformers' `mamba2_chunk_scan`."""
    rows, length, heads = hidden_states.shape[:3]
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias.float()
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    ids = torch.zeros_like(dt[..., 0], dtype=torch.int32) if seq_idx is None else seq_idx
    chunked = [_in_chunks(x) for x in (hidden_states, dt, B, C, ids)]
    skip = torch.zeros_like(A) if D is None else D

    state = hidden_states.new_zeros(rows, 1, heads, B.shape[3], hidden_states.shape[3])
    last = ids[:, :1].clone(memory_format=torch.contiguous_format)
    size, outputs = min(MOST_CHUNKS, max(1, SPAN_HEADS // (CHUNK * rows * heads))), []
    spans = [chunked] if length <= size * CHUNK else zip(*(x.split(size, 1) for x in chunked), strict=True)
    for *span, documents in spans:
        out, state = fused(context, _scan_span, _CHUNK_AXES, *span, documents, state, last, A.float(), skip)
        last = documents[:, -1, -1:].clone(memory_format=torch.contiguous_format)
        outputs.append(out.flatten(1, 2))
    out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
    return out if out.shape[1] == length else out[:, :length]


def _in_chunks(x: Tensor) -> Tensor:
    missing = -x.shape[1] % CHUNK
    return (F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing)) if missing else x).unflatten(1, (-1, CHUNK))


def _scan_span(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, ids: Tensor, state: Tensor, last: Tensor, A: Tensor, D: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the output, and the state after it. `state` is the one before it, of the document `last`.

    Axes: rows `r`, chunks `c` and `z`, tokens `l` and `s`, groups `g`, a group's heads `h`, and `n` x `p` states.
    """
    dtype, groups = x.dtype, B.shape[3]
    grouped, dt = x.unflatten(3, (groups, -1)), dt.unflatten(3, (groups, -1)).permute(0, 1, 3, 4, 2)
    decay = (dt * A.view(groups, -1, 1)).cumsum(-1)  # r c g h l, as a logarithm

    # Inside each chunk, as masked attention.
    sees = (ids[..., :, None] == ids[..., None, :]).tril()[:, :, None, None]
    fades = (decay[..., :, None] - decay[..., None, :]).where(sees, -torch.inf).exp()
    scores = torch.einsum("rclgn,rcsgn->rcgls", C, B)[:, :, :, None] * fades * dt[..., None, :]
    near = torch.einsum("rcghls,rcsghp->rclghp", scores.to(dtype), grouped)

    # What each chunk adds to the state, and the state that reaches each.
    lasts = (decay[..., -1:] - decay).exp() * dt * (ids == ids[..., -1:])[:, :, None, None]
    added = torch.einsum("rcsgn,rcsghp->rcghnp", B, (grouped * lasts.permute(0, 1, 4, 2, 3)[..., None]).to(dtype))
    added, owners = torch.cat([state, added.flatten(2, 3)], 1), torch.cat([last, ids[..., -1]], 1)
    ends = F.pad(decay[..., -1].flatten(2).mT.double(), (1, 0)).cumsum(-1)  # r (g h) c
    reaches = (owners[:, :, None] == owners[:, None, :]).tril()[:, None]
    carry = (ends[..., :, None] - ends[..., None, :]).float().where(reaches, -torch.inf).exp()
    states = torch.einsum("rhcz,rzhnp->rchnp", carry.to(dtype), added)

    firsts = decay.exp() * (ids == owners[:, :-1, None])[:, :, None, None]
    far = torch.einsum("rclgn,rcghnp->rclghp", C, states[:, :-1].unflatten(2, (groups, -1)))
    out = (near + far * firsts.permute(0, 1, 4, 2, 3)[..., None]).flatten(3, 4) + x * D.float().view(len(D), -1)
    return out.to(dtype), states[:, -1:].clone()
