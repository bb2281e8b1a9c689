"""Time `hf-cp-trainer train --lora` on one GPU, from files on disk. Nothing is simulated.

    python benchmarks/whole_run.py text
    python benchmarks/whole_run.py video
    python benchmarks/whole_run.py questions

The first call writes the files (run_files.py). Flags that this script does not know go to `train`.

`start_s` runs from the start of Python to the end of the first step. The other figures leave out the first two steps.
`wait_s` is the mean time between two steps, which `tokens_per_s` includes.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, ClassVar

import psutil
import torch
import transformers.trainer

from hf_cp_trainer.cli import main as command

WARM_UP = 2  # steps
STEPS = {"text": 16, "video": 6, "questions": 6}


class Stopwatch(transformers.TrainerCallback):
    begins: ClassVar[list[float]] = []
    ends: ClassVar[list[float]] = []
    tokens: ClassVar[list[int]] = []  # so far, at the end of each step
    peaks: ClassVar[list[int]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.begins.append(time.time())

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            self.peaks.append(torch.cuda.max_memory_allocated())
        self.ends.append(time.time())
        self.tokens.append(state.num_input_tokens_seen)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("kind", choices=STEPS)
    parser.add_argument("--folder", type=Path, default=Path("outputs/whole_run"), help="for the files")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, to try this on a CPU")
    cli, flags = parser.parse_known_args()
    from run_files import PACK_LENGTH, write_files

    folder = cli.folder / f"{cli.kind}-{cli.shrink}"
    writing = -time.time()
    if not (folder / "data.jsonl").exists():  # in a process of its own, so that the run gets an unused GPU
        writer = multiprocessing.get_context("spawn").Process(target=write_files, args=(folder, cli.kind, cli.shrink))
        writer.start()
        writer.join()
    writing += time.time()

    words = ["train", folder / "model", folder / "data.jsonl", "--lora", "--eval_rows", 0]
    words += ["--max_steps", STEPS[cli.kind], "--num_processes", 1]
    if cli.kind == "text":
        words += ["--pack_length", PACK_LENGTH // cli.shrink]
    elif cli.kind == "questions":  # room for one video, and its questions
        words += ["--pack_length", 3 * PACK_LENGTH // (2 * cli.shrink)]
    transformers.trainer.DEFAULT_CALLBACKS.append(Stopwatch)
    with tempfile.TemporaryDirectory() as output:
        if status := command([*map(str, words), "--output_dir", output, *flags]):
            raise SystemExit(status)

    begins, ends, tokens = Stopwatch.begins[WARM_UP:], Stopwatch.ends[WARM_UP - 1 :], Stopwatch.tokens[WARM_UP - 1 :]
    result = {
        "start_s": round(Stopwatch.ends[0] - psutil.Process().create_time() - writing, 1),
        "step_s": round(statistics.mean(end - begin for begin, end in zip(begins, ends[1:], strict=True)), 3),
        "wait_s": round(statistics.mean(begin - end for begin, end in zip(begins, ends[:-1], strict=True)), 3),
        "tokens_per_s": round((tokens[-1] - tokens[0]) / (ends[-1] - ends[0])),
        "peak_gib": round(max(Stopwatch.peaks) / 2**30, 1) if Stopwatch.peaks else None,
        "device": torch.cuda.get_device_name() if Stopwatch.peaks else "CPU",
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
