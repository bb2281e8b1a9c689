"""Estimate each rank's memory for every split of the GPUs, and write the Accelerate config for the best."""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path

import yaml

from hf_cp_trainer.cli.flags import positive_int, silence_libraries
from hf_cp_trainer.integrations.accelerate.launch_config import accelerate_config
from hf_cp_trainer.layers.recurrent import scans_take_state
from hf_cp_trainer.layers.sharing import layer_that_cannot_share
from hf_cp_trainer.memory.splits import FITS, Cluster, Split
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.plan.branches import MIN_SAVED_FRACTION

FLAG_GROUPS: list[type] = []
HEADER = "# Written by `hf-cp-trainer plan`"
MODE_TITLES = {"kept": "attention kept", "recomputed": "attention recomputed", "offloaded": "activations offloaded"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--length", type=positive_int, required=True, help="Tokens in one replica's batch.")
    add("--gpus", type=positive_int, required=True, help="GPUs of the job, over all nodes.")
    add("--gpus-per-node", type=positive_int, default=8, help="GPUs on each node. Default: 8.")
    add("--gpu-memory", type=float, default=80, help="Memory of each GPU, in GiB. Default: 80.")
    add("--host-memory", type=float, default=2048, help="Memory of each node, in GiB. Default: 2048.")
    add("--lora", action="store_true", help="Plan for LoRA adapters instead of all the weights.")
    add("--media", type=float, default=0.9, help="The share of tokens that come from images. Default: 0.9.")
    add("--shared", type=float, default=0, help="The share of tokens that repeat a prefix, as `inspect` shows it.")
    add("--output", type=Path, help="The Accelerate config to write. Default: cpN_dpM.yaml.")
    add("--json", action="store_true", help="Print one JSON object.")


def run(flags: argparse.Namespace) -> int:
    """Print the estimates and write the config. Return 1 if no split fits."""
    silence_libraries()
    config = flags.model.config()
    if not (0 <= flags.media <= 1 and flags.gpu_memory > 0):
        raise ValueError("Give `--media` between 0 and 1, and a positive `--gpu-memory`.")
    if not 0 <= flags.shared < 1:
        raise ValueError(f"`--shared` is {flags.shared:g}. Give at least 0, and less than 1.")
    if flags.gpus > flags.gpus_per_node and flags.gpus % flags.gpus_per_node:
        raise ValueError(f"{flags.gpus} GPUs do not fill nodes of {flags.gpus_per_node}. Set `--gpus-per-node`.")
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Train it with `transformers.Trainer`.")
    parts = ModelParts.of(skeleton(config))
    check_model(parts)
    cluster = Cluster(flags.gpus, flags.gpus_per_node, flags.gpu_memory, flags.host_memory)
    tokens = _computed_tokens(parts, flags.length, flags.shared)
    splits = cluster.splits(parts, tokens, flags.lora, flags.media)
    best, mode = cluster.best(splits)

    if best is None:
        choice = None
        advice = [
            f"Nothing fits in {FITS:.0%} of {flags.gpu_memory:g} GiB, and of {flags.host_memory:g} GiB on the host.",
            "Use more GPUs, shorter sequences or `--lora`.",
        ]
    else:
        file = _write_config(flags, best, config.model_type)
        choice = {"cp": best.cp, "dp": best.dp, "mode": mode, "config": str(file)}
        advice = _describe_best(best, mode, file, flags.model.name)
    if flags.json:
        print(json.dumps({"tokens": tokens, "splits": [asdict(split) for split in splits], "best": choice}))
    else:
        if flags.shared and tokens == flags.length:
            print("`--shared` saves no memory here: it is under a tenth, or this model cannot share its prefixes.")
        _print_table(splits, tokens)
        print("\n".join(advice))
    return 1 if best is None else 0


def _computed_tokens(parts: ModelParts, length: int, shared: float) -> int:
    """Return the tokens of a batch that the layers run, which are fewer if it runs as a prefix tree."""
    is_tree = shared >= MIN_SAVED_FRACTION and layer_that_cannot_share(parts) is None and scans_take_state(parts)
    return math.ceil(length * (1 - shared)) if is_tree else length


def _write_config(flags: argparse.Namespace, split: Split, model_type: str) -> Path:
    """Write the Accelerate config for a split, and return its path. Only a file of this command is written over."""
    file = flags.output or Path(f"cp{split.cp}_dp{split.dp}.yaml")
    if file.exists() and not file.read_bytes().startswith(HEADER.encode()):
        raise ValueError(f"{file} exists, and this command did not write it. Choose another `--output`.")
    text = yaml.safe_dump(accelerate_config(flags.gpus, flags.gpus_per_node, split.cp, "bf16"), sort_keys=False)
    file.write_text(f"{HEADER} for {flags.length} tokens of {model_type}.\n{text}")
    return file


def _print_table(splits: list[Split], length: int) -> None:
    print(f"Estimated peak GiB on each rank, for {length:,} tokens with bf16, AdamW and activation checkpointing:")
    titles = ["by default", *MODE_TITLES.values(), "then on a node's host"]
    print("   cp   dp" + "".join(f"{title:>23}" for title in titles))
    for split in splits:
        columns = [*split.gib.values(), split.host_gib]
        print(f"{split.cp:5}{split.dp:5}" + "".join(f"{gib:23.1f}" for gib in columns))


def _describe_best(best: Split, mode: str, file: Path, model_name: str) -> list[str]:
    """Return the lines that name the best split, and say how to launch it."""
    command = f"accelerate launch --config_file {file} train.py --bf16 --activation_checkpointing"
    if mode == "offloaded":
        command += """ --activation_checkpointing_kwargs '{"offload": true}'"""
    summary = f"cp={best.cp}, dp={best.dp}, {MODE_TITLES[mode]}, about {best.gib[mode]:.1f} GiB"
    return [
        f"Best: {summary}. Wrote {file}. Launch with:",
        f"  {command}",
        f"This says nothing of whether the model is supported. For that: hf-cp-trainer verify {model_name}",
    ]
