"""Checking how the job was launched, and filling in what context parallelism implies."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import psutil
import torch
import yaml
from accelerate import ParallelismConfig
from accelerate.utils import FullyShardedDataParallelPlugin, TorchContextParallelConfig, parse_flag_from_env
from transformers import PreTrainedModel, TrainingArguments
from transformers.distributed import DistributedConfig

from hf_cp_trainer.compat.accelerate import set_sizes
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.mesh import SPLIT_FIELDS, Splits
from hf_cp_trainer.errors import UnsupportedError

CP_OPTION = "parallelism_config_cp_size"


def check_backend(deepspeed: bool, fsdp_version: int | str | None) -> None:
    """Refuse DeepSpeed and FSDP1, whether the script asks for them, by these arguments, or the launcher does."""
    if deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        raise UnsupportedError("Context parallelism does not work with DeepSpeed. Remove its config, and use FSDP2.")
    if not fsdp_version and parse_flag_from_env("ACCELERATE_USE_FSDP"):
        fsdp_version = os.environ.get("FSDP_VERSION")
    if str(fsdp_version) == "1":
        raise UnsupportedError("Context parallelism needs FSDP2, and this job uses FSDP1. Set `fsdp_version: 2`.")


def is_launched_on_cpu(device: torch.device, world_size: int) -> bool:
    """Whether several CPU ranks were launched, but without `use_cpu`, so that Accelerate took each for a job."""
    return world_size == 1 and device.type == "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1


def as_parallelism_config(given: ParallelismConfig | Mapping | None) -> ParallelismConfig | None:
    """Convert the dict that a YAML or JSON file gives. Its keys may be spelled as in Accelerate's launch config."""
    if not isinstance(given, Mapping):
        return given
    sizes = {key.removeprefix("parallelism_config_"): value for key, value in given.items()}
    if strategy := sizes.pop("cp_comm_strategy", None):
        sizes["cp_handler"] = TorchContextParallelConfig(strategy)
    try:
        return ParallelismConfig(**sizes)
    except TypeError as error:
        raise ValueError(f"`parallelism_config` is {given}. Give integer sizes such as `cp_size`: {error}") from error


@dataclass(frozen=True)
class JobSizes:
    """The sizes of a job's axes.

    Args:
        parallelism: Accelerate's, or `None` if the job needs no mesh. Accelerate deals out the batches and has no part
            in tensor parallelism, so its `cp_size` counts the TP ranks too.
        splits: How the layers' weights are split.
    """

    parallelism: ParallelismConfig | None
    splits: Splits


