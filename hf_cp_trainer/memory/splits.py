"""The ways to split a job's GPUs into CP groups, the memory that each needs, and which is best."""

from dataclasses import dataclass

from hf_cp_trainer.memory.estimate import offloaded_bytes, peak_bytes
from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.model.parts import ModelParts

GIB = 2**30
FITS = 0.9  # the fraction of a GPU's memory that a job may need; the rest is for CUDA, communication and fragmentation
CUDA_CONTEXT_GIB = 2  # of a GPU's nominal memory, which no tensor can have
MODES = ("kept", "recomputed", "offloaded")  # the keys of `peak_bytes`, from the fastest to the smallest


@dataclass(frozen=True)
class Split:
    """One way to split the GPUs.

    Args:
        cp: The size of a CP group.
        dp: The number of replicas.
        gib: A rank's estimated peak, by `"default"` and in each of `MODES`.
        host_gib: The host memory that a node pins if activations are offloaded.
    """

    cp: int
    dp: int
    gib: dict[str, float]
    host_gib: float


@dataclass(frozen=True)
class Cluster:
    """The hardware of a job.

    Args:
        gpus: The number of GPUs on all nodes.
        gpus_per_node: The number on each node.
        gpu_gib: The memory of each GPU.
        host_gib: The host memory of each node.
    """

    gpus: int
    gpus_per_node: int
    gpu_gib: float
    host_gib: float

    def splits(
        self,
        parts: ModelParts,
        length: int,
        lora: bool,
        media: float,
        *,
        ep: int = 1,
        tp: int = 1,
        sequence_parallel: bool = False,
    ) -> list[Split]:
        """Return every split of the GPUs, by rising `cp`.

        Args:
            parts: The model.
            length: The number of tokens in a replica's batch.
            lora: Only LoRA adapters are trained.
            media: The fraction of the tokens that come from images.
            ep: The number of ranks that split the experts.
            tp: The number of ranks that split the projections. It divides the GPUs, and `cp` and `dp` share the rest.
            sequence_parallel: Those ranks also split their tokens.
        """
        capacity = (self.gpu_gib - CUDA_CONTEXT_GIB) * GIB
        ranks_per_node = min(self.gpus, self.gpus_per_node)
        sharding = Sharding(self.gpus, ep, tp, sequence_parallel)
        tp_groups = self.gpus // tp
        splits = []
        for cp in range(1, tp_groups + 1):
            if tp_groups % cp == 0:
                peaks = peak_bytes(parts, length, cp, sharding, lora, media, capacity)
                gib = {mode: _to_gib(nbytes) for mode, nbytes in peaks.items()}
                host_gib = _to_gib(offloaded_bytes(parts, sharding.tokens(length, cp)) * ranks_per_node)
                splits.append(Split(cp, tp_groups // cp, gib, host_gib))
        return splits

    def best(self, splits: list[Split]) -> tuple[Split | None, str]:
        """Return the best split and its mode, or `(None, "")` if nothing fits.

        That is the fastest mode that fits, at the smallest `cp`, which communicates least.
        """
        for mode in MODES:
            for split in splits:
                if self._fits(split, mode):
                    return split, mode
        return None, ""

    def _fits(self, split: Split, mode: str) -> bool:
        host_has_room = mode != "offloaded" or split.host_gib <= FITS * self.host_gib
        return host_has_room and split.gib[mode] <= FITS * self.gpu_gib


def _to_gib(nbytes: float) -> float:
    return round(nbytes / GIB, 1)
