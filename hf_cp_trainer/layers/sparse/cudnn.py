"""cuDNN's top-k attention on Hopper, which reads the chosen keys in place. It takes one key head, as in DeepSeek."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.cudnn import top_k_kernels
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import NO_KEYS, PartialAttention, with_lse_gradient
from hf_cp_trainer.layers.attention.tiles import Operands, TileKeys, Tiles

# The shapes that the kernel supports
HEAD_COUNTS = (16, 32, 64, 96, 128)
KEY_DIMS = (512, 576)
VALUE_DIM = 512
KEYS_MULTIPLE = 128

TILE_QUERIES = 4096


def suits_cudnn(scores: Scores, operands: Operands) -> bool:
    """Whether the kernel would be used if it were installed."""
    q = operands.q
    _, num_kv_heads, key_dim = operands.k.shape
    value_dim = key_dim if operands.to_values is None else operands.to_values.shape[1]
    supports_heads = operands.v is None and q.shape[1] in HEAD_COUNTS and num_kv_heads == 1
    supports_sizes = key_dim in KEY_DIMS and value_dim == VALUE_DIM and operands.k.numel() < 2**31
    supports_options = not (scores.dropout or scores.softcap or torch.are_deterministic_algorithms_enabled())
    is_hopper = q.is_cuda and torch.cuda.get_device_capability(q.device) == (9, 0)
    return supports_heads and supports_sizes and supports_options and is_hopper and q.dtype == torch.bfloat16


class CudnnTiles(Tiles):
    """Tiled attention in which each tile gets the full table, and the kernel picks its keys."""

    name = "cuDNN top-k"

    def read_table(self, table: Tensor, keys: TileKeys) -> Tensor:
        return table

    def add_table_gradient(self, total: Tensor, keys: TileKeys, grad: Tensor) -> None:
        total += grad

    def run_kernel(self, q: Tensor, tile: Operands, keys: TileKeys) -> PartialAttention:
        indices = keys.indices.where(keys.visible, -1)[:, 0].int()
        indices = F.pad(indices, (0, -indices.shape[1] % KEYS_MULTIPLE), value=-1)
        return _TopKAttention.apply(q.contiguous(), tile.k[:, 0].contiguous(), indices, self.scores.scale)


class _TopKAttention(torch.autograd.Function):
    """Attends from `[queries, heads, dim]` to `[queries, chosen]` indices of a `[keys, dim]` table. -1 is no key."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, table: Tensor, indices: Tensor, scale: float) -> PartialAttention:
        result = top_k_kernels().sparse_attention_forward_wrapper(q, table, indices, softmax_scale=scale)
        lse = result["lse"]
        ctx.scale = scale
        ctx.save_for_backward(q, table, result["out"], lse, indices)
        return result["out"], lse.where(lse.isfinite(), NO_KEYS)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dout, dlse = grads
        q, table, out, lse, indices = ctx.saved_tensors
        no_sinks = lse.new_full(lse.shape[1:], -torch.inf)
        result = top_k_kernels().sparse_attention_backward_wrapper(
            q, table, with_lse_gradient(out, dout, dlse), dout.contiguous(), lse, no_sinks, indices, ctx.scale
        )
        return result["dq"], result["dkv"], None, None
