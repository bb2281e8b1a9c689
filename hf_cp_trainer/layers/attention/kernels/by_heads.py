"""Keeping a launch within the 32 bits by which GPU kernels index."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients, Kernel
from hf_cp_trainer.layers.heads import head_groups

MOST_ELEMENTS = 2**30  # in one tensor; the kernels' own buffers are somewhat larger


@dataclass
class ByHeads:
    """Runs a kernel on at most `most` query heads at a time."""

    kernel: Kernel
    most: int

    @property
    def name(self) -> str:
        return self.kernel.name

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        out, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        states = []
        for heads, keys in head_groups(q.shape[1], k.shape[1], self.most):
            out[:, heads], lse[heads], state = self.kernel.forward(q[:, heads], k[:, keys], v[:, keys])
            states.append(state)
        return out, lse, states

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        (out, lse, states), (dq, dk, dv) = result, (x.new_zeros(x.shape) for x in (q, k, v))
        for (heads, keys), state in zip(head_groups(q.shape[1], k.shape[1], self.most), states, strict=True):
            part = out[:, heads], lse[heads], state
            grads = self.kernel.backward(dout[:, heads], q[:, heads], k[:, keys], v[:, keys], part)
            for total, grad in zip((dq[:, heads], dk[:, keys], dv[:, keys]), grads, strict=True):
                total += grad
        return dq, dk, dv
