"""Estimate each rank's memory for every split of the GPUs, and write the Accelerate config for the best."""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from hf_cp_trainer.memory.estimate import offloaded_bytes, peak_bytes
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.verification.shrink import skeleton

GIB = 2**30
FITS = 0.9  # of a GPU's memory; the rest is for the CUDA context, communication and fragmentation
CONTEXT_GIB = 2  # of a GPU's nominal memory, which no tensor can have
HEADER = "# Written by `hf-cp-trainer plan`"
# From the fastest to the smallest.
MODES = {"kept": "attention kept", "recomputed": "attention recomputed", "offloaded": "activations offloaded"}


@dataclass(frozen=True)
class Split:
    cp: int
    dp: int
    gib: dict[str, float]  # for each mode, and by default
    host_gib: float  # that a node pins if activations are offloaded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--length", type="positive", required=True, help="tokens in one replica's batch")
    parser.add_argument("--gpus", type="positive", required=True)
    parser.add_argument("--gpu-memory", type=float, default=80, help="GiB on each GPU (default: 80)")
    parser.add_argument("--host-memory", type=float, default=2048, help="GiB on each node (default: 2048)")
    parser.add_argument("--gpus-per-node", type="positive", default=8, help="(default: 8)")
    parser.add_argument("--media", type=float, default=0.9, help="the share of tokens from images (default: 0.9)")
    parser.add_argument("--output", type=Path, help="the config to write (default: cpN_dpM.yaml)")


def _estimate(parts: ModelParts, cp: int, args: argparse.Namespace) -> Split:
    peaks = peak_bytes(parts, args.length, cp, args.gpus, args.lora, args.media, (args.gpu_memory - CONTEXT_GIB) * GIB)
    host = offloaded_bytes(parts, args.length, cp) * min(args.gpus, args.gpus_per_node)
    return Split(
        cp, args.gpus // cp, {mode: round(peak / GIB, 1) for mode, peak in peaks.items()}, round(host / GIB, 1)
    )


def _fits(split: Split, mode: str, args: argparse.Namespace) -> bool:
    host_has_room = mode != "offloaded" or split.host_gib <= FITS * args.host_memory
    return host_has_room and split.gib[mode] <= FITS * args.gpu_memory


def accelerate_config(split: Split, gpus_per_node: int) -> dict[str, Any]:
    gpus = split.cp * split.dp
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP" if gpus > 1 else "NO"}
    config |= {"mixed_precision": "bf16", "dynamo_backend": "no"}
    sizes: dict[str, Any] = {"num_machines": -(-gpus // gpus_per_node), "num_processes": gpus}
    if gpus > 1:
        sizes["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_cpu_ram_efficient_loading": False,
            "fsdp_state_dict_type": "FULL_STATE_DICT",
        }
        axes = {"cp_size": split.cp, "dp_shard_size": split.dp, "cp_comm_strategy": "alltoall"}
        sizes["parallelism_config"] = {f"parallelism_config_{name}": value for name, value in axes.items()}
    return config | sizes


def run(config: Any, args: argparse.Namespace) -> int:
    if not (0 <= args.media <= 1 and args.gpu_memory > 0):
        raise ValueError("Give `--media` between 0 and 1, and a positive `--gpu-memory`.")
    if args.gpus > args.gpus_per_node and args.gpus % args.gpus_per_node:
        raise ValueError(f"{args.gpus} GPUs do not fill nodes of {args.gpus_per_node}. Set `--gpus-per-node`.")
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Train it with `transformers.Trainer`.")
    parts = ModelParts.of(skeleton(config))
    check_model(parts)
    splits = [_estimate(parts, cp, args) for cp in range(1, args.gpus + 1) if args.gpus % cp == 0]
    fitting = ((split, mode) for mode in MODES for split in splits if _fits(split, mode, args))
    best, mode = next(fitting, (None, ""))  # the least cp sends the least
    file = best and (args.output or Path(f"cp{best.cp}_dp{best.dp}.yaml"))
    if best and file:
        if file.exists() and not file.read_bytes().startswith(HEADER.encode()):
            raise ValueError(f"{file} exists, and this command did not write it. Choose another `--output`.")
        text = yaml.safe_dump(accelerate_config(best, args.gpus_per_node), sort_keys=False)
        file.write_text(f"{HEADER} for {args.length} tokens of {config.model_type}.\n{text}")
    if args.json:
        chosen = best and {"cp": best.cp, "dp": best.dp, "mode": mode, "config": str(file)}
        print(json.dumps({"splits": [asdict(split) for split in splits], "best": chosen}))
        return int(best is None)
    print(f"Estimated peak GiB on each rank, for {args.length:,} tokens with bf16, AdamW and activation checkpointing:")
    print("   cp   dp" + "".join(f"{title:>23}" for title in ("by default", *MODES.values(), "then on a node's host")))
    for split in splits:
        print(f"{split.cp:5}{split.dp:5}" + "".join(f"{gib:23.1f}" for gib in (*split.gib.values(), split.host_gib)))
    if best is None:
        print(f"Nothing fits in {FITS:.0%} of {args.gpu_memory:g} GiB, and of {args.host_memory:g} GiB on the host.")
        print("Use more GPUs, shorter rows or `--lora`.")
        return 1
    offload = """ --activation_checkpointing_kwargs '{"offload": true}'""" * (mode == "offloaded")
    print(
        f"Best: cp={best.cp}, dp={best.dp}, {MODES[mode]}, about {best.gib[mode]:.1f} GiB. Wrote {file}. Launch with:"
    )
    print(f"  accelerate launch --config_file {file} train.py --bf16 --activation_checkpointing{offload}")
    print(f"This says nothing of whether the model is supported. For that: hf-cp-trainer verify {args.model}")
    return 0
