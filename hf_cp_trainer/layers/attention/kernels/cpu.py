"""The CPU kernel of torch's `scaled_dot_product_attention`."""

from dataclasses import dataclass

from torch import Tensor

from hf_cp_trainer.compat.torch import cpu_backward, cpu_forward
from hf_cp_trainer.layers.attention.kernels.base import (
    Gradients,
    KernelOutput,
    Scores,
    heads_first,
    pad_head_dims,
    tokens_first,
)

NO_DROPOUT = 0.0


@dataclass
class Cpu:
    """Attention within one causal document, or of all queries to all keys. It has no dropout and no soft cap."""

    name = "SDPA"
    scores: Scores
    causal: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        tensors = heads_first(*pad_head_dims(q, k, v))
        out, lse = cpu_forward(*tensors, NO_DROPOUT, self.causal, scale=self.scores.scale)
        return KernelOutput(tokens_first(out)[..., : v.shape[-1]], lse[0])

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        tensors = heads_first(*(x.contiguous() for x in pad_head_dims(dout, q, k, v, result.out)))
        grads = cpu_backward(*tensors, result.lse[None], NO_DROPOUT, self.causal, scale=self.scores.scale)
        return tuple(tokens_first(grad)[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True))
