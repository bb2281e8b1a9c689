"""FlashAttention 4, if it is installed. On Hopper it is faster than cuDNN, and than the flash inside torch."""

from typing import Any

from torch import Tensor

from hf_cp_trainer.compat.flash_attn import flash4_backward, flash4_forward
from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients
from hf_cp_trainer.layers.attention.kernels.flash import Flash

FLASH4_DIMS = ((64, 64), (72, 72), (80, 80), (128, 128), (256, 256))  # of keys and of values
# It compiles other kernels for more documents than this in a launch, and for documents that all fit one tile.
FLASH4_MOST_DOCUMENTS = 256
TWO_TILES = 256


class Flash4(Flash):
    """It has no dropout."""

    name = "FlashAttention 4"

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, lse, *_ = flash4_forward(*self._detached(q, k, v), return_lse=True, **self._options())
        return out.flatten(0, -3), lse.flatten(0, -2), None

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        lse = (result[1][None] if self.edges is None else result[1]).contiguous()
        grads = flash4_backward(*self._detached(q, k, v, result[0], dout), lse, **self._options())
        return tuple(grad.flatten(0, -3) for grad in grads[:3])

    def _detached(self, *tensors: Tensor) -> list[Tensor]:
        return self._batch(*(x.detach() for x in tensors))

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"softmax_scale": self.scores.scale, "causal": self.edges is not None}
        if self.edges is not None:
            options |= {f"cu_seqlens_{side}": self.edges for side in "qk"}
            options |= {f"max_seqlen_{side}": max(self.longest, TWO_TILES) for side in "qk"}
        if self.window is not None:
            options |= {"window_size_left": self.window - 1, "window_size_right": 0}
        return options
