"""Keeping a launch within the 32 bits by which GPU kernels index."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients, Kernel
from hf_cp_trainer.tensors import spans

MOST_ELEMENTS = 2**30  # in one tensor; the kernels' own buffers are somewhat larger


@dataclass
class ByHeads:
    """Runs a kernel on at most `most` query heads at a time."""

    kernel: Kernel
    most: int

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        states = []
        for heads, keys in self._parts(q.shape[1], k.shape[1]):
            out[:, heads], lse[heads], state = self.kernel.forward(q[:, heads], k[:, keys], v[:, keys])
            states.append(state)
        return out, lse, states

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        (out, lse, states), (dq, dk, dv) = result, (x.new_zeros(x.shape) for x in (q, k, v))
        for (heads, keys), state in zip(self._parts(q.shape[1], k.shape[1]), states, strict=True):
            part = out[:, heads], lse[heads], state
            grads = self.kernel.backward(dout[:, heads], q[:, heads], k[:, keys], v[:, keys], part)
            for total, grad in zip((dq[:, heads], dk[:, keys], dv[:, keys]), grads, strict=True):
                total += grad
        return dq, dk, dv

    def _parts(self, heads: int, key_heads: int) -> Iterator[tuple[slice, slice]]:
        """Yield query heads and their key heads: several whole runs that share a key head, or a part of one."""
        run = heads // key_heads
        for keys in spans(key_heads, max(1, self.most // run)):
            first, end = keys.start * run, min(keys.stop * run, heads)
            for start in range(first, end, self.most):
                yield slice(start, min(start + self.most, end)), keys
