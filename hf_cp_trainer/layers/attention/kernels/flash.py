"""The FlashAttention that is built into torch."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hf_cp_trainer.compat.torch import flash_backward, flash_forward
from hf_cp_trainer.layers.attention.kernels.base import Gradients, KernelOutput, Scores, aligned, pad_head_dims


class _Arguments(NamedTuple):
    """The positional arguments that torch's forward and backward operators have in common, in their order."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int
    max_seqlen_k: int
    dropout: float
    causal: bool


@dataclass
class Flash:
    """Causal attention within each of several documents, or attention of all queries to all keys.

    Args:
        scores: Gives the scale and the dropout. There is no soft cap.
        cu_seqlens: The documents' offsets, in int32 on the device. Without them, there is no mask.
        max_seqlen: The length of the longest document.
        window: The most keys that a query sees, its own included.
    """

    name = "torch's FlashAttention"
    scores: Scores
    cu_seqlens: Tensor | None = None
    max_seqlen: int = 0
    window: int | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        out, lse, *state = flash_forward(
            *self._prepare(q, k, v),
            *self._arguments(q, k),
            False,  # return_debug_mask
            scale=self.scores.scale,
            **self._window_options(),
        )
        dropout_state = state[:2]
        return KernelOutput(out.flatten(0, -3)[..., : v.shape[-1]], lse.flatten(0, -2), dropout_state)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        lse = self._add_batch_axis(result.lse).contiguous()
        grads = flash_backward(
            *self._prepare(dout, q, k, v, result.out),
            lse,
            *self._arguments(q, k),
            *result.state,
            scale=self.scores.scale,
            **self._window_options(),
        )
        return tuple(grad.flatten(0, -3)[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True))

    def _prepare(self, *tensors: Tensor) -> list[Tensor]:
        """Return the tensors in a shape and a memory layout that the kernel accepts."""
        return [self._add_batch_axis(aligned(x)) for x in pad_head_dims(*tensors)]

    def _add_batch_axis(self, x: Tensor) -> Tensor:
        """Add a leading axis of size 1, which the kernel wants unless it is given `cu_seqlens`."""
        return x[None] if self.cu_seqlens is None else x

    def _arguments(self, q: Tensor, k: Tensor) -> _Arguments:
        dropout = self.scores.dropout
        if self.cu_seqlens is None:
            return _Arguments(None, None, len(q), len(k), dropout, causal=False)
        return _Arguments(self.cu_seqlens, self.cu_seqlens, self.max_seqlen, self.max_seqlen, dropout, causal=True)

    def _window_options(self) -> dict[str, int]:
        if self.window is None:
            return {}
        return {"window_size_left": self.window - 1, "window_size_right": 0}
