"""Short causal convolutions. Each chunk of a row needs only a halo: the few tokens before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from hf_cp_trainer.compat.python import defining_module
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import fused
from hf_cp_trainer.tensors import upload


def convolve(
    context: ShardContext,
    original: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **kwargs: Any,
) -> Tensor:
    """Stand in for the model's convolution of `[rows, channels, local tokens]`, in the layers' own memory layout."""
    layout, dilation = context.layout, kwargs.get("dilation", 1)
    reach = (weight.shape[-1] - 1) * dilation
    function = context.once(("activation", activation), lambda: ACT2FN[activation or "linear"])
    stock = partial(original, weight=weight, bias=bias, activation=activation, **kwargs)
    if context.probing:
        if not defining_module(original).startswith("transformers."):
            ours = partial(_convolve, weight=weight, bias=bias, activation=function, dilation=dilation)
            _check(stock, ours, x, reach)
        return x * weight[:, -1:].to(x.dtype)
    if reach == 0 or (layout.size == 1 and not context.documents.packed and not context.fuses):
        return stock(x)
    context.kernels["convolutions"].add("fused" if context.fuses else "PyTorch")
    sources, offsets = context.once(("convolution", reach), lambda: _halos(context, reach))
    chunks = x.transpose(1, 2).unflatten(1, (-1, layout.chunk)).flatten(0, 1)  # [chunks, tokens, channels]
    halo = context.cp.all_gather(chunks[:, -reach:]).flatten(0, 2)[sources]
    out = fused(context, _convolve, chunks, halo, offsets, weight, bias, function, dilation)
    return out.view(layout.rows, layout.local, -1).transpose(1, 2)


def _convolve(
    x: Tensor, halo: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor | None, activation: Callable, dilation: int
) -> Tensor:
    """`offsets` count from each token's document's start, before which it sees zeros."""
    line, total = torch.cat([halo, x], 1), 0 if bias is None else bias.float()
    for tap in range(weight.shape[1]):
        start = tap * dilation
        earlier = line[:, start : start + x.shape[1]].where(offsets[..., None] >= halo.shape[1] - start, 0)
        total = total + earlier.float() * weight[:, tap].float()
    return activation(total).to(x.dtype)


def _check(stock: Callable[..., Tensor], ours: Callable[..., Tensor], x: Tensor, reach: int) -> None:
    """Code outside transformers might compute something else under the same name."""
    tokens = torch.arange(x.numel(), device=x.device).sin().to(x.dtype).view(len(x), x.shape[2], -1)
    offsets = torch.arange(x.shape[2], device=x.device)
    want, got = stock(tokens.mT).mT.float(), ours(tokens, tokens.new_zeros(len(x), reach, x.shape[1]), offsets).float()
    if want.shape != got.shape or (want - got).norm() > 0.03 * want.norm():
        raise UnsupportedError(f"The model's `causal_conv1d_fn` is not a plain causal convolution. {USE_TRAINER}")


def _halos(context: ShardContext, reach: int) -> tuple[Tensor, Tensor]:
    """Return the places of this rank's halos among all chunks' last tokens, and its tokens' offsets in documents."""
    layout, device = context.layout, context.cp.device
    tails = layout.addresses.view(-1, layout.chunk)[:, -reach:].flatten()
    among_tails = torch.zeros(layout.rows * layout.padded, dtype=torch.long).scatter_(
        0, tails, torch.arange(len(tails))
    )
    starts = layout.addresses[layout.rank].view(-1, layout.chunk)[:, :1]
    offsets = layout.columns[layout.rank] - layout.shard(context.documents.first)
    sources = among_tails[(starts + torch.arange(-reach, 0)).clamp(min=0)]
    return upload(sources, device), upload(offsets.view(-1, layout.chunk), device)
