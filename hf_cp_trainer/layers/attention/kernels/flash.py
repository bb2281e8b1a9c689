"""The varlen FlashAttention inside torch."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_cp_trainer.compat.torch import flash_backward, flash_forward
from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients, Scores, aligned, widen


@dataclass
class Flash:
    """Causal documents side by side, with or without a window; or, with no `edges`, one full rectangle."""

    name = "torch's FlashAttention"
    scores: Scores
    edges: Tensor | None = None
    longest: int = 0
    window: int | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        arguments, options = self._settings(q, k)
        out, lse, *state = flash_forward(*self._batch(q, k, v), *arguments, False, **options)
        return out.flatten(0, -3)[..., : v.shape[-1]], lse.flatten(0, -2), state[:2]

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        (out, lse, state), (arguments, options) = result, self._settings(q, k)
        lse = (lse[None] if self.edges is None else lse).contiguous()
        grads = flash_backward(*self._batch(dout, q, k, v, out), lse, *arguments, *state, **options)
        return tuple(grad.flatten(0, -3)[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True))

    def _batch(self, *tensors: Tensor) -> list[Tensor]:
        return [x[None] if self.edges is None else x for x in map(aligned, widen(*tensors))]

    def _settings(self, q: Tensor, k: Tensor) -> tuple[tuple, dict[str, Any]]:
        options: dict[str, Any] = {"scale": self.scores.scale}
        if self.window is not None:
            options |= {"window_size_left": self.window - 1, "window_size_right": 0}
        if self.edges is None:
            return (None, None, len(q), len(k), self.scores.dropout, False), options
        return (self.edges, self.edges, self.longest, self.longest, self.scores.dropout, True), options
