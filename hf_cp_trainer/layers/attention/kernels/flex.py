"""FlexAttention."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from hf_cp_trainer.compat.torch import flex_compile_settings, shared_memory_bytes
from hf_cp_trainer.layers.attention.kernels.base import Scores, heads_first, tokens_first
from hf_cp_trainer.layers.attention.kernels.plain import Ranges

FLEX_BLOCK = 128
# The compiler's own tiles need an A100's shared memory. Most other cards have 99 KiB.
SHARED_BYTES_FOR_OWN_TILES = 160 * 1024


class Flex(Ranges):
    """The same on FlexAttention, which skips the blocks that no query sees. It has no dropout."""

    name = "FlexAttention"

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
        with torch.enable_grad(), flex_compile_settings():  # with autograd always, so that one graph serves
            lengths = (self.lengths[0], self.lengths[1], self.lengths[1])
            padded = [
                F.pad(x, (0, max(0, 16 - x.shape[2]), 0, 0, 0, n - len(x))).contiguous()  # it needs heads of 16
                for x, n in zip((q, k, v), lengths, strict=True)
            ]
            padded = [x if x.requires_grad else x.requires_grad_() for x in padded]
            shared_bytes = shared_memory_bytes(q.device)
            tiles = tiles_that_fit(max(k.shape[2], v.shape[2]), shared_bytes)
            out, lse = _compiled_flex(tiles)(*padded, self.blocks, self.scores.scale, self.scores.softcap)
            return out[: len(q), :, : v.shape[2]], lse[:, : len(q)]


def tiles_that_fit(head_dim: int, shared_bytes: int) -> tuple[tuple[str, int], ...]:
    """Return FlexAttention's `kernel_options` for a card with that much shared memory for a block of threads."""
    if shared_bytes >= SHARED_BYTES_FOR_OWN_TILES or head_dim <= 64:
        return ()
    side = 64 if head_dim <= 128 else 32
    forward = {"fwd_BLOCK_M": side, "fwd_BLOCK_N": side, "fwd_num_stages": 2, "fwd_num_warps": 4}
    backward = {f"bwd_BLOCK_{name}": side for name in ("M1", "N1", "M2", "N2")}
    backward |= {"bwd_num_stages": 1, "bwd_num_warps": 4}
    return tuple((forward | backward).items())


@cache
def _compiled_flex(tiles: tuple[tuple[str, int], ...]) -> Any:
    options: Any = {"FORCE_USE_FLEX_ATTENTION": True, **dict(tiles)}

    def run(
        q: Tensor, k: Tensor, v: Tensor, blocks: BlockMask, scale: float, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = heads_first(q, k, v)
        out, aux = flex_attention(
            q, k, v, (lambda score, *_: (score / cap).tanh() * cap) if cap else None, blocks, scale, enable_gqa=True,
            kernel_options=options, return_aux=AuxRequest(lse=True),
        )  # fmt: skip
        return tokens_first(out), aux.lse[0]  # type: ignore[index]

    return torch.compile(run, dynamic=True, fullgraph=True)
