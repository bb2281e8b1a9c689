"""What a run prints: a summary, and then a line for each log."""

import math
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.tuning.context import Extension
from hf_cp_trainer.tuning.ranks import MemoryEstimate
from hf_cp_trainer.tuning.utilization import FlopCounter, peak_flops, peak_memory_gib, unpacked_size

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_RESULTS = {"loss": "loss", "reward": "reward", "rewards/accuracies": "accuracy", "rewards/margins": "margin"}


def print_field(name: str, text: str) -> None:
    """Print one line of a summary, with the text in a column."""
    print(f"{name + ':':11}{text}", flush=True)


class _Counters(NamedTuple):
    """How far a run had come at one moment."""

    seconds: float
    tokens: int
    steps: int
    flops: float


class ProgressPrinter(TrainerCallback):
    """Prints the summary and the logs. It is for the first rank only.

    The summary's last lines wait for the first log, since the first forward pass finds the kernels and the towers.
    """

    def __init__(
        self,
        trainer: ContextParallelTrainer,
        memory: MemoryEstimate | None,
        extension: Extension | None,
        resumed_from: str | None,
    ) -> None:
        self.model = trainer.sharded_model
        self.resumed_from = resumed_from
        self._at_last_log = _Counters(0, 0, 0, 0)
        self._has_printed_findings = False
        self._has_printed_saving = False
        mesh = self.model.job.mesh
        self._flops = FlopCounter(self.model.parts)
        self.model.observers.append(self._flops.add)
        self._replicas_peak_flops = mesh.peers.size * peak_flops(trainer.args.device, _DTYPES[_precision(trainer.args)])
        num_weights = sum(map(unpacked_size, trainer.model.parameters()))
        num_trainable = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
        name = f"{type(self.model.parts.outer).__name__} in {_precision(trainer.args)}"
        name += ", with linear layers in FP8" if self.model.job.fp8 else ""
        print_field("Model", f"{name}; {num_trainable:,} of {num_weights:,} weights are trainable")
        if extension:
            print_field("Context", extension.describe())
        print_field("Ranks", f"{mesh.world.size} on {mesh.cp.device.type}: {mesh.describe()}")
        print_field("Strategy", self.model.job.strategy(self.model.parts) if mesh.cp.size > 1 else "unsplit sequences")
        print_field("Memory", memory.describe() if memory else "estimated only for GPUs")

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.resumed_from:
            print_field("Resumed", f"{self.resumed_from}, at step {state.global_step} of {state.max_steps}")
        self._at_last_log = self._counters(state)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        if "eval_loss" in logs:
            self._print_findings_once()
            print(f"Evaluation {', '.join(_describe_results(logs, 'eval_'))}", flush=True)
            paused = logs["eval_runtime"]  # which is no part of the next step's time
            self._at_last_log = self._at_last_log._replace(seconds=self._at_last_log.seconds + paused)
        elif "loss" in logs:
            self._print_findings_once()
            self._print_saving_once()
            self._print_step(state, logs)

    def _counters(self, state: TrainerState) -> _Counters:
        return _Counters(time.monotonic(), state.num_input_tokens_seen, state.global_step, self._flops.total)

    def _print_step(self, state: TrainerState, logs: dict[str, float]) -> None:
        """Print a log, with the speed since the last one and the time that is left at that speed."""
        before = self._at_last_log
        now = self._at_last_log = self._counters(state)
        seconds = now.seconds - before.seconds
        seconds_per_step = seconds / (now.steps - before.steps)
        facts = [
            *_describe_results(logs),
            f"lr {logs['learning_rate']:.2e}",
            f"grad norm {logs.get('grad_norm', math.nan):.3g}",
            f"{(now.tokens - before.tokens) / seconds:,.0f} tokens/s",
            f"MFU {(now.flops - before.flops) / seconds / self._replicas_peak_flops:.1%}",
            f"memory {peak_memory_gib(self.model.job.mesh.cp.device):.1f} GiB",
            f"{timedelta(seconds=round(seconds_per_step * (state.max_steps - state.global_step)))} left",
        ]
        print(f"Step {state.global_step}/{state.max_steps}: {', '.join(facts)}", flush=True)

    def _print_saving_once(self) -> None:
        """Print what the first batch that ran as a prefix tree has saved."""
        saved = self.model.findings.saved_fraction
        if saved and not self._has_printed_saving:
            self._has_printed_saving = True
            print_field("Prefixes", f"computed once, which saved {saved:.0%} of this batch's tokens")

    def _print_findings_once(self) -> None:
        """Print the kernels and the towers that the first forward pass has found."""
        if self._has_printed_findings:
            return
        self._has_printed_findings = True
        findings = self.model.findings
        towers = ", ".join(type(tower).__name__ for tower in self.model.parts.towers().values()) or "none"
        if findings.towers.shared and self.model.job.mesh.cp.size > 1:
            towers += f"; the ranks share the work on {', '.join(sorted(findings.towers.shared))}"
        print_field("Kernels", findings.kernels)
        print_field("Towers", towers)


def _describe_results(logs: dict[str, float], prefix: str = "") -> list[str]:
    return [f"{name} {logs[prefix + key]:.4f}" for key, name in _RESULTS.items() if prefix + key in logs]


def _precision(args: TrainingArguments) -> str:
    if args.bf16:
        return "bf16"
    return "fp16" if args.fp16 else "fp32"
