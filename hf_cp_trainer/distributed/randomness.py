"""Random numbers: the same on a group's ranks for work that they repeat, and different for work that they split."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_cp_trainer.compat.torch import rng_forked
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh


def random_state(device: torch.device) -> tuple[Any, ...]:
    """The state of the global generators of Python, NumPy and torch."""
    return random.getstate(), np.random.get_state(), [x.get_rng_state().numpy() for x in _torch_generators(device)]


def digest(value: Any) -> int:
    """A hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(pickle.dumps(value), digest_size=7).digest(), "big")


def share_random_state(group: Group) -> bool:
    """Give every rank's global generators the state of the first rank's. Return whether they had it already."""
    state = random_state(group.device)
    if group.all_equal(digest(state)):
        return True
    python, numpy, others = group.broadcast_object(state)
    random.setstate(python)
    np.random.set_state(numpy)
    for generator, other in zip(_torch_generators(group.device), others, strict=True):
        generator.set_rng_state(torch.from_numpy(other))
    return False


def _torch_generators(device: torch.device) -> list[Any]:
    return [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]


@dataclass
class RankRandomness:
    """Seeds for this rank alone. They follow from `name`, so a resumed run draws what the first one did."""

    mesh: Mesh
    name: tuple[int, ...] = ()
    draws: int = 0

    @contextmanager
    def own(self, training: bool) -> Iterator[None]:
        """For work that no other rank repeats. The global generators are left as they were, equal across the group."""
        if self.mesh.cp.size == 1 or not training:
            yield
            return
        self.draws += 1
        label = repr((self.name, self.draws, self.mesh.replicas.rank, self.mesh.cp.rank)).encode()
        seed, device = int.from_bytes(hashlib.blake2b(label, digest_size=7).digest(), "big"), self.mesh.device
        with rng_forked(device):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield
