"""Plot loss curves beside each other.

    python benchmarks/convergence.py        # SmolVLM-256M with LoRA in fp32: stock `Trainer` at cp=1, and ours at cp=2
    python benchmarks/convergence.py fp8    # a small Llama from scratch, in bf16 and in FP8

The first runs on the CPU, in about 15 minutes on 2 cores. The second is for one GPU.
"""

import argparse
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import transformers
from accelerate import ParallelismConfig

from hf_cp_trainer import ChatCollator, ContextParallelTrainer
from hf_cp_trainer.verification.ranks import run_ranks

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))

import document_qa  # noqa: E402
import train  # noqa: E402

IMAGES = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
FP8_TITLE = "A Llama of 52M weights, from scratch on Python code"
FP8_RUNS = {"bf16": ("bf16", 0), "FP8": ("fp8", 0), "bf16, from other random weights": ("bf16", 1)}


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


def losses_from_scratch(precision: str, seed: int, steps: int, length: int) -> list[float]:
    """Train on the bytes of Python's standard library. `seed` draws the weights. The batches are always the same."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), dtype=np.uint8)
    rows = text[: len(text) // length * length].reshape(-1, length).astype(np.int64)
    args = transformers.TrainingArguments(
        tempfile.mkdtemp(), max_steps=steps, per_device_train_batch_size=8, learning_rate=6e-4, warmup_steps=0.1,
        logging_steps=1, save_strategy="no", disable_tqdm=True, bf16=True, use_cpu=not torch.cuda.is_available(),
    )  # fmt: skip
    args.mixed_precision = precision
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=1024, intermediate_size=2816, num_hidden_layers=4, num_attention_heads=8
    )
    transformers.set_seed(seed)
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = ContextParallelTrainer(transformers.LlamaForCausalLM(config), args, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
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
    parser.add_argument("--steps", type=int, help="default: 100, or 500 for fp8")
    parser.add_argument("--length", type=int, default=1024, help="for fp8, the bytes in each of a batch's 8 sequences")
    parser.add_argument("--output", type=Path, help="default: the picture in docs/")
    cli = parser.parse_args()
    if cli.comparison == "cp":
        labels = {1: "Trainer, cp=1", 2: "ContextParallelTrainer, cp=2"}
        curves = {label: run_ranks(cp, partial(losses, cp, cli.steps or 100), 7200)[0] for cp, label in labels.items()}
        plot("SmolVLM-256M with LoRA, fp32", curves, cli.output or ROOT / "docs" / "convergence.png")
        return
    run = partial(run_ranks, 1, timeout=7200, start_method="spawn", gpu=torch.cuda.is_available())
    curves = {
        label: run(partial(losses_from_scratch, *choices, cli.steps or 500, cli.length))[0]
        for label, choices in FP8_RUNS.items()
    }
    plot(FP8_TITLE, curves, cli.output or ROOT / "docs" / "fp8.png")


if __name__ == "__main__":
    main()
