"""Packed documents in one call of cuDNN, through Transformer Engine if it is installed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.transformer_engine import fused_attention
from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients, Scores


@dataclass
class CudnnVarlen:
    """Causal documents side by side."""

    name = "Transformer Engine's cuDNN"
    scores: Scores
    edges: Tensor
    longest: int

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, (lse, *state) = fused_attention().fused_attn_fwd(
            True, *self._lengths(), q.contiguous(), k.contiguous(), v.contiguous(), q.dtype, **self._settings()
        )
        return out.view(*q.shape[:2], -1), lse.view(q.shape[:2]).T, (lse.shape, state)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        out, lse, (shape, state) = result
        grads = fused_attention().fused_attn_bwd(
            *self._lengths(), *(x.contiguous() for x in (q, k, v, out, dout)), q.dtype,
            [lse.T.contiguous().view(shape), *state], do_format="thd", dqkv_layout="thd_thd_thd",
            deterministic=torch.are_deterministic_algorithms_enabled(), **self._settings(),
        )  # fmt: skip
        return tuple(grads[:3])

    def _lengths(self) -> tuple[Any, ...]:
        return self.longest, self.longest, self.edges, self.edges

    def _settings(self) -> dict[str, Any]:
        return {
            "fused_attention_backend": fused_attention().FusedAttnBackend["F16_arbitrary_seqlen"],
            "cu_seqlens_q_padded": self.edges,
            "cu_seqlens_kv_padded": self.edges,
            "attn_scale": self.scores.scale,
            "qkv_layout": "thd_thd_thd",
            "o_format": "thd",
            "attn_mask_type": "padding_causal",
            "window_size": (-1, 0),
        }
