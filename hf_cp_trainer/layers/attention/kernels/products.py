"""Attention as 16-bit matrix products with a compiled softmax between them, for heads too wide for a fused kernel.

The scores go through the GPU's memory. The wider the head, the less that costs beside the products.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.layers.attention.kernels.base import Gradients, KernelOutput, Scores, round_up
from hf_cp_trainer.layers.attention.kernels.lse import NO_KEYS, merge_into
from hf_cp_trainer.layers.fast.fusion import compiled_for_all_lengths
from hf_cp_trainer.tensors import spans, upload

TILE_QUERIES = 1024
TILE_SCORES = 2**26
KEY_BLOCK = 64  # a tile has full blocks of keys, which keeps the products and the softmax aligned


class _Tile(NamedTuple):
    """Some queries and some keys. A *row* is one head of a query, among those of one key/value head.

    Args:
        rows: The span of the rows.
        keys: The span of the keys.
        low: `[key/value heads * rows]`: the first key that each row sees, counted from the tile's first.
        high: The key after its last.
    """

    rows: slice
    keys: slice
    low: Tensor
    high: Tensor


class Products:
    """Attention to any range of keys for each query, a tile of queries and keys at a time. It has no dropout.

    Args:
        scores: Gives the scale and the soft cap.
        low: `[queries]` on the host: the first key that each query sees.
        high: `[queries]` on the host: the key after its last.
        device: That of the queries, keys and values.
    """

    name = "matrix products"

    def __init__(self, scores: Scores, low: Tensor, high: Tensor, device: torch.device) -> None:
        self.scores = scores
        self.ranges = upload(torch.stack([low, high]).int(), device)
        self.keys_of_queries = [
            (queries, slice(int(low[queries].min()), int(high[queries].max())))
            for queries in spans(len(low), TILE_QUERIES)
        ]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        rows = _as_rows(q, k.shape[1])
        keys, values = _as_table(k), _as_table(v)
        out = rows.new_zeros(*rows.shape[:2], v.shape[2], dtype=torch.float32)
        lse = out.new_full(rows.shape[:2], NO_KEYS)
        softmax = compiled_for_all_lengths(_unnormalized_softmax, (1, 0, 0))
        for tile in self._tiles(q.shape[1], k.shape[1]):
            products = _matmul(rows[:, tile.rows], keys[:, tile.keys].mT)
            weights, totals, tile_lse = softmax(_as_blocks(products), tile.low, tile.high, self.scores, q.dtype)
            tile_out = _matmul(weights.view_as(products), values[:, tile.keys]).div_(totals.view(len(rows), -1, 1))
            merge_into(out[:, tile.rows], lse[:, tile.rows].T, tile_out, tile_lse.view(len(rows), -1).T)
        return KernelOutput(_as_tokens(out.to(q.dtype), len(q)), _as_tokens(lse, len(q)).T)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        rows, drows, outs, lse = (_as_rows(x, k.shape[1]) for x in (q, dout, result.out, result.lse.T))
        keys, values = _as_table(k), _as_table(v)
        dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (rows, keys, values))
        softmax_backward = compiled_for_all_lengths(_softmax_backward, (1, 1, 0, 0, 0, 0))
        for tile in self._tiles(q.shape[1], k.shape[1]):
            tile_q, tile_dout, tile_k = rows[:, tile.rows], drows[:, tile.rows], keys[:, tile.keys]
            products = _matmul(tile_q, tile_k.mT)
            dweights = _matmul(tile_dout, values[:, tile.keys].mT)
            delta = (tile_dout.float() * outs[:, tile.rows]).sum(-1).flatten()
            per_row = (lse[:, tile.rows].flatten().clone(), delta, tile.low, tile.high)
            weights, dproducts = (
                x.view_as(products)
                for x in softmax_backward(_as_blocks(products), _as_blocks(dweights), *per_row, self.scores, q.dtype)
            )
            dq[:, tile.rows] += _matmul(dproducts, tile_k)
            dk[:, tile.keys] += _matmul(dproducts.mT, tile_q)
            dv[:, tile.keys] += _matmul(weights.mT, tile_dout)
        key_grads = (x[:, : len(k)].transpose(0, 1).to(k.dtype) for x in (dk, dv))
        return _as_tokens(dq.to(q.dtype), len(q)), *key_grads

    def _tiles(self, num_heads: int, num_kv_heads: int) -> Iterator[_Tile]:
        """Yield tiles that cover the mask. Each has two blocks of keys at least, so one compiled kernel serves all."""
        rows_per_query = num_heads // num_kv_heads
        step = 2 * KEY_BLOCK
        max_keys = round_up(TILE_SCORES // (num_heads * TILE_QUERIES), step)
        for queries, keys in self.keys_of_queries:
            rows = slice(queries.start * rows_per_query, queries.stop * rows_per_query)
            low, high = self.ranges[:, queries].repeat_interleave(rows_per_query, 1).repeat(1, num_kv_heads)
            stop = round_up(keys.stop, step)
            for start in range(keys.start // step * step, stop, max_keys):
                yield _Tile(rows, slice(start, min(start + max_keys, stop)), low - start, high - start)


def _as_rows(x: Tensor, num_kv_heads: int) -> Tensor:
    """Turn `[tokens, heads, ...]` into `[key/value heads, rows, ...]`."""
    return torch.unflatten(x, 1, (num_kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def _as_tokens(x: Tensor, num_tokens: int) -> Tensor:
    """Undo `_as_rows`."""
    return torch.unflatten(x, 1, (num_tokens, -1)).transpose(0, 1).flatten(1, 2)


def _as_table(x: Tensor) -> Tensor:
    """Turn `[keys, heads, dim]` into `[heads, keys, dim]`, with zeros up to the end of the last tile."""
    return F.pad(x.transpose(0, 1), (0, 0, 0, -len(x) % (2 * KEY_BLOCK)))


def _as_blocks(x: Tensor) -> Tensor:
    """View `[key/value heads, rows, keys]` as `[all rows, blocks, KEY_BLOCK]`."""
    return x.view(-1, x.shape[2] // KEY_BLOCK, KEY_BLOCK)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the batched product in fp32, without rounding it to the operands' type first."""
    return torch.bmm(a, b) if a.dtype == torch.float32 else torch.bmm(a, b, out_dtype=torch.float32)


