"""cuDNN's attention, through torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import cudnn_backward, cudnn_forward
from hf_cp_trainer.layers.attention.kernels.base import (
    Gradients,
    KernelOutput,
    Scores,
    aligned,
    heads_first,
    round_up,
    tokens_first,
)
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.tensors import pad_first_axis

LENGTH_MULTIPLE = 2048  # cuDNN builds a plan for each new length, in about 0.1 s, so lengths are rounded up
TILE_QUERIES = 65536


class _State(NamedTuple):
    """What torch's forward operator returns for its backward operator."""

    lse_trailing_shape: torch.Size  # the axes of its log-sum-exp after `[1, heads, queries]`
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    philox_seed: Tensor
    philox_offset: Tensor


@dataclass
class Cudnn:
    """Attention within one causal document, or of all queries to all keys. It has no dropout and no soft cap.

    Args:
        scores: Gives the scale.
        causal: Which of the two masks it has.
        tile_queries: A much longer causal document runs its forward pass on this many queries at a time.
    """

    name = "cuDNN"
    scores: Scores
    causal: bool
    tile_queries: int = TILE_QUERIES

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        if self.causal and len(q) >= 1.5 * self.tile_queries:
            return self._forward_in_tiles(q, k, v)
        return self._forward_at_once(q, k, v)

    def _forward_in_tiles(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        """Attend causally within each tile, and without a mask to the keys before it.

        For a long document that is faster than one causal call, because the keys stay in the cache.
        """
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        unmasked = Cudnn(self.scores, causal=False)
        for start in range(0, len(q), self.tile_queries):
            tile = slice(start, start + self.tile_queries)
            out[tile], lse[:, tile], state = self._forward_at_once(q[tile], k[tile], v[tile])
            if start > 0:
                num_queries = len(q[tile])
                queries = pad_first_axis(q[tile], round_up(num_queries, LENGTH_MULTIPLE))
                earlier_out, earlier_lse, _ = unmasked.forward(queries, k[:start], v[:start])
                merge_into(out[tile], lse[:, tile], earlier_out[:num_queries], earlier_lse[:, :num_queries])
        return KernelOutput(out, lse, state)

    def _forward_at_once(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        out, lse, cu_seqlens_q, cu_seqlens_k, _, _, seed, offset, *_ = cudnn_forward(
            *self._prepare(q, k, v),
            None,  # attn_bias
            True,  # compute_log_sumexp
            0.0,  # dropout_p
            self.causal,
            False,  # return_debug_mask
            scale=self.scores.scale,
        )
        state = _State(lse.shape[3:], cu_seqlens_q, cu_seqlens_k, seed, offset)
        return KernelOutput(tokens_first(out)[: len(q)], lse.flatten(2)[0, :, : len(q)], state)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        state: _State = result.state
        tensors = self._prepare(dout, q, k, v, result.out)
        num_queries = tensors[1].shape[2]
        num_keys = tensors[2].shape[2]
        lse = F.pad(result.lse, (0, num_queries - len(q))).contiguous()
        grads = cudnn_backward(
            *tensors,
            lse.view(1, -1, num_queries, *state.lse_trailing_shape),
            state.philox_seed,
            state.philox_offset,
            None,  # attn_bias
            state.cu_seqlens_q,
            state.cu_seqlens_k,
            num_queries,
            num_keys,
            0.0,  # dropout_p
            self.causal,
            scale=self.scores.scale,
        )
        return tuple(tokens_first(grad)[: len(x)] for grad, x in zip(grads, (q, k, v), strict=True))

    def _prepare(self, *tensors: Tensor) -> list[Tensor]:
        """Return the tensors as `[1, heads, tokens, dim]`. A causal length is padded: no token sees a later one."""
        multiple = LENGTH_MULTIPLE if self.causal else 1
        return heads_first(*(aligned(pad_first_axis(x, round_up(len(x), multiple))) for x in tensors))
