"""How many ranks a run has, and how they are divided into CP groups."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from accelerate import ParallelismConfig
from accelerate.utils import check_cuda_p2p_ib_support, parse_flag_from_env
from transformers import TrainingArguments

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.mesh import SPLIT_FLAGS, Splits
from hf_cp_trainer.integrations.accelerate.launch import as_parallelism_config
from hf_cp_trainer.layers.parallel.sizes import check_splits
from hf_cp_trainer.memory.cluster import Arrangement, Cluster
from hf_cp_trainer.memory.estimate import Recipe
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.run import RankOptions
from hf_cp_trainer.tuning.hardware import job_cluster


@dataclass(frozen=True)
class MemoryEstimate:
    """A rank's memory in the arrangement that a run has.

    Args:
        arrangement: That arrangement.
        remedy: What would fit, if the run probably does not.
    """

    arrangement: Arrangement
    remedy: str | None = None

    def describe(self) -> str:
        gib = self.arrangement.gib
        if layers := self.arrangement.offloaded_layers:
            return f"about {gib['default']} GiB on each rank, with the inputs of {layers} layers in host memory"
        return f"about {gib['recomputed']} GiB on each rank, and up to {gib['default']} where that is faster"

    def warning(self) -> str | None:
        if self.remedy is None:
            return None
        return (
            f"The run will probably not fit: a rank needs about {self.arrangement.gib['offloaded']} GiB. {self.remedy}"
        )


def nccl_environment(num_gpus: int) -> dict[str, str]:
    """Return the variables that Accelerate demands on RTX 40 cards with old drivers. Its own launcher sets them."""
    if num_gpus and not check_cuda_p2p_ib_support():
        return {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    return {}


def count_ranks(options: RankOptions, parallelism_config: Mapping[str, object] | None, num_gpus: int) -> int:
    """Return how many ranks to start. `num_gpus` is 0 for a run on the CPU."""
    parallelism = as_parallelism_config(parallelism_config)
    group_size = parallelism.total_size if parallelism and not options.cp else (options.cp or 1) * options.tp
    fewest = math.lcm(group_size, options.ep)
    num_ranks = options.num_processes or num_gpus or fewest
    needed = max(num_ranks, fewest)
    if 0 < num_gpus < needed:
        raise ValueError(f"The run needs {needed} GPUs, and sees {num_gpus}. Ask for fewer, or give `--use_cpu`.")
    if num_ranks % group_size:
        raise ValueError(_describe_unfilled(group_size, num_ranks, "`--num_processes`"))
    splits = Splits(options.tp, options.ep, options.sequence_parallel)
    splits.check_ep(num_ranks, SPLIT_FLAGS)
    if not parallelism:  # which may have a `tp_size` of its own
        splits.check_sequence_parallel(SPLIT_FLAGS)
    return num_ranks


def configure_mesh(
    args: TrainingArguments, options: RankOptions, parts: ModelParts, recipe: Recipe
) -> MemoryEstimate | None:
    """Set `args.parallelism_config` unless the user has given one. On GPUs, return the estimate of a rank's memory."""
    given = _given_parallelism(args)
    if given and options.cp not in (None, given.cp_size):
        raise ValueError(f"`--cp` is {options.cp}, and the config's `cp_size` is {given.cp_size}. Keep one of them.")
    if given and options.tp not in (1, given.tp_size):
        raise ValueError(f"`--tp` is {options.tp}, and the config's `tp_size` is {given.tp_size}. Keep one of them.")
    cp = given.cp_size if given else options.cp
    splits = Splits(given.tp_size if given else options.tp, options.ep, options.sequence_parallel)
    num_ranks = _num_ranks()
    if num_ranks % (group_size := (cp or 1) * splits.tp):
        raise ValueError(_describe_unfilled(group_size, num_ranks, "the launcher's `num_processes`"))
    check_splits(parts, splits, num_ranks)
    estimate = None
    if args.device.type == "cuda":
        estimate = _fit_to_gpus(job_cluster(num_ranks, args.device), parts, recipe, cp, splits)
        cp = estimate.arrangement.cp
    if not given and num_ranks > 1:
        cp = cp or 1
        replicas = num_ranks // cp // splits.tp
        args.parallelism_config = ParallelismConfig(cp_size=cp, tp_size=splits.tp, dp_shard_size=replicas)
    return estimate


def engine_options(options: RankOptions) -> ContextParallelConfig:
    return ContextParallelConfig(
        fused_kernels=options.fused_kernels,
        share_prefixes=options.share_prefixes,
        ep_size=options.ep,
        sequence_parallel=options.sequence_parallel,
    )


def chosen_sizes(args: TrainingArguments, options: RankOptions) -> RankOptions:
    """Return the options with the sizes that the run has, after `configure_mesh`."""
    parallelism = _given_parallelism(args)
    cp, tp = (parallelism.cp_size, parallelism.tp_size) if parallelism else (1, 1)
    # On the CPU, one replica is the default, so another `--cp` needs no other flag.
    has_default_ranks = count_replicas(args) == 1 and args.use_cpu
    return replace(options, cp=cp, tp=tp, num_processes=None if has_default_ranks else args.world_size)


def count_replicas(args: TrainingArguments) -> int:
    """Return the number of replicas, after `configure_mesh`."""
    parallelism = _given_parallelism(args)
    return _num_ranks() // parallelism.non_data_parallel_size if parallelism else 1


def _describe_unfilled(group_size: int, num_ranks: int, ranks_setting: str) -> str:
    return f"Groups of {group_size} do not fill {num_ranks} ranks. Change `--cp`, `--tp` or {ranks_setting}."


def _num_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _given_parallelism(args: TrainingArguments) -> ParallelismConfig | None:
    """Return the mesh's sizes from the arguments, or else from Accelerate's launcher."""
    if args.parallelism_config:
        return as_parallelism_config(args.parallelism_config)
    return ParallelismConfig() if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG") else None


def _fit_to_gpus(cluster: Cluster, parts: ModelParts, recipe: Recipe, cp: int | None, splits: Splits) -> MemoryEstimate:
    """Return the memory of the best arrangement, or of the one with that `cp` if it is given."""
    allowed = [x for x in cluster.arrangements(parts, recipe, splits) if cp in (None, x.cp)]
    best, _ = cluster.best(allowed)
    if best:
        return MemoryEstimate(best)
    return MemoryEstimate(allowed[-1], cluster.remedy(parts, recipe, splits))  # it may be too high, so the run is tried
