"""A Triton kernel for an indexer's scores. It sums over the heads in registers. Importing this file needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The tile of one program. Its keys stay in shared memory while the heads of its queries pass by.
TILE_QUERIES = 64
TILE_KEYS = 128
TILE_DIM = 128  # for wider heads the tile shrinks, to fit the 99 KiB of shared memory that smaller GPUs have
MIN_SIZE = 16  # of each side of a product


def sum_rectified_products(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    """Return `[queries, keys]` in fp32: the sum over the heads of `weights * relu(q . k)`.

    Args:
        q: `[queries, heads, dim]`, in 16 bits.
        k: `[keys, dim]`, in the same type.
        weights: `[queries, heads]`, in fp32.
    """
    num_queries, num_heads, dim = q.shape
    out = q.new_empty(num_queries, len(k), dtype=torch.float32)
    padded_dim = max(MIN_SIZE, triton.next_power_of_2(dim))
    shrinking = triton.cdiv(padded_dim, TILE_DIM)
    tile_queries, tile_keys = (max(MIN_SIZE, size // shrinking) for size in (TILE_QUERIES, TILE_KEYS))
    grid = (triton.cdiv(num_queries, tile_queries) * triton.cdiv(len(k), tile_keys),)
    tensors = (q.contiguous(), k.contiguous(), weights.T.contiguous(), out)
    _kernel[grid](*tensors, num_queries, len(k), num_heads, dim, padded_dim, tile_queries, tile_keys, num_stages=3)
    return out


@triton.jit(do_not_specialize=["num_queries", "num_keys"])
def _kernel(
    q: tl.tensor,
    k: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_queries: tl.int32,
    num_keys: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    num_query_tiles = tl.cdiv(num_queries, QUERIES)
    query = (tl.program_id(0) % num_query_tiles).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    key = (tl.program_id(0) // num_query_tiles).to(tl.int64) * KEYS + tl.arange(0, KEYS)
    feature = tl.arange(0, PADDED_DIM)
    is_query = query < num_queries
    is_key = key < num_keys
    is_feature = feature < DIM

    keys = tl.load(k + key[None, :] * DIM + feature[:, None], is_key[None, :] & is_feature[:, None], other=0)
    first_head = q + query[:, None] * (HEADS * DIM) + feature[None, :]
    total = tl.zeros((QUERIES, KEYS), tl.float32)
    for head in range(HEADS):
        queries = tl.load(first_head + head * DIM, is_query[:, None] & is_feature[None, :], other=0)
        weight = tl.load(weights + head * num_queries + query, is_query, other=0)
        total += weight[:, None] * tl.maximum(tl.dot(queries, keys), 0.0)
    tl.store(out + query[:, None] * num_keys + key[None, :], total, is_query[:, None] & is_key[None, :])
