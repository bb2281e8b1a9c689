"""What a run prints: one summary, then a line for each log."""

import time
from datetime import timedelta
from typing import Any

from transformers import TrainerCallback

from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.tuning.ranks import Expected


def fact(name: str, text: str) -> None:
    print(f"{name + ':':11}{text}", flush=True)


class Progress(TrainerCallback):
    """For the first rank. The summary ends after the first forward, which finds the kernels and the towers."""

    def __init__(self, trainer: ContextParallelTrainer, expected: Expected | None) -> None:
        self.model, self.has_summary = trainer.sharded_model, False
        mesh, weights = self.model.job.mesh, list(trainer.model.parameters())
        trained, total = sum(x.numel() for x in weights if x.requires_grad), sum(x.numel() for x in weights)
        precision = "bf16" if trainer.args.bf16 else "fp16" if trainer.args.fp16 else "fp32"
        fact("Model", f"{type(self.model.parts.outer).__name__} in {precision}; {trained:,} of {total:,} weights learn")
        fact("Ranks", f"{mesh.world.size} on {mesh.cp.device.type}: cp={mesh.cp.size}, {mesh.replicas.size} replica(s)")
        fact("Strategy", self.model.job.strategy(self.model.parts) if mesh.cp.size > 1 else "whole rows")
        needs = (
            expected and f"about {expected.least} GiB on each rank, and up to {expected.default} where that is faster"
        )
        fact("Memory", needs or "estimated only for GPUs")

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.last = time.monotonic(), state.num_input_tokens_seen, state.global_step

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        self._end_summary()
        if "eval_loss" in logs:
            print(f"Evaluation loss {logs['eval_loss']:.4f}", flush=True)
        elif "loss" in logs:
            now = time.monotonic(), state.num_input_tokens_seen, state.global_step
            seconds, tokens, steps = (new - old for new, old in zip(now, self.last, strict=True))
            left, self.last = timedelta(seconds=round(seconds / steps * (state.max_steps - state.global_step))), now
            step = f"Step {state.global_step}/{state.max_steps}"
            print(f"{step}: loss {logs['loss']:.4f}, {tokens / seconds:,.0f} tokens/s, {left} left", flush=True)

    def _end_summary(self) -> None:
        if not self.has_summary:
            self.has_summary, found, towers = True, self.model.findings, self.model.parts.towers()
            shared = f"; the ranks share the work on {', '.join(sorted(found.towers.shared))}" * bool(
                found.towers.shared
            )
            fact("Kernels", found.kernels)
            fact("Towers", (", ".join(type(tower).__name__ for tower in towers.values()) or "none") + shared)