def job_sizes(
    parallelism: ParallelismConfig | None,
    config: ContextParallelConfig,
    world_size: int,
    loaded: DistributedConfig | None,
) -> JobSizes:
    """Return the sizes of the job's mesh. Raise if the job cannot work.

    Args:
        parallelism: What the script asks for. Without it, the launcher's config is used.
        config: It has `ep_size` and `sequence_parallel`.
        world_size: The number of ranks. Those that no axis takes become replicas.
        loaded: From `sharding_at_load`.
    """
    if parallelism is None and parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        parallelism = ParallelismConfig()
    if parallelism is None or parallelism.cp_size == 1:
        _check_cp_size_not_dropped()
    parallelism = parallelism or ParallelismConfig(
        dp_replicate_size=1, dp_shard_size=1, cp_size=1, tp_size=1, sp_size=1
    )
    if parallelism.sp_size > 1:
        raise UnsupportedError(f"`sp_size={parallelism.sp_size}` is DeepSpeed's sequence parallelism. Use `cp_size`.")
    splits = Splits(parallelism.tp_size, config.ep_size, config.sequence_parallel)
    if loaded:
        splits = _take_loaded_sizes(loaded, parallelism, splits)
    splits.check_sequence_parallel(SPLIT_FIELDS)
    if parallelism.total_size == 1 and splits.ep == 1:
        return JobSizes(None, splits)
    if parallelism.dp_shard_size == 1 and world_size % parallelism.total_size == 0:
        set_sizes(parallelism, dp_shard=world_size // parallelism.total_size)
    _check_sizes(parallelism, splits, world_size)
    return JobSizes(_with_tp_in_cp(parallelism), splits)


def _check_sizes(parallelism: ParallelismConfig, splits: Splits, world_size: int) -> None:
    if parallelism.total_size != world_size:
        sizes = f"cp_size={parallelism.cp_size}" + (f" and tp_size={splits.tp}" if splits.tp > 1 else "")
        group = "`cp_size` times `tp_size`" if splits.tp > 1 else "`cp_size`"
        raise UnsupportedError(
            f"The world size is {world_size}, but {sizes} with {parallelism.data_parallel_size} replica(s) needs "
            f"{parallelism.total_size} processes. {group} must divide the number of processes: set `num_processes` "
            "for `accelerate launch`, or change the sizes."
        )
    splits.check_ep(world_size // parallelism.dp_replicate_size, SPLIT_FIELDS)


def _with_tp_in_cp(parallelism: ParallelismConfig) -> ParallelismConfig:
    """Return the sizes with each TP group as a part of its CP group."""
    if parallelism.tp_size == 1:
        return parallelism
    return replace(parallelism, cp_size=parallelism.cp_size * parallelism.tp_size, tp_size=1, tp_handler=None)


def check_training_arguments(args: TrainingArguments, parallelism: ParallelismConfig | None) -> None:
    """Refuse the options of `Trainer` that cannot work with the job's mesh."""
    if args.n_gpu > 1:
        raise UnsupportedError(
            f"One process sees {args.n_gpu} GPUs, and `nn.DataParallel` is not supported. Start it with "
            "`accelerate launch`, or choose one GPU with `CUDA_VISIBLE_DEVICES=0`."
        )
    if parallelism and args.auto_find_batch_size:
        raise UnsupportedError(
            "`auto_find_batch_size` retries on one rank while the others wait. Turn it off; `hf-cp-trainer plan` "
            "estimates what fits."
        )
    if parallelism and parallelism.cp_size > 1 and args.train_sampling_strategy == "batch_rebalance":
        raise UnsupportedError(
            "`train_sampling_strategy='batch_rebalance'` gives the ranks of a CP group different examples. Use "
            "`group_by_length`, or pack the examples."
        )


class DefaultFsdpPlugin(FullyShardedDataParallelPlugin):
    """FSDP settings that the user has not chosen, so that the trainer may choose the kind of state dict."""


def job_fsdp_plugin(
    plugin: FullyShardedDataParallelPlugin | None, parallelism: ParallelismConfig | None
) -> FullyShardedDataParallelPlugin | None:
    """Return the job's FSDP settings. A mesh that comes with none gets FSDP2 around each decoder layer."""
    if plugin is None and parse_flag_from_env("ACCELERATE_USE_FSDP") and "FSDP_VERSION" in os.environ:
        plugin = FullyShardedDataParallelPlugin()
    if plugin is None and parallelism is not None and parallelism.dp_shard_cp_dim_names:
        plugin = DefaultFsdpPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            reshard_after_forward=True,
            state_dict_type="FULL_STATE_DICT",
        )
    return plugin


def sharding_at_load(model: PreTrainedModel) -> DistributedConfig | None:
    """Return the `DistributedConfig` by which `from_pretrained` sharded the model, if it did."""
    if getattr(model, "is_distributed_loading_by_transformers", False):
        return model.config.distributed_config
    return None


def _take_loaded_sizes(loaded: DistributedConfig, parallelism: ParallelismConfig, splits: Splits) -> Splits:
    """Set the sizes to those that the model was loaded with. The CP axis is taken out of its FSDP axis."""
    if loaded.pp_size > 1:
        raise UnsupportedError("Context parallelism does not work with pipeline parallelism. Remove `pp_size`.")
    if loaded.fsdp_size % parallelism.cp_size or parallelism.tp_size not in (1, loaded.tp_size):
        raise UnsupportedError(
            f"The model was loaded with fsdp_size={loaded.fsdp_size} and tp_size={loaded.tp_size}, and the job has "
            f"cp_size={parallelism.cp_size} and tp_size={parallelism.tp_size}. The CP ranks are a part of the FSDP "
            "ranks: make `fsdp_size` a multiple of `cp_size`, and the two `tp_size` equal."
        )
    shards = loaded.fsdp_size // parallelism.cp_size
    set_sizes(parallelism, tp=loaded.tp_size, dp_shard=shards, dp_replicate=loaded.dp_replicate_size)
    ep_size = splits.ep if splits.ep > 1 else loaded.ep_size
    return Splits(loaded.tp_size, ep_size, splits.sequence_parallel or loaded.enable_sequence_parallel)


def _check_cp_size_not_dropped() -> None:
    """Raise if the launcher was given a `cp_size`. This is for a job that has none."""
    given = [os.environ.get(CP_OPTION.upper()), _cp_size_of_parent_launcher()]
    cp_size = max((int(str(size)) for size in given if str(size).isdigit()), default=1)
    if cp_size > 1:
        raise UnsupportedError(
            f"The launch asks for cp_size={cp_size}, but it was dropped on the way, and the job has 1. Accelerate "
            f"passes it on only with `distributed_type: FSDP`, `fsdp_version: 2`, `use_cpu: false` and `{CP_OPTION}` "
            "under `parallelism_config` (or with `--use_parallelism_config`), and a `parallelism_config` in the "
            "script overrides it."
        )


def _cp_size_of_parent_launcher() -> int | str | None:
    """Return the `cp_size` in the command line or config file of a parent `accelerate launch`, if there is one."""
    try:
        parent = psutil.Process(os.getppid())
        words = [part for word in parent.cmdline() for part in word.split("=", 1)]
        is_launcher = any("accelerate" in word for word in words[:3]) and any("launch" in word for word in words[:4])
        if not is_launcher:
            return None
        options = {flag.lstrip("-").replace("-", "_"): value for flag, value in pairwise(words)}
        config = {}
        if "config_file" in options:
            config = yaml.safe_load(Path(parent.cwd(), options["config_file"]).read_text())
    except (psutil.Error, OSError, yaml.YAMLError):
        return None
    section = config.get("parallelism_config") or {}
    return options.get(CP_OPTION) or section.get(CP_OPTION) or section.get("cp_size")
