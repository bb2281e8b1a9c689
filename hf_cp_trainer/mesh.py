"""The groups of ranks that a job has."""

import os
from dataclasses import dataclass

import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers.utils import logging

from .collectives import Group

logger = logging.get_logger("transformers.hf_cp_trainer")


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


@dataclass(frozen=True)
class Mesh:
    world: Group
    cp: Group  # the ranks that split a row
    peers: Group  # the ranks that share a batch: `cp`, times tensor parallelism
    replicas: Group  # one rank of each CP group: those that have different batches
    accelerator: Accelerator
    node_size: int

    @classmethod
    def of(cls, accelerator: Accelerator) -> "Mesh":
        device, mesh = accelerator.device, accelerator.torch_device_mesh
        alone = Group(device)
        world = Group.of(dist.group.WORLD, device) if accelerator.num_processes > 1 else alone
        node_size = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
        if mesh is None or accelerator.parallelism_config.non_data_parallel_size == 1:
            return cls(world, alone, alone, world, accelerator, node_size)
        parallelism = accelerator.parallelism_config
        cp = Group.of(mesh["cp"].get_group(), device) if parallelism.cp_enabled else alone
        replicas = Group.of(mesh["dp"].get_group(), device) if parallelism.dp_dim_names else alone
        peers = cp
        if parallelism.tp_enabled:  # a node's ranks go to tensor parallelism first
            peers = Group.of(dist.new_subgroups(parallelism.non_data_parallel_size)[0], device)
        return cls(world, cp, peers, replicas, accelerator, max(1, node_size // parallelism.tp_size))

    def lockstep(self, model: nn.Module) -> Group:
        """The ranks that must make each call of this model together."""
        return self.world if is_sharded(model) else self.peers

    def attention_groups(self, strategy: str, heads: int) -> tuple[Group, Group]:
        """Split the CP group in two: ranks that trade tokens for heads, and ranks that form a ring."""
        size, alone = self.cp.size, Group(self.cp.device)
        inner = size if strategy == "all_to_all" else 1
        if strategy == "auto":
            in_node = size <= self.node_size and self.node_size % size == 0
            fitting = [n for n in range(1, size + 1) if size % n == 0 and (in_node or self.node_size % n == 0)]
            inner = max(n for n in fitting if n <= heads)
            if size > 1:
                logger.warning_once(  # type: ignore[attr-defined]
                    f"Context parallelism over {size} ranks: all-to-all among {inner}, ring of {size // inner}."
                )
        if inner in (1, size):
            return (alone, self.cp) if inner == 1 else (self.cp, alone)
        mesh = self.accelerator.torch_device_mesh
        ranks = mesh.mesh.movedim(mesh.mesh_dim_names.index("cp"), -1).reshape(-1, size // inner, inner)
        trade, ring = (dist.new_subgroups_by_enumeration(r.flatten(0, 1).tolist())[0] for r in (ranks, ranks.mT))
        return Group.of(trade, self.cp.device), Group.of(ring, self.cp.device)
