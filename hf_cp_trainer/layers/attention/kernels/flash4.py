"""FlashAttention 4, if it is installed. On Hopper it is faster than cuDNN, and than torch's FlashAttention."""

from torch import Tensor

from hf_cp_trainer.compat.flash_attn import flash4_backward, flash4_forward
from hf_cp_trainer.layers.attention.kernels.base import Gradients, KernelOutput
from hf_cp_trainer.layers.attention.kernels.flash import Flash

FLASH4_HEAD_DIMS = ((64, 64), (72, 72), (80, 80), (128, 128), (256, 256))  # of keys and of values
# It would compile another kernel in the middle of a run for a launch with more documents than this...
FLASH4_MAX_DOCUMENTS = 256
# ...or with documents that all fit one tile. So `max_seqlen` is given as two tiles at least.
MIN_MAX_SEQLEN = 256


class Flash4(Flash):
    """Attention under the same masks as `Flash`, without dropout."""

    name = "FlashAttention 4"

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        out, lse, *_ = flash4_forward(*self._prepare_detached(q, k, v), return_lse=True, **self._options())
        return KernelOutput(out.flatten(0, -3), lse.flatten(0, -2))

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        lse = self._add_batch_axis(result.lse).contiguous()
        grads = flash4_backward(*self._prepare_detached(q, k, v, result.out, dout), lse, **self._options())
        return tuple(grad.flatten(0, -3) for grad in grads[:3])

    def _prepare_detached(self, *tensors: Tensor) -> list[Tensor]:
        return self._prepare(*(x.detach() for x in tensors))

    def _options(self) -> dict[str, object]:
        """Return the keyword arguments that forward and backward have in common."""
        options: dict[str, object] = {"softmax_scale": self.scores.scale, "causal": self.cu_seqlens is not None}
        if self.cu_seqlens is not None:
            max_seqlen = max(self.max_seqlen, MIN_MAX_SEQLEN)
            options.update(cu_seqlens_q=self.cu_seqlens, cu_seqlens_k=self.cu_seqlens)
            options.update(max_seqlen_q=max_seqlen, max_seqlen_k=max_seqlen)
        options.update(self._window_options())
        return options
