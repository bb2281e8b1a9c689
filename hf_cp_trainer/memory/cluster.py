"""The ways to arrange a job's GPUs in CP groups, the memory that each needs, and which is best."""

from dataclasses import dataclass, replace

from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.memory.allocator import GIB
from hf_cp_trainer.memory.demand import USABLE
from hf_cp_trainer.memory.estimate import Recipe, estimate_peaks
from hf_cp_trainer.memory.host import HostMemory
from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.memory.shortage import MOST_RANKS, USUAL_NODE_SIZE
from hf_cp_trainer.model.parts import ModelParts

FITS = 0.9  # the fraction of a GPU's memory that a job should need; the rest is for CUDA, communication and errors
CUDA_CONTEXT_GIB = 2  # of a GPU's nominal memory, which no tensor can have
PROCESS_GIB = 5  # of the host's memory, for each rank's Python, libraries and batches
SHORT_LENGTH = 512  # if sequences of this length do not fit, shorter ones are no remedy
MODES = ("kept", "recomputed", "offloaded")  # fields of `Peaks`, from the fastest to the smallest


@dataclass(frozen=True)
class Arrangement:
    """One way to divide the GPUs into CP groups.

    Args:
        cp: The size of a CP group.
        dp: The number of replicas.
        gib: A rank's estimated peak, by `"default"` and in each of `MODES`.
        host_gib: The host memory that a node pins in the mode `"offloaded"`.
        offloaded_layers: How many layers' inputs are offloaded by default.
    """

    cp: int
    dp: int
    gib: dict[str, float]
    host_gib: float
    offloaded_layers: int

    def allows(self, mode: str) -> bool:
        """Whether the trainer, with its own margins, would run it in that mode or in a faster one."""
        if mode == "kept":
            return not self.offloaded_layers and self.gib["default"] >= self.gib["kept"]
        return mode == "offloaded" or not self.offloaded_layers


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

    @property
    def ranks_per_node(self) -> int:
        return min(self.gpus, self.gpus_per_node)

    @property
    def host_room(self) -> float:
        """The bytes that each rank may offload."""
        available_gib = self.host_gib - PROCESS_GIB * self.ranks_per_node
        return HostMemory(self.host_gib * GIB, available_gib * GIB).room / self.ranks_per_node

    def arrangements(self, parts: ModelParts, recipe: Recipe, splits: Splits) -> list[Arrangement]:
        """Return every arrangement, by rising `cp`. `splits.tp` divides the GPUs, and `cp` and `dp` share the rest."""
        capacity = (self.gpu_gib - CUDA_CONTEXT_GIB) * GIB
        sharding = Sharding(self.gpus, splits)
        tp_groups = self.gpus // splits.tp
        found = []
        for cp in range(1, tp_groups + 1):
            if tp_groups % cp == 0:
                peaks = estimate_peaks(parts, recipe, cp, sharding, capacity, self.host_room)
                gib = {mode: _to_gib(getattr(peaks, mode)) for mode in ("default", *MODES)}
                host_gib = _to_gib(peaks.host * self.ranks_per_node)
                found.append(Arrangement(cp, tp_groups // cp, gib, host_gib, peaks.default_offloaded_layers))
        return found

    def best(self, arrangements: list[Arrangement]) -> tuple[Arrangement | None, str]:
        """Return the best arrangement and its mode, or `(None, "")` if nothing fits.

        That is the fastest mode that fits with a margin, at the smallest `cp`, which communicates least. If none has
        that margin, it is the arrangement that needs the least, as long as the allocator could hold that.
        """
        for mode in MODES:
            for arrangement in arrangements:
                if arrangement.allows(mode) and arrangement.gib[mode] <= FITS * self.gpu_gib:
                    return arrangement, mode
        smallest = min(arrangements, key=lambda arrangement: arrangement.gib["offloaded"])
        fits = smallest.gib["offloaded"] <= USABLE * (self.gpu_gib - CUDA_CONTEXT_GIB)
        return (smallest, "offloaded") if fits else (None, "")

    def remedy(self, parts: ModelParts, recipe: Recipe, splits: Splits) -> str:
        """Say which `--cp` fits on the fewest GPUs of this kind, and which smaller jobs fit on these."""
        smaller = [
            change
            for change, job in _smaller_jobs(recipe, splits).items()
            if self.best(self.arrangements(parts, job, splits))[0]
        ]
        otherwise = " or ".join(smaller) or "a smaller model"
        cluster = self
        while cluster.gpus <= MOST_RANKS:
            best, _ = cluster.best(cluster.arrangements(parts, recipe, splits))
            if best:
                return f"`--cp {best.cp}` should fit on {cluster.gpus} GPUs. Or use {otherwise}."
            is_one_node = cluster.gpus <= cluster.gpus_per_node
            gpus_per_node = max(cluster.gpus_per_node, USUAL_NODE_SIZE) if is_one_node else cluster.gpus_per_node
            cluster = replace(cluster, gpus=2 * cluster.gpus, gpus_per_node=gpus_per_node)
        return f"No `--cp` would fit. Use {otherwise}."


def _smaller_jobs(recipe: Recipe, splits: Splits) -> dict[str, Recipe]:
    """Return the jobs that need less memory, by what the user would change."""
    jobs = {"shorter sequences": replace(recipe, length=SHORT_LENGTH)}
    if not recipe.lora:
        jobs["`--lora`"] = replace(recipe, lora=True)
    if recipe.quantized_bits is None and splits == Splits():
        flags = "`--load_in_4bit`" if recipe.lora else "`--lora --load_in_4bit`"
        jobs[flags] = replace(recipe, lora=True, quantized_bits=4)
    return jobs


def _to_gib(nbytes: float) -> float:
    return round(nbytes / GIB, 1)
