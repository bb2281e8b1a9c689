"""The process groups of a job."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.nodes import common_node_size


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP2 holds any of the model's weights."""
    return any(isinstance(module, FSDPModule) for module in model.modules())


@dataclass(frozen=True)
class Mesh:
    """This rank's group on each axis of the job. From outer to inner: replicas, context and tensor parallelism.

    Args:
        world: All ranks.
        cp: The ranks that split a sequence.
        peers: The ranks that share a batch: `cp`, times tensor parallelism.
        replicas: One rank of each set of peers. They have different batches.
        device_mesh: torch's mesh, if the job has context or tensor parallelism.
        timeout: For the groups that are made later.
        node_size: From `common_node_size`, if the job has context or tensor parallelism.
    """

    world: Group
    cp: Group
    peers: Group
    replicas: Group
    device_mesh: DeviceMesh | None = None
    timeout: timedelta | None = None
    node_size: int = 1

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

        cp = Group.of(device_mesh["cp"].get_group(), device) if "cp" in names else alone
        peers = cp
        if "tp" in names:
            handle, _ = dist.new_subgroups(cp.size * device_mesh["tp"].size(), timeout=timeout)
            peers = Group.of(handle, device)
        replicas = alone
        if peers.size < world.size:
            replicas = Group.of(device_mesh["dp"].get_group(), device)
        return cls(world, cp, peers, replicas, device_mesh, timeout, common_node_size(world))

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def tp_size(self) -> int:
        return self.peers.size // self.cp.size

    @property
    def cp_ranks_per_node(self) -> int:
        """How many ranks of a CP group fit on one node. Tensor parallelism takes its ranks first."""
        return max(1, self.node_size // self.tp_size)

    def connect(self) -> None:
        """Make each group allocate its buffers now, so that a memory plan does not count them as free."""
        for group in (self.world, self.peers, self.replicas):
            group.connect()
        self.cp.connect(all_to_all=True)

    def lockstep(self, model: nn.Module) -> Group:
        """Return the ranks that must call this model together: all of them, if FSDP2 gathers its weights."""
        return self.world if is_sharded(model) else self.peers

    def split_cp(self, inner: int) -> tuple[Group, Group]:
        """Arrange the CP group as a grid, and return this rank's inner and outer group.

        An inner group has `inner` consecutive ranks. An outer group has one rank of each inner group.
        """
        alone = Group(self.device)
        if inner == self.cp.size:
            return self.cp, alone
        if inner == 1:
            return alone, self.cp
        assert self.device_mesh is not None and self.device_mesh.mesh_dim_names is not None
        axis = self.device_mesh.mesh_dim_names.index("cp")
        ranks = self.device_mesh.mesh.movedim(axis, -1).reshape(-1, self.cp.size // inner, inner)
        return self._new_group(ranks), self._new_group(ranks.mT)

    def _new_group(self, ranks: Tensor) -> Group:
        """Make a group of each list along the last axis of `ranks`, and return this rank's. All ranks must call it."""
        handle, _ = dist.new_subgroups_by_enumeration(ranks.flatten(0, 1).tolist(), self.timeout)
        group = Group.of(handle, self.device)
        group.connect(all_to_all=True)
        return group
