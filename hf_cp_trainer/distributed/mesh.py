"""The process groups of a job."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.nodes import common_node_size
from hf_cp_trainer.errors import UnsupportedError


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP2 holds any of the model's weights."""
    return any(isinstance(module, FSDPModule) for module in model.modules())


@dataclass(frozen=True)
class Axis:
    """Consecutive ranks that each hold a different part of some weights: the axis of tensor or expert parallelism.

    Args:
        name: `tp` or `ep`.
        group: Those ranks.
        parts_mesh: The same, as torch's mesh.
        fsdp_mesh: The ranks that hold the same part as this one. FSDP2 shards that part over them.
    """

    name: str
    group: Group
    parts_mesh: DeviceMesh
    fsdp_mesh: DeviceMesh

    @classmethod
    def of(cls, name: str, size: int, world: Group, num_copies: int) -> "Axis | None":
        """Return the axis, or `None` for a size of 1. `num_copies` is HSDP's `dp_replicate_size`."""
        if size == 1:
            return None
        shape = (num_copies, world.size // num_copies // size, size)
        names = (f"{name}_replicate", f"{name}_shard", name)
        mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
        fsdp_mesh = mesh[names[:2]] if num_copies > 1 else mesh[names[1]]
        return cls(name, Group.of(mesh[name].get_group(), world.device), mesh[name], fsdp_mesh)


class SplitNames(NamedTuple):
    """What the user calls each field of `Splits`, for messages."""

    tp: str
    ep: str
    sequence_parallel: str


SPLIT_FIELDS = SplitNames("tp_size", "ep_size", "sequence_parallel")  # in a script
SPLIT_FLAGS = SplitNames("--tp", "--ep", "--sequence_parallel")  # on the command line


class Splits(NamedTuple):
    """How a job splits the layers' weights, besides FSDP2's sharding."""

    tp: int = 1
    ep: int = 1
    sequence_parallel: bool = False

    def check_sequence_parallel(self, names: SplitNames) -> None:
        """Refuse sequence parallelism without tensor parallelism."""
        if self.sequence_parallel and self.tp == 1:
            raise UnsupportedError(
                f"`{names.sequence_parallel}` is a form of tensor parallelism. Add `{names.tp}`, or leave it out."
            )

    def check_ep(self, num_shards: int, names: SplitNames) -> None:
        """Refuse EP groups that do not fill the ranks over which the weights are sharded."""
        if num_shards % self.ep:
            raise UnsupportedError(
                f"`{names.ep}` is {self.ep}, which does not divide the {num_shards} rank(s) that shard the weights. "
                "Give a number that does, or start more ranks."
            )


@dataclass(frozen=True)
class Mesh:
    """This rank's group on each axis of the job. From outer to inner: replicas, context and tensor parallelism.

    Expert parallelism takes no ranks of its own: its groups are consecutive ranks of those.

    Args:
        world: All ranks.
        cp: The ranks that hold different tokens of a sequence. With sequence parallelism, those are all the peers.
        peers: The ranks that share a batch: context times tensor parallelism.
        replicas: One rank of each set of peers. They have different batches.
        device_mesh: torch's mesh with `cp` as an axis, if the job has peers.
        timeout: For the groups that are made later.
        node_size: From `common_node_size`, if the job has peers.
        tp: The ranks that split attention layers and MLPs.
        ep: The ranks that split the experts.
        in_tp_blocks: With sequence parallelism, the mesh inside those layers, where a TP group has the same tokens.
    """

    world: Group
    cp: Group
    peers: Group
    replicas: Group
    device_mesh: DeviceMesh | None = None
    timeout: timedelta | None = None
    node_size: int = 1
    tp: Axis | None = None
    ep: Axis | None = None
    in_tp_blocks: "Mesh | None" = None

    @classmethod
    def of(
        cls, device_mesh: DeviceMesh | None, device: torch.device, world_size: int, timeout: timedelta | None = None
    ) -> "Mesh":
        """Read the axes named `dp` and `cp`. Without `cp`, each rank is a replica."""
        if device.type == "cuda" and device.index is None:  # as Accelerate gives it to a single process
            device = torch.device("cuda", torch.cuda.current_device())
        alone = Group(device)
        world = Group.of(dist.group.WORLD, device) if world_size > 1 else alone
        if device_mesh is None or "cp" not in (device_mesh.mesh_dim_names or ()):
            return cls(world, alone, alone, world)
        cp = Group.of(device_mesh["cp"].get_group(), device)
        replicas = Group.of(device_mesh["dp"].get_group(), device) if cp.size < world.size else alone
        return cls(world, cp, cp, replicas, device_mesh, timeout, common_node_size(world))

    def with_splits(self, splits: Splits, num_copies: int = 1) -> "Mesh":
        """Add the axes that split the weights. Tensor parallelism takes its ranks out of the CP group.

        Args:
            splits: Their sizes.
            num_copies: HSDP's `dp_replicate_size`.
        """
        tp = Axis.of("tp", splits.tp, self.world, num_copies)
        mesh = replace(self, tp=tp, ep=Axis.of("ep", splits.ep, self.world, num_copies))
        if tp is None:
            return mesh
        shape = (self.replicas.size, self.peers.size // splits.tp, splits.tp)
        device_mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("dp", "cp", "tp"))
        cp = Group.of(device_mesh["cp"].get_group(), self.device) if shape[1] > 1 else Group(self.device)
        in_tp_blocks = replace(mesh, cp=cp, device_mesh=device_mesh)
        return replace(mesh, in_tp_blocks=in_tp_blocks) if splits.sequence_parallel else in_tp_blocks

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def is_sequence_parallel(self) -> bool:
        return self.in_tp_blocks is not None

    @property
    def splits(self) -> Splits:
        tp, ep = (axis.group.size if axis else 1 for axis in (self.tp, self.ep))
        return Splits(tp, ep, self.is_sequence_parallel)

    @property
    def ranks_per_shard(self) -> int:
        """How many ranks hold the same tokens: a TP group's, unless they are sequence parallel."""
        return self.peers.size // self.cp.size

    @property
    def cp_ranks_per_node(self) -> int:
        """How many ranks of a CP group fit on one node. Tensor parallelism takes its ranks first."""
        return max(1, self.node_size // self.ranks_per_shard)

    def describe(self) -> str:
        """Name the size of each axis that the job has."""
        splits = self.splits
        sizes = [f"cp={self.peers.size // splits.tp}"]
        if self.tp:
            sizes.append(f"tp={splits.tp}" + (" with sequence parallelism" if splits.sequence_parallel else ""))
        if self.ep:
            sizes.append(f"ep={splits.ep}")
        return ", ".join([*sizes, f"{self.replicas.size} replica(s)"])

    def connect(self) -> None:
        """Make each group allocate its buffers now, so that a memory plan does not count them as free."""
        for group in (self.world, self.peers, self.replicas):
            group.connect()
        self.cp.connect(all_to_all=True)
        for axis in filter(None, (self.tp, self.ep)):
            axis.group.connect(all_to_all=axis is self.ep)
        if self.in_tp_blocks:
            self.in_tp_blocks.cp.connect(all_to_all=True)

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
