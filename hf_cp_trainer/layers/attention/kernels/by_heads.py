"""Running a kernel on a few heads at a time, because GPU kernels index their tensors with 32 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Gradients, Kernel, KernelOutput
from hf_cp_trainer.layers.heads import head_groups

MAX_ELEMENTS = 2**30  # in one tensor; the kernels' own buffers are somewhat larger


@dataclass
class ByHeads:
    """A kernel that runs another one on at most `max_heads` query heads at a time."""

    kernel: Kernel
    max_heads: int

    @property
    def name(self) -> str:
        return self.kernel.name

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        states = []
        for heads, kv_heads in head_groups(q.shape[1], k.shape[1], self.max_heads):
            out[:, heads], lse[heads], state = self.kernel.forward(q[:, heads], k[:, kv_heads], v[:, kv_heads])
            states.append(state)
        return KernelOutput(out, lse, states)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        out, lse, states = result
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        groups = head_groups(q.shape[1], k.shape[1], self.max_heads)
        for (heads, kv_heads), state in zip(groups, states, strict=True):
            group_result = KernelOutput(out[:, heads], lse[heads], state)
            grads = self.kernel.backward(dout[:, heads], q[:, heads], k[:, kv_heads], v[:, kv_heads], group_result)
            for total, grad in zip((dq[:, heads], dk[:, kv_heads], dv[:, kv_heads]), grads, strict=True):
                total += grad
        return dq, dk, dv
