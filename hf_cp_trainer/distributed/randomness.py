"""Random numbers: the same on a group's ranks for work that they repeat, and different for work that they split."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_cp_trainer.compat.torch import rng_forked
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh


class GlobalRandomState(NamedTuple):
    """The state of the global generators."""

    python: tuple[Any, ...]
    numpy: Any
    torch: list[np.ndarray[Any, Any]]  # the host's, then the device's


def random_state(device: torch.device) -> GlobalRandomState:
    of_torch = [module.get_rng_state().numpy() for module in _torch_modules(device)]
    return GlobalRandomState(random.getstate(), np.random.get_state(), of_torch)


def digest(value: object) -> int:
    """Return a 56-bit hash of a value's pickle. Unlike `hash`, it is the same in every process."""
    return _hash(pickle.dumps(value))


def share_random_state(group: Group) -> bool:
    """Give every rank's global generators the state of the first rank's. Return whether they had it already."""
    state = random_state(group.device)
    if group.all_equal(digest(state)):
        return True
    state = group.broadcast_object(state)
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    for module, of_torch in zip(_torch_modules(group.device), state.torch, strict=True):
        module.set_rng_state(torch.from_numpy(of_torch))
    return False


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "big")


def _torch_modules(device: torch.device) -> list[ModuleType]:
    """Return `torch`, and the device's module such as `torch.cuda`. Each has a global generator."""
    return [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]


@dataclass
class RankRandomness:
    """A series of seeds that differs between the ranks, so that their shards get different dropout masks.

    Args:
        mesh: The job's.
        name: The seeds follow from it, so a resumed run draws what an uninterrupted one would.
        draws: How many seeds have been used.
    """

    mesh: Mesh
    name: tuple[int, ...] = ()
    draws: int = 0

    @contextmanager
    def own(self, training: bool) -> Iterator[None]:
        """Seed torch for this rank alone inside the block, if `training`.

        Afterwards the global generators are as they were, and so still equal across the group.
        """
        if self.mesh.cp.size == 1 or not training:
            yield
            return
        self.draws += 1
        label = repr((self.name, self.draws, self.mesh.replicas.rank, self.mesh.cp.rank)).encode()
        seed = _hash(label)
        device = self.mesh.device
        with rng_forked(device):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield
