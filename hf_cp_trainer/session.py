"""The state of an open step, which all the models that run in it share."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from . import upstream
from .config import ContextParallelConfig
from .mesh import Mesh


@dataclass
class Session:
    mesh: Mesh
    config: ContextParallelConfig
    liger: bool = False  # the standard loss may use Liger's kernel
    exits: ExitStack | None = None  # closes with the step; `None` outside one
    loss_only: bool = False  # the caller reads nothing of the model's output but the loss
    count_is_added: bool = False  # the model gets a token count that `Trainer` would not have given it
    reserved_bytes: int = 0  # device memory that the optimizer step will need, and does not hold yet
    _seed: tuple[int, ...] = ()
    _draws: int = 0
    _groups: dict[int, Any] = field(default_factory=dict)

    def seed(self, *seed: int) -> None:
        """Name the optimizer step, so that a resumed run draws what the first one did."""
        if seed != self._seed:
            self._seed, self._draws = seed, 0

    def attention_groups(self, heads: int) -> Any:
        if heads not in self._groups:
            self._groups[heads] = self.mesh.attention_groups(self.config.strategy, heads)
        return self._groups[heads]

    def autocast(self) -> Any:
        """The precision of the model's `forward`. Under FSDP2 the weights are cast instead."""
        return nullcontext() if self.mesh.accelerator.is_fsdp2 else self.mesh.accelerator.autocast()

    @contextmanager
    def own_randomness(self, training: bool) -> Iterator[None]:
        """Give this rank random numbers of its own, for work that no other rank repeats.

        The shared generators are left as they were, and so stay equal across the group.
        """
        if self.mesh.cp.size == 1 or not training:
            yield
            return
        self._draws += 1
        name = repr((self._seed, self._draws, self.mesh.replicas.rank, self.mesh.cp.rank)).encode()
        seed, device = int.from_bytes(hashlib.blake2b(name, digest_size=7).digest(), "big"), self.mesh.cp.device
        with upstream.rng_forked(device):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield
