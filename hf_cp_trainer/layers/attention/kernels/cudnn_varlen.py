"""cuDNN's attention for packed documents, through Transformer Engine if that is installed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cp_trainer.compat.transformer_engine import fused_attention
from hf_cp_trainer.layers.attention.kernels.base import Gradients, KernelOutput, Scores


@dataclass
class CudnnVarlen:
    """Causal attention within each of several documents, in one call. It has no dropout and no soft cap.

    Args:
        scores: Gives the scale.
        cu_seqlens: The documents' offsets, in int32 on the device.
        max_seqlen: The length of the longest document.
    """

    name = "Transformer Engine's cuDNN"
    scores: Scores
    cu_seqlens: Tensor
    max_seqlen: int

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        out, (lse, *other_state) = fused_attention().fused_attn_fwd(
            True,  # is_training
            *self._lengths(),
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            q.dtype,
            **self._options(),
        )
        return KernelOutput(out.view(*q.shape[:2], -1), lse.view(q.shape[:2]).T, (lse.shape, other_state))

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        lse_shape, other_state = result.state
        grads = fused_attention().fused_attn_bwd(
            *self._lengths(),
            *(x.contiguous() for x in (q, k, v, result.out, dout)),
            q.dtype,
            [result.lse.T.contiguous().view(lse_shape), *other_state],
            do_format="thd",
            dqkv_layout="thd_thd_thd",
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **self._options(),
        )
        return tuple(grads[:3])

    def _lengths(self) -> tuple[int, int, Tensor, Tensor]:
        """Return the arguments `max_seqlen_q`, `max_seqlen_kv`, `cu_seqlens_q` and `cu_seqlens_kv`."""
        return self.max_seqlen, self.max_seqlen, self.cu_seqlens, self.cu_seqlens

    def _options(self) -> dict[str, object]:
        """Return the keyword arguments that forward and backward have in common."""
        return {
            "fused_attention_backend": fused_attention().FusedAttnBackend["F16_arbitrary_seqlen"],
            "cu_seqlens_q_padded": self.cu_seqlens,
            "cu_seqlens_kv_padded": self.cu_seqlens,
            "attn_scale": self.scores.scale,
            "qkv_layout": "thd_thd_thd",
            "o_format": "thd",
            "attn_mask_type": "padding_causal",
            "window_size": (-1, 0),
        }
