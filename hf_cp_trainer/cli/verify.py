"""Compare the loss and every gradient on several ranks with those of one process."""

import argparse
import dataclasses
import json
import os
from typing import Any

from hf_cp_trainer.cli.flags import silence_libraries
from hf_cp_trainer.verification.from_config import verify_config
from hf_cp_trainer.verification.on_gpus import check_node

EXIT_STATUS = {"exact": 0, "wrong": 1, "refused": 3, "not checkable": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", action="store_true", help="train LoRA adapters instead of all the weights")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--gpu", action="store_true", help="check this node's GPUs and kernels in bf16, and time them")
    parser.add_argument("--cp", type="positive", help="ranks that split each row (default: 2, or all the GPUs)")
    parser.add_argument("--dp", type="positive", default=1, help="data-parallel replicas (default: 1)")
    parser.add_argument("--packed", action="store_true", help="pack the rows into one")
    parser.add_argument("--weights", action="store_true", help="use the real checkpoint, not a small random model")


def run(args: argparse.Namespace) -> int:
    silence_libraries()
    config = args.model.config()
    if args.gpu:
        return _run_on_gpus(config, args)
    args.cp = args.cp or 2
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    checkpoint = args.model if args.weights else None
    (report,), media = verify_config(
        config, checkpoint=checkpoint, lora=args.lora, packed=(args.packed,), cp=args.cp, dp=args.dp
    )
    if args.json:
        facts = {
            "model": args.model.name,
            "model_type": config.model_type,
            "cp": args.cp,
            "dp": args.dp,
            "media": media,
        }
        print(json.dumps(facts | dataclasses.asdict(report)))
    else:
        size = "the real weights" if args.weights else "a small random model"
        inputs = ", ".join(["text", *media])
        print(f"{args.model.name} ({config.model_type}): {size}, cp={args.cp}, dp={args.dp}, {inputs}")
        if not media and {"vision_config", "audio_config"} & config.sub_configs.keys():
            print("The layout of its media is not known. To check those too, give `verify` a batch in Python.")
        print(report)
    return EXIT_STATUS[report.verdict]


def _run_on_gpus(config: Any, args: argparse.Namespace) -> int:
    if args.weights or args.packed or args.dp > 1:
        raise ValueError(
            "`--gpu` checks one CP group on a small random model. Leave `--weights`, `--packed` and `--dp` out."
        )
    report = check_node(config, args.cp, args.lora)
    print(json.dumps(dataclasses.asdict(report)) if args.json else report)
    return EXIT_STATUS[report.verdict]
