"""Attention kernels on one device, behind one interface.

Tensors are `[tokens, heads, dim]`, and the log-sum-exp is `[heads, tokens]` in fp32. `backward` takes the output and
log-sum-exp of the *whole* softmax, which may also cover other keys and a sink, and returns this kernel's share.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from .. import upstream
from ..collectives import pad_rows

Forward = tuple[Tensor, Tensor, Any]  # output, log-sum-exp, and what `backward` needs to redraw dropout
Gradients = tuple[Tensor, ...]
CUDNN_BUCKET = 2048  # cuDNN builds a plan for each new length, in about 0.1 s
CUDNN_TILE = 65536
FLEX_BLOCK = 128


@dataclass(frozen=True)
class Scores:
    """What happens between the dot product and the weighted sum."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0


class Kernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward: ...

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients: ...


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def _widen(*tensors: Tensor) -> list[Tensor]:
    """Pad to one head size, a multiple of 8. Zeros change neither scores nor sums."""
    width = -(-max(x.shape[-1] for x in tensors) // 8) * 8
    return [x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in tensors]


def _aligned(x: Tensor) -> Tensor:
    """Kernels read a view of the exchange's buffer in place, if rows begin on 16 bytes and offsets fit 32 bits."""
    dense_rows = x.stride()[1:] == (x.shape[2], 1) and x.stride(0) % 8 == x.storage_offset() % 8 == 0
    return x if dense_rows and len(x) * x.stride(0) < 2**31 else x.contiguous()


@dataclass
class Cudnn:
    """One causal square, or one full rectangle."""

    scores: Scores
    causal: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        if not self.causal or len(q) < 1.5 * CUDNN_TILE:
            return self._forward(q, k, v)
        # The kernel runs a long causal square slower than its rectangles, whose keys stay in the cache.
        out, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        for start in range(0, len(q), CUDNN_TILE):
            at = slice(start, start + CUDNN_TILE)
            near, near_lse, state = self._forward(q[at], k[at], v[at])
            if start:
                queries = pad_rows(q[at], -(-len(near) // CUDNN_BUCKET) * CUDNN_BUCKET)
                far, far_lse, _ = Cudnn(self.scores, False).forward(queries, k[:start], v[:start])
                lse[:, at] = torch.logaddexp(near_lse, far_lse[:, : len(near)])
                torch.lerp(far[: len(near)], near, (near_lse - lse[:, at]).exp().T[..., None].to(q.dtype), out=out[at])
            else:
                out[at], lse[:, at] = near, near_lse
        return out, lse, state

    def _forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, lse, *state = upstream.cudnn_forward(
            *self._bucket(q, k, v), None, True, 0.0, self.causal, False, scale=self.scores.scale
        )
        return _tokens_first(out)[: len(q)], lse.flatten(2)[0, :, : len(q)], (lse.shape[3:], *state[:2], *state[4:6])

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        out, lse, (trailing, starts_q, starts_k, seed, offset) = result
        tensors = self._bucket(dout, q, k, v, out)
        queries, keys = tensors[1].shape[2], tensors[2].shape[2]
        lse = F.pad(lse, (0, queries - len(q))).contiguous().view(1, -1, queries, *trailing)
        grads = upstream.cudnn_backward(
            *tensors, lse, seed, offset, None, starts_q, starts_k, queries, keys, 0.0, self.causal,
            scale=self.scores.scale,
        )  # fmt: skip
        return tuple(_tokens_first(grad)[: len(x)] for grad, x in zip(grads, (q, k, v), strict=True))

    def _bucket(self, *tensors: Tensor) -> list[Tensor]:
        """Round a causal length up. No earlier token sees the added ones."""
        step = CUDNN_BUCKET if self.causal else 1
        return _heads_first(*(_aligned(pad_rows(x, -(-len(x) // step) * step)) for x in tensors))


@dataclass
class Flash:
    """Causal documents side by side, with or without a window; or, with no `edges`, one full rectangle."""

    scores: Scores
    edges: Tensor | None = None
    longest: int = 0
    window: int | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        arguments, options = self._settings(q, k)
        out, lse, *state = upstream.flash_forward(*self._batch(q, k, v), *arguments, False, **options)
        return out.flatten(0, -3)[..., : v.shape[-1]], lse.flatten(0, -2), state[:2]

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        (out, lse, state), (arguments, options) = result, self._settings(q, k)
        lse = (lse[None] if self.edges is None else lse).contiguous()
        grads = upstream.flash_backward(*self._batch(dout, q, k, v, out), lse, *arguments, *state, **options)
        return tuple(grad.flatten(0, -3)[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True))

    def _batch(self, *tensors: Tensor) -> list[Tensor]:
        return [x[None] if self.edges is None else x for x in map(_aligned, _widen(*tensors))]

    def _settings(self, q: Tensor, k: Tensor) -> tuple[tuple, dict[str, Any]]:
        options: dict[str, Any] = {"scale": self.scores.scale}
        if self.window is not None:
            options |= {"window_size_left": self.window - 1, "window_size_right": 0}
        if self.edges is None:
            return (None, None, len(q), len(k), self.scores.dropout, False), options
        return (self.edges, self.edges, self.longest, self.longest, self.scores.dropout, True), options


@dataclass
class Cpu:
    """SDPA's CPU kernel: one causal square, or one full rectangle."""

    scores: Scores
    causal: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, lse = upstream.cpu_forward(*_heads_first(*_widen(q, k, v)), 0.0, self.causal, scale=self.scores.scale)
        return _tokens_first(out)[..., : v.shape[-1]], lse[0], None

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        tensors = _heads_first(*(x.contiguous() for x in _widen(dout, q, k, v, result[0])))
        grads = upstream.cpu_backward(*tensors, result[1][None], 0.0, self.causal, scale=self.scores.scale)
        return tuple(_tokens_first(grad)[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True))


@dataclass
class Ranges:
    """Any ranges of keys and any scores, in plain PyTorch. It holds all its scores, so it is given few queries."""

    scores: Scores
    low: Tensor
    high: Tensor

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        seed = int(torch.randint(2**62, ())) if self.scores.dropout else 0
        out, lse = self.attend(q, k, v, seed)
        return out.detach(), lse.detach(), seed

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        total, total_lse, seed = result
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            out, lse = self.attend(inputs[0], inputs[1], inputs[2], seed)
        dpart = dout * (lse.detach() - total_lse).exp().T[..., None]  # total = sum over the parts of weight * out
        dlse = (dpart * (out.detach().float() - total)).sum(-1).T
        return torch.autograd.grad((out, lse), inputs, (dpart.to(out.dtype), dlse))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(q.dtype, torch.float32)
        scores = torch.einsum("qgrd,kgd->grqk", q.unflatten(1, (k.shape[1], -1)).to(dtype), k.to(dtype))
        scores = scores * self.scores.scale
        if self.scores.softcap:
            scores = (scores / self.scores.softcap).tanh() * self.scores.softcap
        key = torch.arange(len(k), device=k.device)
        scores = scores.masked_fill((key < self.low[:, None]) | (key >= self.high[:, None]), -torch.inf)
        lse = scores.logsumexp(-1)
        weights = (scores - lse[..., None]).exp()
        if rate := self.scores.dropout:
            draw = torch.rand(weights.shape, device=q.device, generator=torch.Generator(q.device).manual_seed(seed))
            weights = weights * (draw >= rate) / max(1 - rate, 1e-9)
        return torch.einsum("grqk,kgd->qgrd", weights, v.to(dtype)).flatten(1, 2).to(q.dtype), lse.flatten(0, 1)


class Flex(Ranges):
    """The same on FlexAttention, which skips the blocks that no query sees. It has no dropout."""

    def __init__(self, scores: Scores, low: Tensor, high: Tensor, keys: int) -> None:
        # Whole blocks, and at least two of them, so that new lengths pass the compiled code's guards.
        self.lengths = [max(2, -(-n // FLEX_BLOCK)) * FLEX_BLOCK for n in (len(low), keys)]
        last = torch.arange(self.lengths[0], device=low.device).clamp(max=len(low) - 1)
        super().__init__(scores, low[last].int(), high[last].int())
        low, high = self.low, self.high
        lows, highs = low.view(-1, FLEX_BLOCK), high.view(-1, FLEX_BLOCK)
        edge = torch.arange(0, self.lengths[1], FLEX_BLOCK, device=low.device)
        touched = (edge + FLEX_BLOCK > lows.amin(1, True)) & (edge < highs.amax(1, True))
        full = (edge >= lows.amax(1, True)) & (edge + FLEX_BLOCK <= highs.amin(1, True))

        def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
            order = blocks.byte().argsort(dim=1, descending=True, stable=True)
            return blocks.sum(1).int()[None, None], order.int()[None, None]

        self.blocks = BlockMask.from_kv_blocks(
            *listed(touched & ~full), *listed(full), FLEX_BLOCK, lambda _b, _h, q, k: (k >= low[q]) & (k < high[q])
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), upstream.flex_compile_settings():  # with autograd always, so that one graph serves
            lengths = (self.lengths[0], self.lengths[1], self.lengths[1])
            padded = [
                F.pad(x, (0, max(0, 16 - x.shape[2]), 0, 0, 0, n - len(x))).contiguous()  # it needs heads of 16
                for x, n in zip((q, k, v), lengths, strict=True)
            ]
            padded = [x if x.requires_grad else x.requires_grad_() for x in padded]
            out, lse = _compiled_flex()(*padded, self.blocks, self.scores.scale, self.scores.softcap)
            return out[: len(q), :, : v.shape[2]], lse[:, : len(q)]


@cache
def _compiled_flex() -> Any:
    def run(
        q: Tensor, k: Tensor, v: Tensor, blocks: BlockMask, scale: float, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = _heads_first(q, k, v)
        out, aux = flex_attention(
            q, k, v, (lambda score, *_: (score / cap).tanh() * cap) if cap else None, blocks, scale, enable_gqa=True,
            kernel_options={"FORCE_USE_FLEX_ATTENTION": True}, return_aux=AuxRequest(lse=True),
        )  # fmt: skip
        return _tokens_first(out), aux.lse[0]  # type: ignore[index]

    return torch.compile(run, dynamic=True, fullgraph=True)
