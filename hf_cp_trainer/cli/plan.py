"""Estimate each rank's memory for every split of the GPUs, and write the Accelerate config for the best."""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from .. import guard
from ..anatomy import Anatomy
from ..config import ContextParallelConfig
from ..memory import count_parameters, layer_values
from ..proof.shrink import skeleton

GIB = 2**30
FITS = 0.9  # of a GPU's memory; the rest is for the CUDA context, communication and fragmentation
HEADER = "# Written by `hf-cp-trainer plan`"
# From the fastest to the smallest.
MODES = {"kept": "attention kept", "recomputed": "attention recomputed", "offloaded": "activations offloaded"}


@dataclass(frozen=True)
class Split:
    cp: int
    dp: int
    gib: dict[str, float]  # for each mode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--length", type="positive", required=True, help="tokens in one replica's batch")
    parser.add_argument("--gpus", type="positive", required=True)
    parser.add_argument("--gpu-memory", type=float, default=80, help="GiB on each GPU (default: 80)")
    parser.add_argument("--gpus-per-node", type="positive", default=8, help="(default: 8)")
    parser.add_argument("--media", type=float, default=0.9, help="the share of tokens from images (default: 0.9)")
    parser.add_argument("--output", type=Path, help="the config to write (default: cpN_dpM.yaml)")


def estimate(anatomy: Anatomy, length: int, cp: int, gpus: int, lora: bool, media: float) -> dict[str, float]:
    """Peak GiB in each mode, for bf16, AdamW and activation checkpointing, with the weights sharded over all GPUs."""
    config, options, layers = anatomy.config, ContextParallelConfig(), list(anatomy.layers.children())
    tokens, total, head = -(-length // cp), count_parameters(anatomy.model), count_parameters(anatomy.head)
    towers = sum(map(count_parameters, anatomy.towers().values()))
    learning = not lora

    # Bytes. A trained weight has an fp32 copy and two moments, and in the end an fp32 gradient.
    state, gradients = (12 if learning else 2) * total / gpus, 4 * learning * total / gpus
    gathered = 2 * (head + (towers and towers + count_parameters(anatomy.embedding))) * (gpus > 1 or learning)
    loss = 2 * head * (1 + 2 * learning) + 2 * options.loss_chunk_tokens * config.vocab_size
    layer = 2 * layer_values(config, tokens, options) + 2 * (2 + 2 * learning) * max(map(count_parameters, layers))
    inputs = 2 * tokens * config.hidden_size * len(layers)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
    attending = sum((kind.endswith("attention") and "linear" not in kind) or "hybrid" in kind for kind in kinds)
    heads = getattr(config, "num_attention_heads", None) or 0
    kept = 2 * tokens * attending * heads * (getattr(config, "head_dim", None) or config.hidden_size // max(1, heads))
    tower, whole_rows = _media_bytes(anatomy, media * length, cp)

    def peak(saved: float) -> float:
        start_of_backward = saved + tower + max(loss, layer)
        return (state + gathered + max(start_of_backward, tower + whole_rows, gradients + gathered + layer)) / GIB

    return dict(zip(MODES, (round(peak(saved), 1) for saved in (inputs + kept, inputs, 0)), strict=True))


def _media_bytes(anatomy: Anatomy, tokens: float, cp: int) -> tuple[float, float]:
    """What the vision tower keeps for backward, and the whole rows that exist before the cut."""
    outer = anatomy.outer.config
    if (vision := getattr(outer, "vision_config", None)) is None:
        return 0, 0

    def first(owner: Any, *names: str) -> Any:
        return next((value for name in names if isinstance(value := getattr(owner, name, None), int | float)), None)

    side = first(vision, "spatial_merge_size", "pooling_kernel_size") or first(
        outer, "scale_factor", "spatial_merge_size"
    )
    patch, per_image = first(vision, "patch_size") or 16, first(outer, "mm_tokens_per_image", "image_seq_length")
    if side is None and per_image and (pixels := first(vision, "image_size")):
        side = pixels / patch / per_image**0.5
    patches = tokens * (side or 1 / (first(outer, "downsample_ratio") or 1)) ** 2
    width, depth = first(vision, "embed_dim", "hidden_size") or 1024, first(vision, "depth", "num_hidden_layers") or 24
    streams = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
    pixel_bytes = 2 * patches * 3 * patch**2 * (first(vision, "temporal_patch_size") or 1)
    own = patches / (cp if "get_image_features" in anatomy.family.towers else 1)
    return pixel_bytes + 2 * own * width * (depth + 3 * streams), 2 * tokens * anatomy.config.hidden_size * (
        4 + streams
    )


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
    anatomy = Anatomy.of(skeleton(config))
    guard.check_model(anatomy)
    splits = [
        Split(cp, args.gpus // cp, estimate(anatomy, args.length, cp, args.gpus, args.lora, args.media))
        for cp in range(1, args.gpus + 1)
        if args.gpus % cp == 0
    ]
    fitting = ((split, mode) for mode in MODES for split in splits if split.gib[mode] <= FITS * args.gpu_memory)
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
    print("   cp   dp" + "".join(f"{title:>23}" for title in MODES.values()))
    for split in splits:
        print(f"{split.cp:5}{split.dp:5}" + "".join(f"{gib:23.1f}" for gib in split.gib.values()))
    if best is None:
        print(f"Nothing fits in {FITS:.0%} of {args.gpu_memory:g} GiB. Use more GPUs, shorter rows or `--lora`.")
        return 1
    offload = """ --activation_checkpointing_kwargs '{"offload": true}'""" * (mode == "offloaded")
    print(
        f"Best: cp={best.cp}, dp={best.dp}, {MODES[mode]}, about {best.gib[mode]:.1f} GiB. Wrote {file}. Launch with:"
    )
    print(f"  accelerate launch --config_file {file} train.py --bf16 --activation_checkpointing{offload}")
    print(f"This says nothing of whether the model is supported. For that: hf-cp-trainer verify {args.model}")
    return 0
