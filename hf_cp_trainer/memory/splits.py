"""The ways to split a job's GPUs into CP groups, what each needs, and which is best."""

from dataclasses import dataclass

from hf_cp_trainer.memory.estimate import offloaded_bytes, peak_bytes
from hf_cp_trainer.model.parts import ModelParts

GIB = 2**30
FITS = 0.9  # of a GPU's memory; the rest is for the CUDA context, communication and fragmentation
CONTEXT_GIB = 2  # of a GPU's nominal memory, which no tensor can have
MODES = ("kept", "recomputed", "offloaded")  # from the fastest to the smallest


@dataclass(frozen=True)
class Split:
    cp: int
    dp: int
    gib: dict[str, float]  # for each mode, and by default
    host_gib: float  # that a node pins if activations are offloaded


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpus_per_node: int
    gpu_gib: float
    host_gib: float  # on each node

    def splits(self, parts: ModelParts, length: int, lora: bool, media: float) -> list[Split]:
        """For `length` tokens in a replica's batch, of which the share `media` comes from images."""

        def split(cp: int) -> Split:
            peaks = peak_bytes(parts, length, cp, self.gpus, lora, media, (self.gpu_gib - CONTEXT_GIB) * GIB)
            host = offloaded_bytes(parts, length, cp) * min(self.gpus, self.gpus_per_node)
            return Split(cp, self.gpus // cp, {k: round(x / GIB, 1) for k, x in peaks.items()}, round(host / GIB, 1))

        return [split(cp) for cp in range(1, self.gpus + 1) if self.gpus % cp == 0]

    def best(self, splits: list[Split]) -> tuple[Split | None, str]:
        """The fastest mode that fits, at the least cp, which sends the least."""
        return next(((split, mode) for mode in MODES for split in splits if self._fits(split, mode)), (None, ""))

    def _fits(self, split: Split, mode: str) -> bool:
        host_has_room = mode != "offloaded" or split.host_gib <= FITS * self.host_gib
        return host_has_room and split.gib[mode] <= FITS * self.gpu_gib
