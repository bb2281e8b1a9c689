"""The CPU."""

from dataclasses import dataclass

from torch import Tensor

from hf_cp_trainer.compat.torch import cpu_backward, cpu_forward
from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients, Scores, heads_first, tokens_first, widen


@dataclass
class Cpu:
    """SDPA's CPU kernel: one causal square, or one full rectangle."""

    name = "SDPA"
    scores: Scores
    causal: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, lse = cpu_forward(*heads_first(*widen(q, k, v)), 0.0, self.causal, scale=self.scores.scale)
        return tokens_first(out)[..., : v.shape[-1]], lse[0], None

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        tensors = heads_first(*(x.contiguous() for x in widen(dout, q, k, v, result[0])))
        grads = cpu_backward(*tensors, result[1][None], 0.0, self.causal, scale=self.scores.scale)
        return tuple(tokens_first(grad)[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True))
