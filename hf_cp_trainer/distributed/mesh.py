"""The groups of ranks that a job has."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.distributed.group import Group


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP2 holds any of the model's weights."""
    return any(isinstance(module, FSDPModule) for module in model.modules())


@dataclass(frozen=True)
class Mesh:
    """This rank's place on each axis of the job: replicas, then context parallelism, then tensor parallelism."""

    world: Group
    cp: Group  # the ranks that split a row
    peers: Group  # the ranks that share a batch: `cp`, times tensor parallelism
    replicas: Group  # one rank of each CP group: those that have different batches
    device_mesh: DeviceMesh | None = None
    timeout: timedelta | None = None  # for the groups that are made later

    @classmethod
    def of(
        cls, device_mesh: DeviceMesh | None, device: torch.device, world_size: int, timeout: timedelta | None = None
    ) -> "Mesh":
        """Read the axes named `dp_replicate`, `dp_shard`, `cp` and `tp`. With no mesh, each rank is a replica."""
        if device.type == "cuda" and device.index is None:  # as Accelerate gives it to a single process
            device = torch.device("cuda", torch.cuda.current_device())
        alone = Group(device)
        world = Group.of(dist.group.WORLD, device) if world_size > 1 else alone
        names = set(device_mesh.mesh_dim_names or ()) if device_mesh else set()
        if device_mesh is None or names.isdisjoint({"cp", "tp"}):
            return cls(world, alone, alone, world)
        cp = peers = Group.of(device_mesh["cp"].get_group(), device) if "cp" in names else alone
        if "tp" in names:
            peers = Group.of(dist.new_subgroups(cp.size * device_mesh["tp"].size(), timeout=timeout)[0], device)
        replicas = Group.of(device_mesh["dp"].get_group(), device) if peers.size < world.size else alone
        return cls(world, cp, peers, replicas, device_mesh, timeout)

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def tp_size(self) -> int:
        return self.peers.size // self.cp.size

    @property
    def cp_ranks_per_node(self) -> int:
        """A node's ranks go to tensor parallelism first."""
        return max(1, int(os.environ.get("LOCAL_WORLD_SIZE", self.world.size)) // self.tp_size)

    def connect(self) -> None:
        """Make each group allocate its buffers now, so that a memory plan does not count them as free."""
        for group in (self.world, self.peers, self.replicas):
            group.connect()
        self.cp.connect(all_to_all=True)

    def lockstep(self, model: nn.Module) -> Group:
        """The ranks that must make each call of this model together."""
        return self.world if is_sharded(model) else self.peers

    def split_cp(self, inner: int) -> tuple[Group, Group]:
        """Return this rank's run of `inner` neighbours in the CP group, and the ranks at its place in each run."""
        alone = Group(self.device)
        if inner == self.cp.size:
            return self.cp, alone
        if inner == 1:
            return alone, self.cp
        assert self.device_mesh is not None and self.device_mesh.mesh_dim_names is not None
        axis = self.device_mesh.mesh_dim_names.index("cp")
        ranks = self.device_mesh.mesh.movedim(axis, -1).reshape(-1, self.cp.size // inner, inner)
        near, across = (
            dist.new_subgroups_by_enumeration(r.flatten(0, 1).tolist(), self.timeout)[0] for r in (ranks, ranks.mT)
        )
        groups = Group.of(near, self.device), Group.of(across, self.device)
        for group in groups:
            group.connect(all_to_all=True)
        return groups
