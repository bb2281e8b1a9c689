"""cuDNN, through torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import cudnn_backward, cudnn_forward
from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients, Scores, aligned, heads_first, tokens_first
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.tensors import pad_first_axis

CUDNN_BUCKET = 2048  # cuDNN builds a plan for each new length, in about 0.1 s
CUDNN_TILE = 65536


@dataclass
class Cudnn:
    """One causal square, or one full rectangle."""

    name = "cuDNN"
    scores: Scores
    causal: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        if not self.causal or len(q) < 1.5 * CUDNN_TILE:
            return self._forward(q, k, v)
        # The kernel runs a long causal square slower than its rectangles, whose keys stay in the cache.
        out, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        for start in range(0, len(q), CUDNN_TILE):
            at = slice(start, start + CUDNN_TILE)
            out[at], lse[:, at], state = self._forward(q[at], k[at], v[at])
            if start:
                count = len(q[at])
                queries = pad_first_axis(q[at], -(-count // CUDNN_BUCKET) * CUDNN_BUCKET)
                far, far_lse, _ = Cudnn(self.scores, False).forward(queries, k[:start], v[:start])
                merge_into(out[at], lse[:, at], far[:count], far_lse[:, :count])
        return out, lse, state

    def _forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, lse, *state = cudnn_forward(
            *self._bucket(q, k, v), None, True, 0.0, self.causal, False, scale=self.scores.scale
        )
        return tokens_first(out)[: len(q)], lse.flatten(2)[0, :, : len(q)], (lse.shape[3:], *state[:2], *state[4:6])

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        out, lse, (trailing, starts_q, starts_k, seed, offset) = result
        tensors = self._bucket(dout, q, k, v, out)
        queries, keys = tensors[1].shape[2], tensors[2].shape[2]
        lse = F.pad(lse, (0, queries - len(q))).contiguous().view(1, -1, queries, *trailing)
        grads = cudnn_backward(
            *tensors, lse, seed, offset, None, starts_q, starts_k, queries, keys, 0.0, self.causal,
            scale=self.scores.scale,
        )  # fmt: skip
        return tuple(tokens_first(grad)[: len(x)] for grad, x in zip(grads, (q, k, v), strict=True))

    def _bucket(self, *tensors: Tensor) -> list[Tensor]:
        """Round a causal length up. No earlier token sees the added ones."""
        step = CUDNN_BUCKET if self.causal else 1
        return heads_first(*(aligned(pad_first_axis(x, -(-len(x) // step) * step)) for x in tensors))
