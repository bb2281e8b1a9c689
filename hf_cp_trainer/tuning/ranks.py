"""How many ranks a run has, and how they are split."""

import os
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import parse_flag_from_env

from hf_cp_trainer.integrations.accelerate.launch import as_parallelism_config
from hf_cp_trainer.memory.splits import GIB, Cluster
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning.options import RunOptions


@dataclass(frozen=True)
class Expected:
    """A rank's peak in GiB: what the job needs, and what it takes if the GPU has room."""

    least: float
    default: float


def ranks_to_start(options: RunOptions, parallelism: Any, gpus: int) -> int:
    """`gpus` is 0 for a run on the CPU."""
    given = as_parallelism_config(parallelism)
    group = options.cp or (given.total_size if given else 1)
    ranks = options.num_processes or gpus or group
    if 0 < gpus < max(ranks, group):
        raise ValueError(
            f"The run needs {max(ranks, group)} GPUs, and sees {gpus}. Ask for fewer, or give `--use_cpu`."
        )
    if ranks % group:
        raise ValueError(f"Groups of {group} do not fill {ranks} ranks. Change `--cp` or `--num_processes`.")
    return ranks


def split_ranks(
    args: transformers.TrainingArguments, options: RunOptions, parts: ModelParts, length: int, media: float
) -> Expected | None:
    """Set the mesh in `args`, and offloading if nothing less fits. `length` is the most tokens in a batch."""
    given = as_parallelism_config(args.parallelism_config)
    given = given or (ParallelismConfig() if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG") else None)
    if given and options.cp not in (None, given.cp_size):
        raise ValueError(f"`--cp` is {options.cp}, and the config's `cp_size` is {given.cp_size}. Keep one of them.")
    cp, ranks, expected = given.cp_size if given else options.cp, int(os.environ.get("WORLD_SIZE", 1)), None
    if ranks % (cp or 1):
        raise ValueError(f"Groups of {cp} do not fill {ranks} ranks. Change `--cp`, or the launcher's `num_processes`.")
    if args.device.type == "cuda":
        memory = torch.cuda.get_device_properties(args.device).total_memory / GIB, psutil.virtual_memory().total / GIB
        cluster = Cluster(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), *memory)
        splits = [split for split in cluster.splits(parts, length, bool(options.lora), media) if cp in (None, split.cp)]
        best, mode = cluster.best(splits)
        split = best or splits[-1]  # the estimate may be too high, so the run is tried
        if offloads := (mode == "offloaded" and args.activation_checkpointing):
            args.activation_checkpointing_kwargs = {"offload": True} | (args.activation_checkpointing_kwargs or {})
        cp, least = split.cp, split.gib["offloaded" if offloads else "recomputed"]
        expected = Expected(least, least if offloads else split.gib["default"])
    if not given and ranks > 1:
        args.parallelism_config = ParallelismConfig(cp_size=cp or 1, dp_shard_size=ranks // (cp or 1))
    return expected
