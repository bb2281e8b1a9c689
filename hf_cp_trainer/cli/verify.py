"""Compare the loss and every gradient on several ranks with those of one process."""

import argparse
import json
from dataclasses import asdict

from hf_cp_trainer.cli.notes import silence_libraries
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.options.reports import VerifyOptions
from hf_cp_trainer.tuning.source import ModelSource
from hf_cp_trainer.verification.from_config import verify_config
from hf_cp_trainer.verification.on_gpus import check_node

EXIT_STATUS = {"exact": 0, "wrong": 1, "refused": 3, "not checkable": 4}


def run(flags: argparse.Namespace) -> int:
    """Print the report, and return its verdict's exit status."""
    options = VerifyOptions.from_flags(flags)
    silence_libraries()
    source = ModelSource.from_flags(flags)
    verdict = _verify_on_gpus(source, options) if options.gpu else _verify_on_cpu(source, options)
    return EXIT_STATUS[verdict]


def _verify_on_cpu(source: ModelSource, options: VerifyOptions) -> str:
    """Compare one step in fp32, print the report, and return its verdict."""
    config = source.config()
    cp = options.cp or 2
    (report,), media = verify_config(
        config,
        checkpoint=source if options.weights else None,
        lora=options.lora or source.adapter is not None,
        packed=(options.packed,),
        prefixes=options.prefixes,
        cp=cp,
        dp=options.dp,
        tp=options.tp,
        cp_config=ContextParallelConfig(
            fused_kernels=options.fused_kernels, ep_size=options.ep, sequence_parallel=options.sequence_parallel
        ),
    )
    sizes = {"cp": cp, "dp": options.dp, "tp": options.tp, "ep": options.ep}
    if options.json:
        job = {"model": source.name, "model_type": config.model_type, **sizes, "media": media}
        print(json.dumps(job | asdict(report)))
        return report.verdict
    weights = "the real weights" if options.weights else "a small random model"
    inputs = ", ".join(["text", *media])
    axes = ", ".join(f"{axis}={size}" for axis, size in sizes.items() if axis in ("cp", "dp") or size > 1)
    print(f"{source.name} ({config.model_type}): {weights}, {axes}, {inputs}")
    has_towers = "vision_config" in config.sub_configs or "audio_config" in config.sub_configs
    if has_towers and not media:
        print("The layout of its media is not known. To check those too, give `verify` a batch in Python.")
    if options.prefixes and report and not report.saved_fraction:
        print("This model cannot share prefixes, so each sequence ran in full.")
    print(report)
    return report.verdict


def _verify_on_gpus(source: ModelSource, options: VerifyOptions) -> str:
    """Check and time each attention strategy in bf16, print the report, and return its verdict."""
    report = check_node(source.config(), options.cp, options.lora or source.adapter is not None, options.fp8)
    print(json.dumps(asdict(report)) if options.json else report)
    return report.verdict
