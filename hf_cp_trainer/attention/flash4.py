"""FlashAttention 4, if it is installed. On Hopper it is faster than cuDNN, and than the flash inside torch."""

from functools import cache
from inspect import signature
from typing import Any

from torch import Tensor

from .. import upstream
from ..mesh import logger
from .kernels import Flash, Forward, Gradients

DIMS = ((64, 64), (128, 128), (256, 256))  # of keys and of values
TENSORS = {"_flash_attn_fwd": ["q", "k", "v"], "_flash_attn_bwd": ["q", "k", "v", "out", "dout", "lse"]}
OPTIONS = {
    "softmax_scale", "causal", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "window_size_left",
    "window_size_right",
}  # fmt: skip


@cache
def interface() -> Any:
    """Return its kernels, or `None`. Its public functions cannot take the log-sum-exp of a larger softmax."""
    try:
        if upstream.is_installed("flash-attn-4", ">=4.0.0b43,<4.1"):
            from flash_attn.cute import interface

            for name, tensors in TENSORS.items():
                found = list(signature(getattr(interface, name)).parameters)
                if found[: len(tensors)] != tensors or not OPTIONS.issubset(found):
                    raise TypeError(f"`{name}` takes other arguments than in 4.0.0b43")
            return interface
    except Exception as error:  # it fails in many ways with another release of CUTLASS
        logger.warning(f"FlashAttention 4 is installed, but cannot be used: {error!r}. Using torch's kernels.")
    return None


class Flash4(Flash):
    """It has no dropout."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, lse, *_ = interface()._flash_attn_fwd(*self._detached(q, k, v), return_lse=True, **self._options())
        return out.flatten(0, -3), lse.flatten(0, -2), None

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        lse = (result[1][None] if self.edges is None else result[1]).contiguous()
        grads = interface()._flash_attn_bwd(*self._detached(q, k, v, result[0], dout), lse, **self._options())
        return tuple(grad.flatten(0, -3) for grad in grads[:3])

    def _detached(self, *tensors: Tensor) -> list[Tensor]:
        return self._batch(*(x.detach() for x in tensors))

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"softmax_scale": self.scores.scale, "causal": self.edges is not None}
        if self.edges is not None:
            options |= {f"cu_seqlens_{side}": self.edges for side in "qk"}
            options |= {f"max_seqlen_{side}": self.longest for side in "qk"}
        if self.window is not None:
            options |= {"window_size_left": self.window - 1, "window_size_right": 0}
        return options
