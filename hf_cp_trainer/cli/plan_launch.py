"""How to launch the job that `plan` has chosen: Accelerate's config, and the commands."""

import argparse
import shlex
from pathlib import Path

import yaml

from hf_cp_trainer.cli.plan_tables import MODE_TITLES, describe_splits
from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.integrations.accelerate.launch_config import accelerate_config
from hf_cp_trainer.memory.cluster import Arrangement
from hf_cp_trainer.memory.estimate import training_state_bytes
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.reports import PlanOptions

HEADER = "# Written by `hf-cp-trainer plan`"


def write_config(options: PlanOptions, best: Arrangement, parts: ModelParts) -> Path:
    """Write the Accelerate config for an arrangement, and return its path. It writes over only its own files."""
    tp_suffix = f"_tp{options.tp}" if options.tp > 1 else ""
    file = Path(options.output or f"cp{best.cp}_dp{best.dp}{tp_suffix}.yaml")
    if file.exists() and not file.read_bytes().startswith(HEADER.encode()):
        raise ValueError(f"{file} exists, and this command did not write it. Choose another `--output`.")
    is_large = not options.lora and training_state_bytes(parts.model) > Thresholds().full_checkpoint_bytes
    config = accelerate_config(options.gpus, options.gpus_per_node, best.cp, "bf16", options.tp, is_large)
    text = yaml.safe_dump(config, sort_keys=False)
    file.write_text(f"{HEADER} for {options.length} tokens of {parts.outer.config.model_type}.\n{text}")
    return file


def train_command(
    flags: argparse.Namespace, options: PlanOptions, best: Arrangement, splits: Splits, file: Path, scaling: str | None
) -> str:
    """Return the `train` command for an arrangement. On several nodes, Accelerate's launcher starts it on each."""
    if options.gpus > options.gpus_per_node:
        launcher = ["accelerate", "launch", "--config_file", file, "-m", "hf_cp_trainer.cli"]
        ranks = []
    else:
        launcher = ["hf-cp-trainer"]
        ranks = ["--cp", best.cp, "--num_processes", options.gpus]
    if splits.ep > 1:
        ranks += ["--ep", splits.ep]
    if splits.tp > 1:
        ranks += ["--tp", splits.tp]
    if splits.sequence_parallel:
        ranks.append("--sequence_parallel")
    words = [*launcher, "train", flags.model, "DATA", *ranks, "--max_length", options.length]
    if flags.lora_from:
        words += ["--lora_from", flags.lora_from]
    if options.lora:
        words.append("--lora")
    if options.load_in_4bit:
        words.append("--load_in_4bit")
    if scaling:
        words += ["--rope_scaling", scaling]
    if flags.trust_remote_code:
        words.append("--trust_remote_code")
    return shlex.join(map(str, words))


def describe_best(best: Arrangement, mode: str, splits: Splits, file: Path, command: str, model_name: str) -> list[str]:
    """Return the lines that name the best arrangement, and say how to launch it."""
    script = f"accelerate launch --config_file {shlex.quote(str(file))} train.py --bf16 --activation_checkpointing"
    sizes = ", ".join([f"cp={best.cp}", f"dp={best.dp}", *describe_splits(splits)])
    summary = f"{sizes}, {MODE_TITLES[mode]}, about {best.gib[mode]:.1f} GiB"
    if best.offloaded_layers:
        summary = (
            f"{sizes}, the inputs of {best.offloaded_layers} layers offloaded, about {best.gib['default']:.1f} GiB"
        )
    verify = f"hf-cp-trainer verify {shlex.quote(model_name)}"
    return [
        f"Best: {summary}. Train with:",
        f"  {command}",
        f"Wrote {file}. It launches a script of your own:",
        f"  {script}",
        *_script_settings(splits),
        f"This says nothing of whether the model is supported. For that: {verify}",
    ]


def _script_settings(splits: Splits) -> list[str]:
    """Return the line that says what a script must set because Accelerate's config cannot hold it, if anything."""
    fields = [f"ep_size={splits.ep}"] if splits.ep > 1 else []
    if splits.sequence_parallel:
        fields.append("sequence_parallel=True")
    return [f"That script must also set `ContextParallelConfig({', '.join(fields)})`."] if fields else []
