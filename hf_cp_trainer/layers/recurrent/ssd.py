"""Mamba2's scan as 16-bit matrix products (the state space duality), for GPUs without `mamba_ssm`.

That package needs a compiler to install. transformers' fallback for it works in fp32, one pass at a time.

The tokens are cut into *chunks*, within which the scan is masked attention. One call scans a *span* of many chunks.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import maybe_fused

CHUNK_TOKENS = 128
# The limits of a span. Passing the state between its chunks costs the square of their number.
MAX_SPAN_CHUNKS = 1024
MAX_SPAN_TOKENS_TIMES_HEADS = 2**20
ALIGNED_CHUNKS = 8  # passing the state is three times as fast for a multiple of this, so a long sequence is padded
_CHUNK_AXES = (1, 1, 1, 1, 1, None, None)  # of the arguments of `_scan_span`


def ssd_scan(
    context: ShardContext,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    seq_idx: Tensor | None = None,
    *,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    chunk_tokens: int = CHUNK_TOKENS,
    max_span_chunks: int = MAX_SPAN_CHUNKS,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the output of transformers' `mamba2_chunk_scan`, from the same arguments.

    Args:
        context: Says whether to compile.
        hidden_states: `[batch, length, heads, dim]`.
        dt: `[batch, length, heads]`: the step sizes.
        A: `[heads]`: the rates of decay.
        B: `[batch, length, groups, state size]`: writes to the state.
        C: Shaped like `B`: reads the state.
        D: `[heads]`: the factor on the skip connection.
        dt_bias: `[heads]`: is added to `dt`.
        dt_softplus: Whether to apply softplus to that sum.
        dt_limit: The range to which the step sizes are then clamped.
        seq_idx: `[batch, length]`: the number of each token's document, in rising order.
        initial_states: `[batch, heads, dim, state size]`: the state to continue from.
        return_final_states: Whether to also return the state after the last token. It needs `seq_idx` to be `None`.
        chunk_tokens: The length of a chunk. The model's own `chunk_size` is ignored.
        max_span_chunks: The most chunks in a span.
    """
    batch_size, length, num_heads, head_dim = hidden_states.shape
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias.float()
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    if seq_idx is None:
        seq_idx = torch.zeros_like(dt[..., 0], dtype=torch.int32)
    chunked = [_split_into_chunks(x, chunk_tokens) for x in (hidden_states, dt, B, C, seq_idx)]
    if D is None:
        D = torch.zeros_like(A)

    state = hidden_states.new_zeros(batch_size, 1, num_heads, B.shape[3], head_dim)
    if initial_states is not None:
        state = state + initial_states.mT[:, None].to(state.dtype)
    state_document = seq_idx[:, :1].clone(memory_format=torch.contiguous_format)
    chunks_that_fit = MAX_SPAN_TOKENS_TIMES_HEADS // (chunk_tokens * batch_size * num_heads)
    span_chunks = min(max_span_chunks, max(1, chunks_that_fit))
    if span_chunks > ALIGNED_CHUNKS:
        span_chunks -= span_chunks % ALIGNED_CHUNKS
    is_one_span = length <= span_chunks * chunk_tokens
    spans = [chunked] if is_one_span else zip(*(x.split(span_chunks, 1) for x in chunked), strict=True)
    outputs = []
    for *inputs, documents in spans:
        out, state = maybe_fused(
            context, _scan_span, _CHUNK_AXES, *inputs, documents, state, state_document, A.float(), D
        )
        state_document = documents[:, -1, -1:].clone(memory_format=torch.contiguous_format)
        outputs.append(out.flatten(1, 2))
    out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
    if out.shape[1] > length:
        out = out[:, :length]
    return (out, state[:, 0].mT) if return_final_states else out


def _split_into_chunks(x: Tensor, chunk_tokens: int) -> Tensor:
    """Turn `[batch, length, ...]` into `[batch, chunks, chunk_tokens, ...]`, padded with zeros."""
    is_long = x.shape[1] > ALIGNED_CHUNKS**2 * chunk_tokens
    num_missing = -x.shape[1] % (ALIGNED_CHUNKS * chunk_tokens if is_long else chunk_tokens)
    if num_missing:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, num_missing))
    return x.unflatten(1, (-1, chunk_tokens))


def _scan_span(
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    documents: Tensor,
    state: Tensor,
    state_document: Tensor,
    A: Tensor,
    D: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return a span's output, and the state after it. `state` is the one before it, and belongs to `state_document`.

    Axes: sequences `r`, chunks `c` and `z`, a chunk's tokens `l` and `s`, groups `g`, a group's heads `h`, the state
    size `n`, and the head dimension `p`.
    """
    dtype = x.dtype
    num_groups = B.shape[3]
    values = x.unflatten(3, (num_groups, -1))  # r c l g h p
    dt = dt.unflatten(3, (num_groups, -1)).permute(0, 1, 3, 4, 2)  # r c g h l
    log_decay = (dt * A.view(num_groups, -1, 1)).cumsum(-1)  # r c g h l, since the chunk's start

    # The output from the tokens of the same chunk, as masked attention.
    mask = (documents[..., :, None] == documents[..., None, :]).tril()[:, :, None, None]
    decay = (log_decay[..., :, None] - log_decay[..., None, :]).where(mask, -torch.inf).exp()
    scores = torch.einsum("rclgn,rcsgn->rcgls", C, B)[:, :, :, None] * decay * dt[..., None, :]
    intra_chunk = torch.einsum("rcghls,rcsghp->rclghp", scores.to(dtype), values)

    # What each chunk adds to the state. Only the tokens of its last document count.
    to_end = (log_decay[..., -1:] - log_decay).exp() * dt * (documents == documents[..., -1:])[:, :, None, None]
    updates = torch.einsum("rcsgn,rcsghp->rcghnp", B, (values * to_end.permute(0, 1, 4, 2, 3)[..., None]).to(dtype))
    updates = updates.flatten(2, 3)  # r c (g h) n p
    last_documents = documents[..., -1]

    # The state before each chunk, which belongs to the document that the chunk before it ends in.
    state_documents = torch.cat([state_document, last_documents[:, :-1]], 1)
    chunk_log_decay = log_decay[..., -1].flatten(2).mT.double()  # r (g h) c
    log_after = chunk_log_decay.cumsum(-1)
    log_before = log_after - chunk_log_decay
    chunk_mask = (state_documents[:, :, None] == last_documents[:, None, :]).tril(-1)[:, None]
    chunk_decay = (log_before[..., :, None] - log_after[..., None, :]).float().where(chunk_mask, -torch.inf).exp()
    state_decay = log_before.mT.float().exp() * (state_documents == state_document)[..., None]
    states = torch.einsum("rhcz,rzhnp->rchnp", chunk_decay.to(dtype), updates) + state_decay[..., None, None] * state
    last_decay = chunk_log_decay[..., -1].float().exp() * (state_documents[:, -1:] == last_documents[:, -1:])
    final_state = states[:, -1:] * last_decay[:, None, :, None, None] + updates[:, -1:]

    # The output from that state, for the tokens that continue its document.
    from_start = log_decay.exp() * (documents == state_documents[..., None])[:, :, None, None]
    inter_chunk = torch.einsum("rclgn,rcghnp->rclghp", C, states.to(dtype).unflatten(2, (num_groups, -1)))
    out = (intra_chunk + inter_chunk * from_start.permute(0, 1, 4, 2, 3)[..., None]).flatten(3, 4)
    out = out + x * D.float().view(len(D), -1)
    return out.to(dtype), final_state.to(dtype).contiguous()
