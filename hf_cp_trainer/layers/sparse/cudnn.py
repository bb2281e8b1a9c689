"""cuDNN's top-k attention on Hopper, which reads the chosen keys in place. It takes one key head, as in DeepSeek."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.cudnn import top_k_kernels
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import NO_KEYS, with_lse_gradient
from hf_cp_trainer.layers.attention.tiles import Operands, Part, Seen, Tiles

HEADS, KEY_DIMS, VALUE_DIM = (16, 32, 64, 96, 128), (512, 576), 512
QUERIES = 4096  # in a tile


def suits_cudnn(scores: Scores, x: Operands) -> bool:
    values = x.k.shape[-1] if x.to_values is None else x.to_values.shape[1]
    fits = x.v is None and x.q.shape[1] in HEADS and x.k.shape[1] == 1 and x.k.shape[2] in KEY_DIMS
    plain = not (scores.dropout or scores.softcap or torch.are_deterministic_algorithms_enabled())
    on_hopper = x.q.is_cuda and torch.cuda.get_device_capability(x.q.device) == (9, 0)
    return fits and values == VALUE_DIM and plain and on_hopper and x.q.dtype == torch.bfloat16 and x.k.numel() < 2**31


class CudnnTiles(Tiles):
    """Each tile gets the whole table."""

    name = "cuDNN top-k"

    def read(self, table: Tensor, seen: Seen) -> Tensor:
        return table

    def add_gradient(self, total: Tensor, seen: Seen, grad: Tensor) -> None:
        total += grad

    def weigh(self, q: Tensor, x: Operands, seen: Seen) -> Part:
        rows = seen.rows.where(seen.visible, -1)[:, 0].int()
        rows = F.pad(rows, (0, -rows.shape[1] % 128), value=-1)
        return _TopK.apply(q.contiguous(), x.k[:, 0].contiguous(), rows, self.scores.scale)


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, table: Tensor, rows: Tensor, scale: float) -> Part:
        result = top_k_kernels().sparse_attention_forward_wrapper(q, table, rows, softmax_scale=scale)
        ctx.scale, lse = scale, result["lse"]
        ctx.save_for_backward(q, table, result["out"], lse, rows)
        return result["out"], lse.where(lse.isfinite(), NO_KEYS)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        q, table, out, lse, rows = ctx.saved_tensors
        no_sinks = lse.new_full(lse.shape[1:], -torch.inf)
        result = top_k_kernels().sparse_attention_backward_wrapper(
            q, table, with_lse_gradient(out, *grads), grads[0].contiguous(), lse, no_sinks, rows, ctx.scale
        )
        return result["dq"], result["dkv"], None, None
