"""`clip_grad_norm_` on each rank's own shards.

Torch's dispatches several operations for each sharded gradient while the device waits, and cannot reduce the norms of
gradients that were offloaded to the host.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.nn.utils import get_total_norm

from hf_cp_trainer.compat.fsdp import local_part, whole_tensor
from hf_cp_trainer.compat.torch import multiply_all


def are_clipped_by_shard(grads: Sequence[Tensor]) -> bool:
    is_offloaded = any(isinstance(x, DTensor) and x.device.type != x.device_mesh.device_type for x in grads)
    return is_offloaded or (bool(grads) and all(map(_is_sharded, grads)))


@torch.no_grad()
def clip_sharded(grads: Sequence[Any], max_norm: float, order: float) -> Tensor:
    """Return the norm of all the gradients, of a positive `order`, before clipping. A plain one counts as whole."""
    by_layout, by_device = defaultdict[Any, list[Tensor]](list), defaultdict[Any, list[Tensor]](list)
    for grad in grads:
        by_device[grad.device].append(local_part(grad))
        if _is_sharded(grad):
            by_layout[grad.device_mesh, grad.placements, grad.device].append(local_part(grad))
    norms = [_norm(shards, mesh, placements, order) for (mesh, placements, _), shards in by_layout.items()]
    norms += [torch.linalg.vector_norm(whole_tensor(x), order) for x in grads if not _is_sharded(x)]
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0]) for norm in norms]), order)
    if max_norm != math.inf:
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for device, parts in by_device.items():
            multiply_all(parts, factor.to(device))
    return total


def _is_sharded(x: Tensor) -> bool:
    """Whether it is made of the ranks' parts, and is no sum that is still to be taken."""
    return isinstance(x, DTensor) and not any(placement.is_partial() for placement in x.placements)


def _norm(shards: list[Tensor], mesh: Any, placements: Sequence[Any], order: float) -> Tensor:
    own = get_total_norm([x for x in shards if x.numel()], order).to(mesh.device_type, torch.float64)
    power, reduction = (1, "max") if order == math.inf else (order, "sum")
    parts = [x if x.is_replicate() else Partial(reduction) for x in placements]
    return (DTensor.from_local(own**power, mesh, parts).full_tensor() ** (1 / power)).float()
