"""Seeded properties of dividing heads among ranks."""

import torch
from harness import draws

from hf_cp_trainer.layers.heads import HeadSplit


def random_split(rng):
    """Return a split, and a number of key/value heads that divides its query heads."""
    num_kv_heads = rng.randint(1, 5)
    num_heads = num_kv_heads * rng.randint(1, 4)
    return HeadSplit(num_heads, num_ranks=rng.randint(1, 8)), num_kv_heads


def test_each_query_head_stays_with_its_key_head():
    for rng in draws():
        heads, num_kv_heads = random_split(rng)
        # Each head holds the number of the key/value head that it is, or uses.
        queries = heads.split(torch.arange(heads.num_heads)[None] // (heads.num_heads // num_kv_heads))
        keys = heads.split(torch.arange(num_kv_heads)[None])
        assert keys.shape[2] == heads.local_count(num_kv_heads)
        key_of_each_query = keys.repeat_interleave(queries.shape[2] // keys.shape[2], 2)
        assert key_of_each_query.flatten()[: heads.num_heads].equal(queries.flatten()[: heads.num_heads])


def test_join_is_the_adjoint_of_split():
    for rng in draws():
        heads, num_kv_heads = random_split(rng)
        x = torch.randn(3, num_kv_heads, generator=torch.Generator().manual_seed(0), requires_grad=True)
        by_rank = heads.split(x)
        (expected,) = torch.autograd.grad(by_rank, x, by_rank)
        torch.testing.assert_close(heads.join(by_rank.detach(), num_kv_heads), expected)
