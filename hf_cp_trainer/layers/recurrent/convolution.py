"""Short causal convolutions. Each chunk of a row needs only a halo: the few tokens before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from hf_cp_trainer.compat.python import defining_module
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import fused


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
    layout, dilation = context.plan.layout, kwargs.get("dilation", 1)
    halo_size = (weight.shape[-1] - 1) * dilation
    function = context.once(("activation", activation), lambda: ACT2FN[activation or "linear"])
    stock = partial(original, weight=weight, bias=bias, activation=activation, **kwargs)
    if context.probing:
        if not defining_module(original).startswith("transformers."):
            ours = partial(_convolve, weight=weight, bias=bias, activation=function, dilation=dilation)
            _check(stock, ours, x, halo_size)
        return x * weight[:, -1:].to(x.dtype)
    if halo_size == 0 or (layout.cp_size == 1 and not context.plan.segments.is_packed and not context.fuses):
        return stock(x)
    context.kernels["convolutions"].add("fused" if context.fuses else "PyTorch")
    tokens = x.transpose(1, 2)
    chunks = layout.split_into_chunks(tokens)
    offsets = layout.split_into_chunks(context.plan.local_offsets)
    halo = context.plan.halo(halo_size)(tokens.flatten(0, 1)).unflatten(0, (-1, halo_size)).contiguous()
    out = fused(context, _convolve, (1, None, 1), chunks, halo, offsets, weight, bias, function, dilation)
    return out.view(layout.batch_size, layout.local_length, -1).transpose(1, 2)


def is_causal_convolution(module: nn.Module) -> bool:
    """Whether it is depthwise, and padded so that its first outputs are causal. Its caller drops the others."""
    if type(module) is not nn.Conv1d or module.groups != module.in_channels or module.groups != module.out_channels:
        return False
    is_plain = module.stride == module.dilation == (1,) and module.padding_mode == "zeros"
    return is_plain and module.padding == (module.kernel_size[0] - 1,) != (0,)


def convolve_as_module(module: nn.Conv1d, context: ShardContext, original: Callable[..., Tensor], x: Tensor) -> Tensor:
    return convolve(context, lambda x, **_: original(x)[..., : x.shape[-1]], x, module.weight[:, 0], module.bias)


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


def _check(stock: Callable[..., Tensor], ours: Callable[..., Tensor], x: Tensor, halo_size: int) -> None:
    """Code outside transformers might compute something else under the same name."""
    tokens = torch.arange(x.numel(), device=x.device).sin().to(x.dtype).view(len(x), x.shape[2], -1)
    offsets = torch.arange(x.shape[2], device=x.device)
    want, got = (
        stock(tokens.mT).mT.float(),
        ours(tokens, tokens.new_zeros(len(x), halo_size, x.shape[1]), offsets).float(),
    )
    if want.shape != got.shape or (want - got).norm() > 0.03 * want.norm():
        raise UnsupportedError(f"The model's `causal_conv1d_fn` is not a plain causal convolution. {USE_TRAINER}")
