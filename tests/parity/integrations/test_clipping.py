import math

import torch
from harness import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from hf_cp_trainer.integrations.clipping import are_sharded, clip_sharded


@on_ranks(4)
def test_sharded_gradients_are_clipped_as_whole_ones():
    """Some are replicated along an axis of the mesh, and some so short that a rank has no part of them."""
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [(Replicate(), Shard(0)), (Shard(0), Shard(1)), (Shard(0), Shard(0)), (Replicate(), Replicate())]
    torch.manual_seed(0)
    for order, limit in [(2, 1.0), (2, 1e3), (2, math.inf), (1, 1.0), (3.5, 1.0), (math.inf, 0.5)]:
        weights = [torch.zeros(shape) for shape in [(5, 3), (1, 4), (1, 1), (2, 2), (7, 2)]]
        for weight in weights:
            weight.grad = torch.randn(weight.shape)
        grads = [distribute_tensor(x.grad.clone(), mesh, layouts[i % 4]) for i, x in enumerate(weights)]
        assert are_sharded(grads)
        got, want = clip_sharded(grads, limit, order), torch.nn.utils.clip_grad_norm_(weights, limit, order)
        torch.testing.assert_close((got, [x.full_tensor() for x in grads]), (want, [x.grad for x in weights]))
