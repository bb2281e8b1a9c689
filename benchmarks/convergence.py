"""Plot loss curves beside each other.

    python benchmarks/convergence.py        # SmolVLM-256M with LoRA in fp32: stock `Trainer` at cp=1, and ours at cp=2
    python benchmarks/convergence.py fp8    # SmolLM2-135M on one process, in bf16 and in FP8

The first runs on the CPU, in about 15 minutes on 2 cores. The second uses a GPU if there is one.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
import transformers
from accelerate import ParallelismConfig
from torch.utils._python_dispatch import TorchDispatchMode

from hf_cp_trainer import ChatCollator, ContextParallelTrainer
from hf_cp_trainer.verification.ranks import run_ranks

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))

import document_qa  # noqa: E402
import train  # noqa: E402

IMAGES = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW_TOKENS = 128
HELD_OUT_ROWS = 16


def losses(cp: int, steps: int) -> list[float]:
    args = transformers.TrainingArguments(
        tempfile.mkdtemp(), max_steps=steps, per_device_train_batch_size=1, learning_rate=2e-4, logging_steps=1,
        train_sampling_strategy="sequential", remove_unused_columns=False, save_strategy="no", use_cpu=True,
        parallelism_config=ParallelismConfig(cp_size=cp) if cp > 1 else None,
    )  # fmt: skip
    model = transformers.AutoModelForImageTextToText.from_pretrained(train.DEMO_MODEL, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(train.DEMO_MODEL, do_image_splitting=False, **IMAGES)
    rows = document_qa.make_rows(steps, pages=2)
    transformers.set_seed(0)
    kind = ContextParallelTrainer if cp > 1 else transformers.Trainer
    trainer = kind(train.add_lora(model, train.Options()), args, ChatCollator(processor), rows)
    trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


class ProductsThroughFp32(TorchDispatchMode):
    """Takes bf16 products in fp32 and rounds the result, as a GPU does. A CPU's own may be a hundred times slower."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16:
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), args[1].float()).bfloat16()
        return func(*args, **kwargs or {})


def losses_in(precision: str, steps: int) -> list[float]:
    """Tune all weights on Python's reference manual. Print the loss on held-out text, in bf16, before and after."""
    on_gpu = torch.cuda.is_available()
    args = transformers.TrainingArguments(
        tempfile.mkdtemp(), max_steps=steps, per_device_train_batch_size=1, learning_rate=1e-4, warmup_steps=0.1,
        logging_steps=1, save_strategy="no", disable_tqdm=True, bf16=True, use_cpu=not on_gpu,
    )  # fmt: skip
    args.mixed_precision = precision
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    ids = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    rows = ids.unfold(0, ROW_TOKENS, ROW_TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    model = transformers.AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype="float32").to(args.device)
    data = [{"input_ids": row, "labels": row} for row in rows[HELD_OUT_ROWS:]]
    trainer = ContextParallelTrainer(model, args, train_dataset=data)

    def held_out_loss() -> float:
        held_out = rows[:HELD_OUT_ROWS].to(args.device)
        with torch.no_grad(), torch.autocast(args.device.type, torch.bfloat16):
            return model.eval()(held_out, labels=held_out).loss.item()

    with nullcontext() if on_gpu else ProductsThroughFp32():
        before = held_out_loss()
        trainer.train()
        print(f"{precision}: the held-out loss goes from {before:.4f} to {held_out_loss():.4f}.", flush=True)
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def plot(title: str, curves: dict[str, list[float]], output: Path) -> None:
    """Draw the curves, and below them how far each is from the first."""
    (first_label, first), *others = ((label, np.array(curve)) for label, curve in curves.items())
    steps = np.arange(1, len(first) + 1)
    last = len(first) // 10 or 1
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 5), height_ratios=(2, 1), layout="constrained")
    top.plot(steps, first, linewidth=3, color="silver", label=first_label)
    print(f"{first_label}: the loss falls from {first[0]:.3f} to {first[-last:].mean():.4f} (the last {last} steps).")
    for label, curve in others:
        percent = 100 * abs(curve - first) / first
        top.plot(steps, curve, linewidth=1, label=label)
        bottom.plot(steps, percent, ".")
        difference = f"{percent.mean():.5f}% on average, and by {percent.max():.5f}% at most"
        print(f"{label}: it ends at {curve[-last:].mean():.4f}, and differs by {difference}.")
    top.set(ylabel="loss", title=title)
    top.legend()
    bottom.set(xlabel="step", ylabel="difference, %")
    figure.savefig(output, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", nargs="?", choices=["cp", "fp8"], default="cp")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, help="default: the picture in docs/")
    cli = parser.parse_args()
    if cli.comparison == "cp":
        labels = {1: "Trainer, cp=1", 2: "ContextParallelTrainer, cp=2"}
        curves = {label: run_ranks(cp, partial(losses, cp, cli.steps), 7200)[0] for cp, label in labels.items()}
        plot("SmolVLM-256M with LoRA, fp32", curves, cli.output or ROOT / "docs" / "convergence.png")
        return
    run = partial(run_ranks, 1, timeout=7200, start_method="spawn", gpu=torch.cuda.is_available())
    with ThreadPoolExecutor() as pool:
        (bf16,), (fp8,) = pool.map(run, [partial(losses_in, precision, cli.steps) for precision in ("bf16", "fp8")])
    title = "SmolLM2-135M, fully tuned" + ("" if torch.cuda.is_available() else ", emulated on the CPU")
    plot(title, {"bf16": bf16, "FP8": fp8}, cli.output or ROOT / "docs" / "fp8.png")


if __name__ == "__main__":
    main()
