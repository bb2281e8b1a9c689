"""Run groups of rank_step.py's measurements one after another, and append each result to a JSON Lines file.

    python benchmarks/suite.py steps lengths

Flags that this script does not know go to every run.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import sys
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the runs fork from this process, so it must not start CUDA

import rank_step
import torch

RESULTS = Path("outputs/benchmarks.jsonl")
TRAINERS = ("--stock", "--stock --liger", "--liger")
PACKED = "--liger --workload packed"
QWEN_MOE = "--model qwen3_moe --lora --workload packed --steps 6"
LENGTHS = ("", " --length 65536", " --length 32768", " --length 16384")
GROUPS = {
    "steps": [
        "--stock --liger --steps 3",
        "--liger --no-keep --steps 3",
        "--liger --steps 4",
        PACKED,
        f"{PACKED} --no-keep --steps 4",
    ],
    "changing": [
        f"--liger --lora --again {flags}"
        for flags in ("--workload packed", "--vary 0.1", "--workload mixed --vary 0.75")
    ],
    "models": [
        f"{PACKED} --lora",
        "--liger --workload video --steps 4",
        "--model qwen3_5",
        "--model gemma3 --liger --steps 4",
        "--model gemma4 --liger --steps 4",
        "--model gpt_oss --lora --liger",
    ],
    "experts": [QWEN_MOE, f"{QWEN_MOE} --ep 8", "--model nemotron_h --lora"],
    "one_gpu": [f"{PACKED} --lora --cp 1 --length 524288 --steps 1"],
    "prefixes": [
        f"--workload shared --lora --length 262144 {model}{flag}"
        for model in ("--liger", "--model nemotron_h")
        for flag in ("", " --no-share")
    ],
    "qlora": [f"{PACKED} --lora --no-keep", f"{PACKED} --lora --no-keep --nf4"],
    "fp8": [f"{PACKED}{lora}{fp8}" for lora in ("", " --lora") for fp8 in ("", " --fp8")],
    "windows": [f"--model gemma3 --liger --layers 5 --strategy {name}" for name in ("auto", "all_to_all")],
    "losses": [
        f"{PACKED} --no-keep {flags}"
        for flags in ("", "--loss weighted", "--loss smoothed", "--lora", "--lora --loss distill")
    ],
    "sparse": [
        f"--lora --layers 4 --no-keep --model {model}"
        for model in ("deepseek_v32 --length 524288", "deepseek_v32 --ep 8", "qwen4", "qwen4 --length 524288")
    ],
    "wire": [PACKED, f"{PACKED} --wire", f"{PACKED} --wire --head-groups 2"],
    "strategies": ["--stock --liger"]
    + [f"--liger --strategy {name}" for name in ("all_to_all", "ring", "transformer_engine")],
    "kernels": ["--liger", PACKED],  # run it again with FlashAttention 4 or Transformer Engine installed
    "media": [
        f"--liger {flags}{size}"
        for size in ("", " --length 1048576 --layers 4 --no-keep --steps 2")
        for flags in ("--workload dense", "--workload video", "--workload video --rank 7")
    ],
    "growth": [f"--layers 6 --workload {kind} --length {n}" for kind in ("packed", "window") for n in (16384, 163840)],
    "lengths": [f"{flags}{length}" for length in LENGTHS for flags in (*TRAINERS, PACKED)],
    "extremes": [
        f"{PACKED} --no-keep {flags}"
        for flags in ("", "--accumulate 2", "--length 4194304 --layers 16 --steps 2 --offload")
    ],
}


def record(groups: list[str], words: list[str], output: Path, timeout: float) -> None:
    faulthandler.dump_traceback_later(timeout, exit=True)
    cli = rank_step.parse(words)
    try:
        result = rank_step.measure(cli)
    except torch.OutOfMemoryError:
        result = {"out_of_memory": True}
    print(" ".join(words) or "defaults", json.dumps(result), flush=True)
    with output.open("a") as file:
        print(json.dumps({"groups": groups} | vars(cli) | result), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument("--timeout", type=float, default=300, help="seconds until a run shows its stack and stops")
    cli, shared = parser.parse_known_args()
    rank_step.parse(shared)
    cli.output.parent.mkdir(parents=True, exist_ok=True)
    start_method = "spawn" if torch.cuda.is_initialized() else "fork"  # importing torchao starts it
    failed = []
    for flags in dict.fromkeys(flags for group in cli.groups for flags in GROUPS[group]):
        groups = [group for group in cli.groups if flags in GROUPS[group]]
        run = multiprocessing.get_context(start_method).Process(
            target=record, args=(groups, [*flags.split(), *shared], cli.output, cli.timeout)
        )
        run.start()
        run.join()
        if run.exitcode:
            failed.append(flags or "defaults")
    if failed:
        print("These runs failed:", *failed, sep="\n  ", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
