"""Making room for a call of the decoder that would not fit although it keeps nothing.

Each rank decides for itself, since no collective depends on what is offloaded. Nothing is ever refused on an estimate.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.mesh import Mesh, is_sharded
from hf_cp_trainer.errors import announce, warn_once
from hf_cp_trainer.memory.allocator import GIB, UNLIMITED
from hf_cp_trainer.memory.demand import USABLE, Demand
from hf_cp_trainer.memory.estimate import Footprint
from hf_cp_trainer.memory.host import HostMemory
from hf_cp_trainer.memory.measurement import Sample, Workload
from hf_cp_trainer.memory.pinned import POOL
from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.model.parts import ModelParts

USUAL_NODE_SIZE = 8  # where nothing says how many ranks share a host, up to this many are assumed to
MOST_RANKS = 1024  # that are ever advised


@dataclass(frozen=True)
class LeanCall:
    """What the estimate of a call of the decoder depends on.

    Args:
        parts: The model.
        workload: The batch.
        itemsize: The bytes in one value of an activation.
        residual_itemsize: The bytes in one value of a layer's input.
        trains_weights: The model's own weights are trainable, and not only adapters.
    """

    parts: ModelParts
    workload: Workload
    itemsize: int
    residual_itemsize: int
    trains_weights: bool


@dataclass(frozen=True)
class Room:
    """The memory of one rank as a call begins, in bytes.

    Args:
        free: On the device.
        allocated: On the device. It is mostly the weights and the optimizer's state.
        reserved: The part of `free` that the call must leave to others.
    """

    free: int
    allocated: int
    reserved: int = 0


class Shortage(NamedTuple):
    """What a call that keeps nothing must do to fit.

    Args:
        offloaded_layers: How many layers have their inputs offloaded.
        chunk_saving: The bytes that it must save by small chunks in the MLPs, or 0.
        host_limit: The most that this rank's offloaded tensors may take, should they be larger than estimated.
        is_tight: It needs over half of the free memory, so that the estimate's error may matter.
    """

    offloaded_layers: int = 0
    chunk_saving: float = 0
    host_limit: float = UNLIMITED
    is_tight: bool = False


class OffloadPlanner:
    """Chooses how many layers' inputs a call offloads, and says so if that cannot make it fit.

    Args:
        config: The user's options.
        mesh: The job's ranks.
    """

    def __init__(self, config: ContextParallelConfig, mesh: Mesh) -> None:
        self.config = config
        self.mesh = mesh
        self._ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", min(mesh.world.size, USUAL_NODE_SIZE)))
        self._host_share: float | None = None
        self._has_logged = False
        self._has_warned = False

    def plan(self, call: LeanCall, measured: Sample | None, room: Room) -> Shortage:
        """Return what the call must offload.

        Args:
            call: The call.
            measured: The `Profile.early_rise` of its kind of batch, if there is one yet.
            room: The device's.
        """
        estimate = self._estimate(call, call.workload.tokens)
        lowest, highest = estimate.at_least(), estimate.at_most()
        if measured:
            lean = self._footprint(call, measured.workload.tokens).demand(call.trains_weights)
            error = measured.nbytes - lean.device_bytes(0)  # a measurement leaves out what was kept
            lowest, highest = estimate.bounds(error, call.workload.relative_to(measured.workload))
        is_tight = highest.device_bytes(0) > (room.free - room.reserved) / 2
        if not is_tight and self._host_share is not None:
            return Shortage()
        host_room = self._host_room()
        device_room = USABLE * room.free - room.reserved
        count = highest.layers_to_offload(device_room, host_room)
        chunk_saving = highest.chunk_saving if highest.needs_small_chunks(device_room, host_room) else 0
        if lowest.least_device_bytes(host_room) > room.free:
            self._warn(call, lowest, room, host_room)
        elif count:
            self._log(estimate, count)
        return Shortage(count, chunk_saving, POOL.lent_bytes + host_room, is_tight)

    def remedy(self, call: LeanCall, room: Room) -> str:
        """Say which larger CP group has room for the call, by the estimate."""
        mesh = self.mesh
        tp = mesh.splits.tp
        own_cp = mesh.peers.size // tp
        for cp in _larger_cp_sizes(own_cp, mesh.world.size // tp):
            ranks = max(mesh.world.size, cp * tp)
            estimate = self._estimate(call, call.workload.tokens * own_cp // cp + 1, cp, ranks)
            own_shards = mesh.world.size if is_sharded(call.parts.model) else 1
            free = room.free + room.allocated * (1 - own_shards / ranks)
            ranks_on_node = max(self._ranks_on_node, min(ranks, USUAL_NODE_SIZE) if ranks > mesh.world.size else 1)
            host_room = (self._host_share or 0) * self._ranks_on_node / ranks_on_node
            if estimate.at_most().least_device_bytes(host_room) <= USABLE * free:
                return (
                    f"`--cp {cp}`, or `cp_size={cp}` in a script, should fit on {ranks} GPUs. Or use shorter sequences."
                )
        return "No `--cp` would fit. Use shorter sequences, LoRA or a smaller model."

    def _host_room(self) -> float:
        """Return the bytes that this rank may offload now.

        The node's room is divided once, before any of its ranks has pinned a part. Others may have taken some since.
        """
        room = POOL.held_bytes + HostMemory.read().room
        if self._host_share is None:
            self._host_share = room / self._ranks_on_node
        return min(self._host_share, room) - POOL.lent_bytes

    def _warn(self, call: LeanCall, lowest: Demand, room: Room, host_room: float) -> None:
        """Say what would help the job's first call that cannot fit."""
        if self._has_warned:
            return
        self._has_warned = True
        warn_once(
            f"This batch will probably not fit. It needs over {lowest.least_device_bytes(host_room) / GIB:.1f} GiB on "
            f"the GPU, where {room.free / GIB:.1f} are free. That is with the inputs of "
            f"{lowest.most_offloaded(host_room)} layers in the {host_room / GIB:.1f} GiB of host memory that a rank "
            f"may use. {self.remedy(call, room)}"
        )

    def _log(self, estimate: Demand, count: int) -> None:
        """Describe the job's first call that offloads."""
        if self._has_logged:
            return
        self._has_logged = True
        announce(
            f"Memory: the GPU is short of it, so the inputs of {count} of the {estimate.num_layers} layers go to the "
            f"host, in {estimate.host_bytes(count) / GIB:.1f} GiB. This follows each batch and the free memory."
        )

    def _estimate(self, call: LeanCall, tokens: int, cp: int | None = None, ranks: int | None = None) -> Demand:
        """Estimate the call's demand for that many tokens on a rank, in this job or in one of other sizes."""
        footprint = self._footprint(call, tokens, cp, ranks)
        demand = footprint.demand(call.trains_weights)
        return demand.plus(footprint.attention) if self.config.keep_attention else demand

    def _footprint(self, call: LeanCall, tokens: int, cp: int | None = None, ranks: int | None = None) -> Footprint:
        mesh = self.mesh
        parts = call.parts
        sharding = Sharding(ranks or (mesh.world.size if is_sharded(parts.model) else 1), mesh.splits)
        cp = cp or mesh.peers.size // mesh.splits.tp
        return Footprint.of(
            parts,
            tokens,
            cp,
            self.config,
            call.trains_weights,
            call.itemsize,
            sharding,
            residual_itemsize=call.residual_itemsize,
        )


def _larger_cp_sizes(cp: int, ranks: int) -> Iterator[int]:
    """Yield the sizes above `cp` that divide the ranks, and then those of twice as many ranks, and so on."""
    yield from (size for size in range(cp + 1, ranks + 1) if ranks % size == 0)
    while (ranks := 2 * ranks) <= MOST_RANKS:
        yield ranks
