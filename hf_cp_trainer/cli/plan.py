"""Estimate each rank's memory for every split of the GPUs, and write the Accelerate config for the best."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import yaml

from hf_cp_trainer.cli.flags import silence_libraries
from hf_cp_trainer.integrations.accelerate.launch_config import accelerate_config
from hf_cp_trainer.memory.splits import FITS, Cluster
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model

HEADER = "# Written by `hf-cp-trainer plan`"
TITLES = {"kept": "attention kept", "recomputed": "attention recomputed", "offloaded": "activations offloaded"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", action="store_true", help="train LoRA adapters instead of all the weights")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--length", type="positive", required=True, help="tokens in one replica's batch")
    parser.add_argument("--gpus", type="positive", required=True)
    parser.add_argument("--gpu-memory", type=float, default=80, help="GiB on each GPU (default: 80)")
    parser.add_argument("--host-memory", type=float, default=2048, help="GiB on each node (default: 2048)")
    parser.add_argument("--gpus-per-node", type="positive", default=8, help="(default: 8)")
    parser.add_argument("--media", type=float, default=0.9, help="the share of tokens from images (default: 0.9)")
    parser.add_argument("--output", type=Path, help="the config to write (default: cpN_dpM.yaml)")


def run(args: argparse.Namespace) -> int:
    silence_libraries()
    config = args.model.config()
    if not (0 <= args.media <= 1 and args.gpu_memory > 0):
        raise ValueError("Give `--media` between 0 and 1, and a positive `--gpu-memory`.")
    if args.gpus > args.gpus_per_node and args.gpus % args.gpus_per_node:
        raise ValueError(f"{args.gpus} GPUs do not fill nodes of {args.gpus_per_node}. Set `--gpus-per-node`.")
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Train it with `transformers.Trainer`.")
    parts = ModelParts.of(skeleton(config))
    check_model(parts)
    cluster = Cluster(args.gpus, args.gpus_per_node, args.gpu_memory, args.host_memory)
    best, mode = cluster.best(splits := cluster.splits(parts, args.length, args.lora, args.media))
    file = best and (args.output or Path(f"cp{best.cp}_dp{best.dp}.yaml"))
    if best and file:
        if file.exists() and not file.read_bytes().startswith(HEADER.encode()):
            raise ValueError(f"{file} exists, and this command did not write it. Choose another `--output`.")
        text = yaml.safe_dump(accelerate_config(args.gpus, args.gpus_per_node, best.cp, "bf16"), sort_keys=False)
        file.write_text(f"{HEADER} for {args.length} tokens of {config.model_type}.\n{text}")
    if args.json:
        chosen = best and {"cp": best.cp, "dp": best.dp, "mode": mode, "config": str(file)}
        print(json.dumps({"splits": [asdict(split) for split in splits], "best": chosen}))
        return int(best is None)
    print(f"Estimated peak GiB on each rank, for {args.length:,} tokens with bf16, AdamW and activation checkpointing:")
    print("   cp   dp" + "".join(f"{title:>23}" for title in ("by default", *TITLES.values(), "then on a node's host")))
    for split in splits:
        print(f"{split.cp:5}{split.dp:5}" + "".join(f"{gib:23.1f}" for gib in (*split.gib.values(), split.host_gib)))
    if best is None:
        print(f"Nothing fits in {FITS:.0%} of {args.gpu_memory:g} GiB, and of {args.host_memory:g} GiB on the host.")
        print("Use more GPUs, shorter rows or `--lora`.")
        return 1
    offload = """ --activation_checkpointing_kwargs '{"offload": true}'""" * (mode == "offloaded")
    print(
        f"Best: cp={best.cp}, dp={best.dp}, {TITLES[mode]}, about {best.gib[mode]:.1f} GiB. Wrote {file}. Launch with:"
    )
    print(f"  accelerate launch --config_file {file} train.py --bf16 --activation_checkpointing{offload}")
    print(f"This says nothing of whether the model is supported. For that: hf-cp-trainer verify {args.model.name}")
    return 0
