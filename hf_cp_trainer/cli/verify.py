"""Compare the loss and every gradient on several ranks with those of one process."""

import argparse
import json
import os
from dataclasses import asdict

from transformers import PreTrainedConfig

from hf_cp_trainer.cli.flags import positive_int, silence_libraries
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.verification.from_config import verify_config
from hf_cp_trainer.verification.on_gpus import check_node

FLAG_GROUPS: list[type] = []
EXIT_STATUS = {"exact": 0, "wrong": 1, "refused": 3, "not checkable": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cp", type=positive_int, help="Ranks that split each sequence. Default: 2, or with --gpu all the GPUs.")
    add("--dp", type=positive_int, default=1, help="Data-parallel replicas. Default: 1.")
    add("--lora", action="store_true", help="Train LoRA adapters instead of all the weights.")
    add("--packed", action="store_true", help="Pack the batch into one sequence.")
    add("--prefixes", action="store_true", help="Give the examples common prefixes, which are computed once.")
    add("--weights", action="store_true", help="Use the real checkpoint instead of a small random model.")
    add(
        "--no_fused_kernels",
        "--no-fused-kernels",
        dest="fused_kernels",
        action="store_false",
        help="Run the layers' own code instead of their fused forms, to find the cause of a wrong result.",
    )
    add("--gpu", action="store_true", help="Check this node's GPUs and kernels in bf16, and time them.")
    add("--json", action="store_true", help="Print one JSON object.")


def run(flags: argparse.Namespace) -> int:
    """Print the report, and return its verdict's exit status."""
    silence_libraries()
    config = flags.model.config()
    verdict = _verify_on_gpus(config, flags) if flags.gpu else _verify_on_cpu(config, flags)
    return EXIT_STATUS[verdict]


def _verify_on_cpu(config: PreTrainedConfig, flags: argparse.Namespace) -> str:
    """Compare one step in fp32, print the report, and return its verdict."""
    cp = flags.cp or 2
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    (report,), media = verify_config(
        config,
        checkpoint=flags.model if flags.weights else None,
        lora=flags.lora,
        packed=(flags.packed,),
        prefixes=flags.prefixes,
        cp=cp,
        dp=flags.dp,
        cp_config=ContextParallelConfig(fused_kernels=flags.fused_kernels),
    )
    if flags.json:
        job = {"model": flags.model.name, "model_type": config.model_type, "cp": cp, "dp": flags.dp, "media": media}
        print(json.dumps(job | asdict(report)))
        return report.verdict
    weights = "the real weights" if flags.weights else "a small random model"
    inputs = ", ".join(["text", *media])
    print(f"{flags.model.name} ({config.model_type}): {weights}, cp={cp}, dp={flags.dp}, {inputs}")
    has_towers = "vision_config" in config.sub_configs or "audio_config" in config.sub_configs
    if has_towers and not media:
        print("The layout of its media is not known. To check those too, give `verify` a batch in Python.")
    if flags.prefixes and report and not report.saved_fraction:
        print("This model cannot share prefixes, so each sequence ran in full.")
    print(report)
    return report.verdict


def _verify_on_gpus(config: PreTrainedConfig, flags: argparse.Namespace) -> str:
    """Check and time each attention strategy in bf16, print the report, and return its verdict."""
    if flags.weights or flags.packed or flags.prefixes or flags.dp > 1 or not flags.fused_kernels:
        raise ValueError(
            "`--gpu` checks one CP group on a small random model. Leave `--weights`, `--packed`, `--prefixes`, "
            "`--dp` and `--no_fused_kernels` out."
        )
    report = check_node(config, flags.cp, flags.lora)
    print(json.dumps(asdict(report)) if flags.json else report)
    return report.verdict
