"""FlexAttention, for masks and soft caps that the other GPU kernels cannot express."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from hf_cp_trainer.compat.torch import flex_compile_settings, shared_memory_bytes
from hf_cp_trainer.layers.attention.kernels.base import Scores, heads_first, tokens_first
from hf_cp_trainer.layers.attention.kernels.plain import Plain
from hf_cp_trainer.tensors import ceil_div

FLEX_BLOCK = 128
MIN_HEAD_DIM = 16
# The compiler's default tiles need an A100's shared memory. Most other cards have 99 KiB.
SHARED_BYTES_FOR_DEFAULT_TILES = 160 * 1024

KernelOptions = tuple[tuple[str, int], ...]  # the items of FlexAttention's `kernel_options`, hashable


class Flex(Plain):
    """Attention to any range of keys for each query. It skips the blocks that no query sees, and has no dropout.

    Args:
        scores: Gives the scale and the soft cap.
        low: `[queries]` on the device: the first key that each query sees.
        high: `[queries]` on the device: the key after its last.
        num_keys: The number of keys.
    """

    name = "FlexAttention"

    def __init__(self, scores: Scores, low: Tensor, high: Tensor, num_keys: int) -> None:
        self.padded_queries = _padded_length(len(low))
        self.padded_keys = _padded_length(num_keys)
        # The padding repeats the last query's range.
        queries = torch.arange(self.padded_queries, device=low.device).clamp(max=len(low) - 1)
        super().__init__(scores, low[queries].int(), high[queries].int())
        self.block_mask = _block_mask(self.low, self.high, self.padded_keys)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        # Autograd is always on, so that one compiled graph serves both forward and backward.
        with torch.enable_grad(), flex_compile_settings():
            padded = [_pad(q, self.padded_queries), _pad(k, self.padded_keys), _pad(v, self.padded_keys)]
            padded = [x if x.requires_grad else x.requires_grad_() for x in padded]
            tiles = tiles_that_fit(max(k.shape[2], v.shape[2]), shared_memory_bytes(q.device))
            out, lse = _compiled_flex(tiles)(*padded, self.block_mask, self.scores.scale, self.scores.softcap)
            return out[: len(q), :, : v.shape[2]], lse[:, : len(q)]


def _padded_length(length: int) -> int:
    """Round up to full blocks, and to at least two, so that a new length passes the compiled code's guards."""
    return max(2, ceil_div(length, FLEX_BLOCK)) * FLEX_BLOCK


def _pad(x: Tensor, length: int) -> Tensor:
    """Pad `[tokens, heads, dim]` to `length` tokens, and to the smallest head dimension that the kernel takes."""
    missing_dims = max(0, MIN_HEAD_DIM - x.shape[2])
    return F.pad(x, (0, missing_dims, 0, 0, 0, length - len(x))).contiguous()


def _block_mask(low: Tensor, high: Tensor, num_keys: int) -> BlockMask:
    """Return the mask in which each query sees the keys `low <= key < high`. Both lengths are full blocks."""
    lows = low.view(-1, FLEX_BLOCK)
    highs = high.view(-1, FLEX_BLOCK)
    key_starts = torch.arange(0, num_keys, FLEX_BLOCK, device=low.device)
    # [query blocks, key blocks]
    is_used = (key_starts + FLEX_BLOCK > lows.amin(1, keepdim=True)) & (key_starts < highs.amax(1, keepdim=True))
    is_full = (key_starts >= lows.amax(1, keepdim=True)) & (key_starts + FLEX_BLOCK <= highs.amin(1, keepdim=True))

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= low[query]) & (key < high[query])

    return BlockMask.from_kv_blocks(*_list_blocks(is_used & ~is_full), *_list_blocks(is_full), FLEX_BLOCK, is_visible)


def _list_blocks(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """Turn `[query blocks, key blocks]` booleans into the counts and indices of key blocks that `BlockMask` takes."""
    indices = is_listed.byte().argsort(dim=1, descending=True, stable=True)
    return is_listed.sum(1).int()[None, None], indices.int()[None, None]


def tiles_that_fit(head_dim: int, shared_bytes: int) -> KernelOptions:
    """Return FlexAttention's `kernel_options` for a card with that much shared memory for a block of threads."""
    if shared_bytes >= SHARED_BYTES_FOR_DEFAULT_TILES or head_dim <= 64:
        return ()
    side = 64 if head_dim <= 128 else 32
    forward = {"fwd_BLOCK_M": side, "fwd_BLOCK_N": side, "fwd_num_stages": 2, "fwd_num_warps": 4}
    backward = {f"bwd_BLOCK_{name}": side for name in ("M1", "N1", "M2", "N2")}
    backward |= {"bwd_num_stages": 1, "bwd_num_warps": 4}
    return tuple((forward | backward).items())


@cache
def _compiled_flex(tiles: KernelOptions) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return FlexAttention on `[tokens, heads, dim]` tensors, compiled for all lengths."""
    options: Any = {"FORCE_USE_FLEX_ATTENTION": True, **dict(tiles)}

    def run(
        q: Tensor, k: Tensor, v: Tensor, block_mask: BlockMask, scale: float, softcap: float | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = heads_first(q, k, v)
        score_mod = (lambda score, *_: (score / softcap).tanh() * softcap) if softcap else None
        out, aux = flex_attention(
            q,
            k,
            v,
            score_mod,
            block_mask,
            scale,
            enable_gqa=True,
            kernel_options=options,
            return_aux=AuxRequest(lse=True),
        )
        assert aux.lse is not None
        return tokens_first(out), aux.lse[0]

    return torch.compile(run, dynamic=True, fullgraph=True)
