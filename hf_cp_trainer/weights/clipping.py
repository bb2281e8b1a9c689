"""`clip_grad_norm_` on each rank's local shards.

Torch's version dispatches several operations for each sharded gradient while the device waits. It also cannot reduce
the norms of gradients that were offloaded to the host.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement
from torch.nn.utils import get_total_norm

from hf_cp_trainer.compat.fsdp import gather_dtensor, local_part
from hf_cp_trainer.compat.torch import multiply_all


class _Sharding(NamedTuple):
    """What gradients must have in common for their norm to take one collective."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    device: torch.device


def should_clip_by_shard(grads: Sequence[Tensor]) -> bool:
    """Whether `clip_sharded` is needed, for an offloaded gradient, or faster, because all gradients are sharded."""
    is_offloaded = any(isinstance(x, DTensor) and x.device.type != x.device_mesh.device_type for x in grads)
    return is_offloaded or (bool(grads) and all(map(_is_sharded, grads)))


@torch.no_grad()
def clip_sharded(grads: Sequence[Tensor], max_norm: float, order: float) -> Tensor:
    """Clip gradients in place, and return their total norm from before. Every rank must call it.

    Args:
        grads: Sharded gradients, or full ones, which all ranks have alike.
        max_norm: The largest total norm that is left as it is.
        order: The order of the norm, which must be positive.
    """
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    by_sharding: dict[_Sharding, list[Tensor]] = defaultdict(list)
    for grad in grads:
        by_device[grad.device].append(local_part(grad))
        if _is_sharded(grad):
            by_sharding[_Sharding(grad.device_mesh, grad.placements, grad.device)].append(local_part(grad))
    norms = [_norm_of_shards(shards, sharding, order) for sharding, shards in by_sharding.items()]
    norms += [torch.linalg.vector_norm(gather_dtensor(grad), order) for grad in grads if not _is_sharded(grad)]
    total_norm = torch.linalg.vector_norm(torch.stack([norm.to(norms[0]) for norm in norms]), order)
    if max_norm != math.inf:
        factor = (max_norm / (total_norm + 1e-6)).clamp(max=1)
        for device, shards in by_device.items():
            multiply_all(shards, factor.to(device))
    return total_norm


def _is_sharded(x: Tensor) -> TypeGuard[DTensor]:
    """Whether it is a `DTensor` whose shards hold final values, and not the terms of a pending sum."""
    return isinstance(x, DTensor) and not any(placement.is_partial() for placement in x.placements)


def _norm_of_shards(shards: list[Tensor], sharding: _Sharding, order: float) -> Tensor:
    """Return the total norm of the tensors of which this rank has these shards."""
    local_norm = get_total_norm([x for x in shards if x.numel()], order).to(sharding.mesh.device_type, torch.float64)
    power = 1 if order == math.inf else order
    reduction = Partial("max" if order == math.inf else "sum")
    placements = [x if x.is_replicate() else reduction for x in sharding.placements]
    total = DTensor.from_local(local_norm**power, sharding.mesh, placements).full_tensor()
    return (total ** (1 / power)).float()
