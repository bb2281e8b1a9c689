"""Clipping on local shards equals `clip_grad_norm_` on full gradients."""

import math

import torch
from harness import gathered, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from hf_cp_trainer.weights.clipping import clip_sharded, should_clip_by_shard


@on_ranks(4)
def test_sharded_gradients_are_clipped_as_full_ones():
    """Some are replicated along an axis of the mesh, and some so short that a rank has no part of them."""
    mesh = init_device_mesh("cpu", (2, 2))
    placements = [(Replicate(), Shard(0)), (Shard(0), Shard(1)), (Shard(0), Shard(0)), (Replicate(), Replicate())]
    torch.manual_seed(0)
    for order, limit in [(2, 1.0), (2, 1e3), (2, math.inf), (1, 1.0), (3.5, 1.0), (math.inf, 0.5)]:
        weights = [torch.zeros(shape) for shape in [(5, 3), (1, 4), (1, 1), (2, 2), (7, 2)]]
        for weight in weights:
            weight.grad = torch.randn(weight.shape)
        grads = [distribute_tensor(x.grad.clone(), mesh, placements[i % 4]) for i, x in enumerate(weights)]
        assert should_clip_by_shard(grads)
        got = clip_sharded(grads, limit, order)
        want = torch.nn.utils.clip_grad_norm_(weights, limit, order)
        torch.testing.assert_close((got, [x.full_tensor() for x in grads]), (want, [x.grad for x in weights]))


@on_ranks(2)
def test_plain_and_partial_gradients_may_be_mixed_with_sharded_ones():
    """Such a mix occurs beside offloaded gradients, which torch cannot clip."""
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    weights = [torch.zeros(5, 3) for _ in range(3)]
    for weight in weights:
        weight.grad = torch.randn(5, 3)
    sharded, plain, summed = (x.grad.clone() for x in weights)
    grads = [distribute_tensor(sharded, mesh, [Shard(0)]), plain, DTensor.from_local(summed / 2, mesh, [Partial()])]
    got = clip_sharded(grads, 1.0, 2)
    want = torch.nn.utils.clip_grad_norm_(weights, 1.0)
    torch.testing.assert_close((got, list(map(gathered, grads))), (want, [x.grad for x in weights]))
