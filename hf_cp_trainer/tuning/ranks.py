"""How many ranks a run has, and how they are divided into CP groups."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from accelerate import ParallelismConfig
from accelerate.utils import check_cuda_p2p_ib_support, parse_flag_from_env
from transformers import TrainingArguments

from hf_cp_trainer.integrations.accelerate.launch import as_parallelism_config
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.run import RankOptions
from hf_cp_trainer.tuning.hardware import job_cluster


@dataclass(frozen=True)
class MemoryEstimate:
    """A rank's peak memory: what the job needs, and what it takes if the GPU has room."""

    needed_gib: float
    default_gib: float

    def describe(self) -> str:
        return f"about {self.needed_gib} GiB on each rank, and up to {self.default_gib} where that is faster"


@dataclass(frozen=True)
class LongestBatch:
    """The largest batch of a run: its number of tokens, and the share of them that come from media."""

    tokens: int
    media_share: float


def nccl_environment(num_gpus: int) -> dict[str, str]:
    """Return the variables that Accelerate demands on RTX 40 cards with old drivers. Its own launcher sets them."""
    if num_gpus and not check_cuda_p2p_ib_support():
        return {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    return {}


def count_ranks(options: RankOptions, parallelism_config: Mapping[str, object] | None, num_gpus: int) -> int:
    """Return how many ranks to start. `num_gpus` is 0 for a run on the CPU."""
    parallelism = as_parallelism_config(parallelism_config)
    group_size = options.cp or (parallelism.total_size if parallelism else 1)
    num_ranks = options.num_processes or num_gpus or group_size
    needed = max(num_ranks, group_size)
    if 0 < num_gpus < needed:
        raise ValueError(f"The run needs {needed} GPUs, and sees {num_gpus}. Ask for fewer, or give `--use_cpu`.")
    if num_ranks % group_size:
        raise ValueError(f"Groups of {group_size} do not fill {num_ranks} ranks. Change `--cp` or `--num_processes`.")
    return num_ranks


def configure_mesh(
    args: TrainingArguments, options: RankOptions, parts: ModelParts, batch: LongestBatch, lora: bool
) -> MemoryEstimate | None:
    """Set `args.parallelism_config` unless the user has given one. On GPUs, return the estimate of a rank's memory."""
    given = _given_parallelism(args)
    if given and options.cp not in (None, given.cp_size):
        raise ValueError(f"`--cp` is {options.cp}, and the config's `cp_size` is {given.cp_size}. Keep one of them.")
    cp = given.cp_size if given else options.cp
    num_ranks = _num_ranks()
    if cp and num_ranks % cp:
        raise ValueError(
            f"Groups of {cp} do not fill {num_ranks} ranks. Change `--cp`, or the launcher's `num_processes`."
        )
    estimate = None
    if args.device.type == "cuda":
        cp, estimate = _fit_to_gpus(args, parts, batch, lora, cp)
    if not given and num_ranks > 1:
        cp = cp or 1
        args.parallelism_config = ParallelismConfig(cp_size=cp, dp_shard_size=num_ranks // cp)
    return estimate


def count_replicas(args: TrainingArguments) -> int:
    """Return the number of replicas, after `configure_mesh`."""
    parallelism = _given_parallelism(args)
    return _num_ranks() // parallelism.non_data_parallel_size if parallelism else 1


def _num_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _given_parallelism(args: TrainingArguments) -> ParallelismConfig | None:
    """Return the mesh's sizes from the arguments, or else from Accelerate's launcher."""
    if args.parallelism_config:
        return as_parallelism_config(args.parallelism_config)
    return ParallelismConfig() if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG") else None


def _fit_to_gpus(
    args: TrainingArguments, parts: ModelParts, batch: LongestBatch, lora: bool, cp: int | None
) -> tuple[int, MemoryEstimate]:
    """Return the best CP size, or `cp` if given, with its memory. Turn on offloading in `args` if nothing else fits."""
    cluster = job_cluster(_num_ranks(), args.device)
    splits = [split for split in cluster.splits(parts, batch.tokens, lora, batch.media_share) if cp in (None, split.cp)]
    best, mode = cluster.best(splits)
    split = best or splits[-1]  # the estimate may be too high, so the run is tried
    if mode == "offloaded" and args.activation_checkpointing:
        args.activation_checkpointing_kwargs = {"offload": True} | (args.activation_checkpointing_kwargs or {})
        return split.cp, MemoryEstimate(split.gib["offloaded"], split.gib["offloaded"])
    return split.cp, MemoryEstimate(split.gib["recomputed"], split.gib["default"])
