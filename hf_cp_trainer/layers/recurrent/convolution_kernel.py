"""Triton kernels for a causal depthwise convolution with a halo, and SiLU. Importing this file needs Triton.

The compiler's kernels for the same take four times as long, since they cannot vectorize the shifted reads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

# The tile of one program
TILE_TOKENS = 16
TILE_CHANNELS = 128


def convolve_with_silu(x: Tensor, halo: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return what `_convolve_with_halo` does for SiLU and no dilation. It saves only its inputs."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return _Convolution.apply(_with_adjacent_channels(x), halo.contiguous(), offsets.contiguous(), weight, bias)


def _with_adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


def _grid(num_chunks: int, length: int, channels: int) -> tuple[int, int]:
    return num_chunks * triton.cdiv(length, TILE_TOKENS), triton.cdiv(channels, TILE_CHANNELS)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, halo: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, halo, offsets, weight, bias)
        out = x.new_empty(x.shape)
        _forward[_grid(*x.shape)](
            x, halo, offsets, weight.T.contiguous(), bias.contiguous(), out, None, None,
            *x.stride()[:2], 0, 0, x.shape[1], *weight.shape, TILE_TOKENS, TILE_CHANNELS,
        )  # fmt: skip
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, halo, offsets, weight, bias = ctx.saved_tensors
        dout = _with_adjacent_channels(grads[0])
        num_chunks, length, channels = x.shape
        taps = weight.T.contiguous()
        sizes = (length, *weight.shape, TILE_TOKENS, TILE_CHANNELS)
        grid = _grid(*x.shape)

        trains_weights = any(ctx.needs_input_grad[3:])
        sums = x.new_empty(grid[0], len(taps) + 1, channels, dtype=torch.float32) if trains_weights else None
        dtotal = x.new_empty(x.shape)
        strides = (*x.stride()[:2], *dout.stride()[:2])
        _forward[grid](x, halo, offsets, taps, bias.contiguous(), dtotal, dout, sums, *strides, *sizes)

        dx, dhalo = x.new_empty(x.shape), torch.empty_like(halo)
        _backward[_grid(num_chunks, length + halo.shape[1], channels)](dtotal, offsets, taps, dx, dhalo, *sizes)
        if sums is None:
            return dx, dhalo, None, None, None
        total = sums.sum(0)
        return dx, dhalo, None, total[:-1].T.to(weight.dtype), total[-1].to(bias.dtype)


@triton.jit
def _read_weights(weights: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return a row of weights in fp32, once for each token. Broadcasting it later would go through shared memory."""
    return tl.load(tl.broadcast_to(weights, mask.shape), mask, other=0).to(tl.float32)


@triton.jit
def _read_earlier(
    x: tl.tensor,
    halo: tl.tensor,
    token_stride: tl.tensor,
    token: tl.tensor,
    is_visible: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Return some tokens of a chunk in fp32. A negative token counts back from `halo`, the end of the halo."""
    in_chunk = tl.load(x + token * token_stride, is_visible & (token >= 0), other=0)
    in_halo = tl.load(halo + token * CHANNELS, is_visible & (token < 0), other=0)
    return in_chunk.to(tl.float32) + in_halo.to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def _forward(
    x: tl.tensor,
    halo: tl.tensor,
    offsets: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    dout: tl.tensor,
    sums: tl.tensor,
    chunk_stride: tl.int64,
    token_stride: tl.int64,
    dout_chunk_stride: tl.int64,
    dout_token_stride: tl.int64,
    length: tl.int32,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write the output into `out`, or if `dout` is given, the gradient before the activation.

    `sums`, if given, gets each tile's part of the gradients of the taps and the bias.
    """
    tile = tl.program_id(0).to(tl.int64)
    chunk = tile // tl.cdiv(length, TOKENS)
    token = tile % tl.cdiv(length, TOKENS) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_channel = channel < CHANNELS
    is_inside = (token < length) & is_channel
    offset = tl.load(offsets + chunk * length + token, token < length, other=0)
    x += chunk * chunk_stride + channel
    halo += (chunk + 1) * (TAPS - 1) * CHANNELS + channel

    total = _read_weights(bias + channel, is_inside)
    for distance in tl.static_range(TAPS):
        earlier = _read_earlier(x, halo, token_stride, token - distance, is_inside & (offset >= distance), CHANNELS)
        total += earlier * _read_weights(taps + (TAPS - 1 - distance) * CHANNELS + channel, is_inside)
    gate = tl.sigmoid(total)
    if dout is None:
        result = total * gate
    else:
        grad = tl.load(dout + chunk * dout_chunk_stride + token * dout_token_stride + channel, is_inside, other=0)
        result = grad.to(tl.float32) * gate * (1 + total * (1 - gate))
    tl.store(out + (chunk * length + token) * CHANNELS + channel, result, is_inside)

    if sums is not None:
        sums += tile * (TAPS + 1) * CHANNELS + channel
        tl.store(sums + TAPS * CHANNELS, tl.sum(result, 0, keep_dims=True), is_channel)
        for distance in tl.static_range(TAPS):
            earlier = _read_earlier(x, halo, token_stride, token - distance, is_inside & (offset >= distance), CHANNELS)
            tl.store(sums + (TAPS - 1 - distance) * CHANNELS, tl.sum(result * earlier, 0, keep_dims=True), is_channel)


@triton.jit(do_not_specialize=["length"])
def _backward(
    dtotal: tl.tensor,
    offsets: tl.tensor,
    taps: tl.tensor,
    dx: tl.tensor,
    dhalo: tl.tensor,
    length: tl.int32,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Give each token of a chunk and of its halo the gradients of the tokens that read it."""
    tile = tl.program_id(0).to(tl.int64)
    tiles_per_chunk = tl.cdiv(length + TAPS - 1, TOKENS)
    chunk = tile // tiles_per_chunk
    token = tile % tiles_per_chunk * TOKENS + tl.arange(0, TOKENS)[:, None] - (TAPS - 1)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_channel = channel < CHANNELS

    total = tl.zeros((TOKENS, WIDTH), tl.float32)
    for distance in tl.static_range(TAPS):
        reader = token + distance
        offset = tl.load(offsets + chunk * length + reader, (reader >= 0) & (reader < length), other=-1)
        reads = (offset >= distance) & is_channel
        grad = tl.load(dtotal + (chunk * length + reader) * CHANNELS + channel, reads, other=0).to(tl.float32)
        total += grad * _read_weights(taps + (TAPS - 1 - distance) * CHANNELS + channel, reads)
    tl.store(dx + (chunk * length + token) * CHANNELS + channel, total, (token >= 0) & (token < length) & is_channel)
    tl.store(dhalo + ((chunk + 1) * (TAPS - 1) + token) * CHANNELS + channel, total, (token < 0) & is_channel)
