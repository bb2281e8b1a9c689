"""Seeded properties of dealing heads out to ranks."""

import torch
from harness import draws

from hf_cp_trainer.layers.heads import HeadSplit


def test_heads_keep_their_keys_and_collect_is_the_adjoint():
    for rng in draws():
        groups, run, slots = rng.randint(1, 5), rng.randint(1, 4), rng.randint(1, 8)
        split = HeadSplit(groups * run, slots)
        queries, keys = split.spread(torch.arange(groups * run)[None] // run), split.spread(torch.arange(groups)[None])
        served = keys.repeat_interleave(queries.shape[2] // keys.shape[2], 2)
        assert served.flatten()[: split.heads].equal(queries.flatten()[: split.heads])
        x = torch.randn(3, groups, generator=torch.Generator().manual_seed(0), requires_grad=True)
        spread = split.spread(x)
        torch.testing.assert_close(split.collect(spread.detach(), groups), torch.autograd.grad(spread, x, spread)[0])
