"""LoRA-tune SmolVLM-256M in fp32 with stock `Trainer` at cp=1 and with ours at cp=2, and plot both loss curves.

It runs on the CPU, in about 15 minutes on 2 cores.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import transformers
from accelerate import ParallelismConfig

from hf_cp_trainer import ChatCollator, ContextParallelTrainer
from hf_cp_trainer.verification.ranks import run_ranks

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))

import document_qa  # noqa: E402
import train  # noqa: E402

IMAGES = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "convergence.png")
    cli = parser.parse_args()
    one, two = (np.array(run_ranks(cp, partial(losses, cp, cli.steps), timeout=7200)[0]) for cp in (1, 2))
    percent, steps = 100 * abs(two - one) / one, np.arange(1, cli.steps + 1)
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 5), height_ratios=(2, 1), layout="constrained")
    top.plot(steps, one, linewidth=3, color="silver", label="Trainer, cp=1")
    top.plot(steps, two, linewidth=1, label="ContextParallelTrainer, cp=2")
    top.set(ylabel="loss", title="SmolVLM-256M with LoRA, fp32")
    top.legend()
    bottom.plot(steps, percent, ".")
    bottom.set(xlabel="step", ylabel="difference, %")
    figure.savefig(cli.output, dpi=100)
    print(f"The loss falls from {one[0]:.3f} to {one[-10:].mean():.3f} (the last ten steps' mean).")
    print(f"The curves differ by {percent.mean():.5f}% on average, and by {percent.max():.5f}% at most.")


if __name__ == "__main__":
    main()
