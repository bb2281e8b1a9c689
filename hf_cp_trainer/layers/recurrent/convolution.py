"""Short causal convolutions. Each chunk of a row needs only the few tokens before it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.tensors import upload


def convolve(
    context: ShardContext, original: Callable[..., Tensor], x: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Run the model's own convolution on `[rows, channels, local tokens]`."""
    reach = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    if context.probing:
        return x * weight[:, -1:].to(x.dtype)
    layout = context.layout
    if reach == 0 or (layout.size == 1 and not context.documents.packed):
        return original(x, weight, *args, **kwargs)
    sources, picks = context.once(("convolution", reach), lambda: _line_up(context, reach))
    tokens = x.transpose(1, 2)  # [rows, local, channels]
    tails = context.cp.all_gather(tokens.unflatten(1, (-1, layout.chunk))[:, :, -reach:])
    pool = torch.cat([tokens.flatten(0, 1), tails.flatten(0, 3), x.new_zeros(1, x.shape[1])])
    out = original(pool.index_select(0, sources).T[None], weight, *args, **kwargs)
    return out[0].T.index_select(0, picks).unflatten(0, (layout.rows, -1)).transpose(1, 2)


def _line_up(context: ShardContext, reach: int) -> tuple[Tensor, Tensor]:
    """Lay this rank's tokens in one line, with `reach` tokens of history before each chunk and each document.

    History from before a document's start is zeros. Return the line's places in the pool (own tokens, every chunk's
    tail, one zero), and the own tokens' places in the line.
    """
    layout = context.layout
    own = layout.addresses[layout.rank]
    tails = layout.addresses.view(-1, layout.chunk)[:, -reach:].flatten()
    zero = len(own) + len(tails)
    in_pool = torch.full((layout.rows * layout.padded,), zero)
    in_pool[tails] = len(own) + torch.arange(len(tails))

    first = layout.pad(context.documents.first) + torch.arange(layout.rows)[:, None] * layout.padded
    first = first.flatten()[own]
    begins = (own % layout.chunk == 0) | (own == first)
    picks = torch.arange(len(own)) + reach * begins.cumsum(0)
    history = own[begins, None] + torch.arange(-reach, 0)
    sources = torch.empty(int(picks[-1]) + 1, dtype=torch.long)
    sources[picks] = torch.arange(len(own))
    sources[picks[begins, None] + torch.arange(-reach, 0)] = in_pool[history.clamp(min=0)].where(
        history >= first[begins, None], zero
    )
    return upload(sources, context.cp.device), upload(picks, context.cp.device)
