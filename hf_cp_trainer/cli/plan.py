"""Estimate each rank's memory for every split of the GPUs, and say how to launch the best."""

import argparse
import json
import math
import shlex
from dataclasses import asdict
from pathlib import Path

import yaml

from hf_cp_trainer.cli.notes import note, silence_libraries
from hf_cp_trainer.integrations.accelerate.launch_config import accelerate_config
from hf_cp_trainer.layers.recurrent import scans_take_state
from hf_cp_trainer.layers.sharing import layer_that_cannot_share
from hf_cp_trainer.memory.splits import FITS, Cluster, Split
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.options.reports import PlanOptions
from hf_cp_trainer.plan.branches import MIN_SAVED_FRACTION
from hf_cp_trainer.tuning.context import past_the_limit, suggested_scaling
from hf_cp_trainer.tuning.source import ModelSource

HEADER = "# Written by `hf-cp-trainer plan`"
MODE_TITLES = {"kept": "attention kept", "recomputed": "attention recomputed", "offloaded": "activations offloaded"}


def run(flags: argparse.Namespace) -> int:
    """Print the estimates and write the config. Return 1 if no split fits."""
    options = PlanOptions.from_flags(flags)
    silence_libraries()
    source = ModelSource.from_flags(flags)
    config = source.config()
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Train it with `transformers.Trainer`.")
    parts = ModelParts.of(skeleton(config))
    check_model(parts)
    if limit_note := past_the_limit(config, options.length):
        note(limit_note)
    cluster = Cluster(options.gpus, options.gpus_per_node, options.gpu_memory, options.host_memory)
    tokens = _computed_tokens(parts, options.length, options.shared)
    splits = cluster.splits(parts, tokens, options.lora or source.adapter is not None, options.media)
    best, mode = cluster.best(splits)

    if best is None:
        choice = None
        advice = [
            f"Nothing fits in {FITS:.0%} of {options.gpu_memory:g} GiB on a GPU and {options.host_memory:g} on a host.",
            "Use more GPUs, shorter sequences or `--lora`.",
        ]
    else:
        file = _write_config(options, best, config.model_type)
        scaling = (suggested_scaling(config) or "none") if limit_note else None
        command = _train_command(flags, options, best, file, scaling)
        choice = {"cp": best.cp, "dp": best.dp, "mode": mode, "config": str(file), "command": command}
        advice = _describe_best(best, mode, file, command, flags.model)
    if options.json:
        print(json.dumps({"tokens": tokens, "splits": [asdict(split) for split in splits], "best": choice}))
    else:
        if options.shared and tokens == options.length:
            print("`--shared` saves no memory here: it is under a tenth, or this model cannot share its prefixes.")
        _print_table(splits, tokens)
        print("\n".join(advice))
    return 1 if best is None else 0


def _computed_tokens(parts: ModelParts, length: int, shared: float) -> int:
    """Return the tokens of a batch that the layers run, which are fewer if it runs as a prefix tree."""
    is_tree = shared >= MIN_SAVED_FRACTION and layer_that_cannot_share(parts) is None and scans_take_state(parts)
    return math.ceil(length * (1 - shared)) if is_tree else length


def _write_config(options: PlanOptions, split: Split, model_type: str) -> Path:
    """Write the Accelerate config for a split, and return its path. Only a file of this command is written over."""
    file = Path(options.output or f"cp{split.cp}_dp{split.dp}.yaml")
    if file.exists() and not file.read_bytes().startswith(HEADER.encode()):
        raise ValueError(f"{file} exists, and this command did not write it. Choose another `--output`.")
    text = yaml.safe_dump(accelerate_config(options.gpus, options.gpus_per_node, split.cp, "bf16"), sort_keys=False)
    file.write_text(f"{HEADER} for {options.length} tokens of {model_type}.\n{text}")
    return file


def _print_table(splits: list[Split], length: int) -> None:
    print(f"Estimated peak GiB on each rank, for {length:,} tokens with bf16, AdamW and activation checkpointing:")
    titles = ["by default", *MODE_TITLES.values(), "then on a node's host"]
    print("   cp   dp" + "".join(f"{title:>23}" for title in titles))
    for split in splits:
        columns = [*split.gib.values(), split.host_gib]
        print(f"{split.cp:5}{split.dp:5}" + "".join(f"{gib:23.1f}" for gib in columns))


def _train_command(
    flags: argparse.Namespace, options: PlanOptions, best: Split, file: Path, scaling: str | None
) -> str:
    """Return the `train` command for a split. On several nodes, Accelerate's launcher starts it on each."""
    if options.gpus > options.gpus_per_node:
        launcher = ["accelerate", "launch", "--config_file", file, "-m", "hf_cp_trainer.cli"]
        ranks = []
    else:
        launcher = ["hf-cp-trainer"]
        ranks = ["--cp", best.cp, "--num_processes", options.gpus]
    words = [*launcher, "train", flags.model, "DATA", *ranks, "--max_length", options.length]
    if flags.lora_from:
        words += ["--lora_from", flags.lora_from]
    if options.lora:
        words.append("--lora")
    if scaling:
        words += ["--rope_scaling", scaling]
    if flags.trust_remote_code:
        words.append("--trust_remote_code")
    return shlex.join(map(str, words))


def _describe_best(best: Split, mode: str, file: Path, train_command: str, model_name: str) -> list[str]:
    """Return the lines that name the best split, and say how to launch it."""
    script = f"accelerate launch --config_file {shlex.quote(str(file))} train.py --bf16 --activation_checkpointing"
    if mode == "offloaded":
        script += """ --activation_checkpointing_kwargs '{"offload": true}'"""
    summary = f"cp={best.cp}, dp={best.dp}, {MODE_TITLES[mode]}, about {best.gib[mode]:.1f} GiB"
    verify = f"hf-cp-trainer verify {shlex.quote(model_name)}"
    return [
        f"Best: {summary}. Train with:",
        f"  {train_command}",
        f"Wrote {file}. It launches a script of your own:",
        f"  {script}",
        f"This says nothing of whether the model is supported. For that: {verify}",
    ]