def _logits(products: Tensor, scores: Scores) -> Tensor:
    """Return the `[all rows, keys]` logits, from products in blocks."""
    logits = products.flatten(1) * scores.scale
    return (logits / scores.softcap).tanh() * scores.softcap if scores.softcap else logits


def _masked(logits: Tensor, low: Tensor, high: Tensor) -> Tensor:
    key = torch.arange(logits.shape[1], device=logits.device, dtype=low.dtype)
    return logits.where((key >= low[:, None]) & (key < high[:, None]), NO_KEYS)


def _unnormalized_softmax(
    products: Tensor, low: Tensor, high: Tensor, scores: Scores, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Return weights whose largest is 1, and each row's sum of them and log-sum-exp."""
    logits = _masked(_logits(products, scores), low, high)
    largest = logits.amax(1)
    weights = (logits - largest[:, None]).exp()
    totals = weights.sum(1)
    return weights.to(dtype), totals, largest + totals.log()


def _softmax_backward(
    products: Tensor,
    dweights: Tensor,
    lse: Tensor,
    delta: Tensor,
    low: Tensor,
    high: Tensor,
    scores: Scores,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the weights and the products' gradient. `delta` is each row's output times that output's gradient."""
    logits = _logits(products, scores)
    weights = (_masked(logits, low, high) - lse[:, None]).exp()
    dproducts = weights * (dweights.flatten(1) - delta[:, None]) * scores.scale
    if scores.softcap:
        dproducts = dproducts * (1 - (logits / scores.softcap).square())
    return weights.to(dtype), dproducts.to(dtype)
