"""One node's own GPUs, kernels and wire: parity in bf16 for each strategy, then its time."""

import os
import platform
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata, util
from typing import Any

import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import TorchContextParallelConfig
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.errors import CHOICES, UnsupportedError
from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.verification.compare import gradients_of, make_repeatable, plain_step_of, relative_errors
from hf_cp_trainer.verification.from_config import with_random_lora
from hf_cp_trainer.verification.ranks import RankError, run_ranks
from hf_cp_trainer.verification.samples import make_sample
from hf_cp_trainer.verification.shrink import FIRST_SPECIAL, HEADS, small_model

CHECKED_LENGTH, TIMED_PER_RANK, TIMED_STEPS, TIMEOUT = 2047, 16384, 3, 900
NOISE_FACTOR = 3  # how many times further from fp32 the ranks may be than the plain model is in bf16
PACKAGES = ("hf-cp-trainer", "torch", "transformers", "accelerate", "peft", "flash-attn-4", "fla-core", "liger-kernel")
_Gradients = dict[str, Tensor]


@dataclass(frozen=True)
class Trial:
    """Of one strategy. `error` is the worst relative error of a gradient against fp32."""

    strategy: str
    verdict: str
    reason: str = ""
    error: float = 0
    kernels: str = ""
    step_ms: float = 0
    wire_ms: float = 0


@dataclass(frozen=True)
class NodeReport:
    verdict: str
    facts: dict[str, str]
    noise: float  # the plain model's own `error` in bf16
    trials: list[Trial] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{name + ':':10}{text}" for name, text in self.facts.items()]
        lines += [f"The plain model in bf16 is {self.noise:.1e} from fp32; the limit is {NOISE_FACTOR} times that.", ""]
        lines.append(f"{'strategy':20}{'verdict':9}{'error':>8}{'step, ms':>10}{'wire, ms':>10}  kernels")
        for x in self.trials:
            figures = x.reason or f"{x.error:8.1e}{x.step_ms:10.1f}{x.wire_ms:10.1f}  {x.kernels}"
            lines.append(f"{x.strategy:20}{x.verdict:9}{figures}")
        return "\n".join([*lines, self.verdict.upper()])


def check_node(config: Any, cp: int | None, lora: bool) -> NodeReport:
    """The model is small and random, with the real head size. This process never starts CUDA."""
    if not (gpus := torch.cuda.device_count()):
        raise ValueError("`--gpu` finds no GPU. Leave it out to check on the CPU.")
    cp = cp or max(2, gpus)
    spawn = partial(run_ranks, timeout=TIMEOUT, start_method="spawn", gpu=True)
    strategies = ["all_to_all", "ring", *["transformer_engine"] * bool(util.find_spec("transformer_engine"))]
    try:
        ((wanted, noise, devices),) = spawn(1, partial(_reference, config, cp, lora))
    except RankError as error:
        raise ValueError(f"The unmodified model fails on one GPU. {error.summary}") from error
    try:
        trials = spawn(cp, partial(_trials, config, cp, lora, strategies, wanted, noise))[0]
    except RankError as error:
        trials = [Trial("any", "wrong", str(error))]
    sharing = "; they share one GPU, so the times say nothing of a real wire" * (gpus < cp)
    facts = {
        "Model": f"{config.model_type}, small and random" + ", with LoRA" * lora,
        "GPUs": f"{gpus} x {devices}",
        "Ranks": f"cp={cp}{sharing}",
        "Tokens": f"{CHECKED_LENGTH:,} and a padded batch for parity, {cp * TIMED_PER_RANK:,} for the times",
        "Versions": ", ".join([f"Python {platform.python_version()}", *_versions()]),
    }
    verdicts = {trial.verdict for trial in trials}
    return NodeReport(next(x for x in ("wrong", "exact", "refused") if x in verdicts), facts, noise, trials)


def _versions() -> list[str]:
    return [f"{name} {found.version}" for name in PACKAGES for found in list(metadata.distributions(name=name))[:1]]


def _model_and_batches(config: Any, cp: int, lora: bool) -> tuple[Any, list[Inputs]]:
    """The same on every process."""
    transformers.logging.set_verbosity_error()
    model = small_model(config, max(HEADS, cp))
    batches = [make_sample(model).batch, _text(CHECKED_LENGTH)]
    model = with_random_lora(model) if lora else model
    make_repeatable(model)
    return model, batches


def _text(length: int) -> Inputs:
    ids = torch.randint(3, FIRST_SPECIAL, (1, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def _reference(config: Any, cp: int, lora: bool) -> tuple[_Gradients, float, str]:
    model, batches = _model_and_batches(config, cp, lora)
    batches = [{key: x.cuda() for key, x in batch.items()} for batch in batches]
    wanted = plain_step_of(model.cuda(), batches)[1]
    halved = [{key: x.bfloat16() if x.is_floating_point() else x for key, x in batch.items()} for batch in batches]
    rounded = plain_step_of(model, halved, dtype=torch.bfloat16)[1]
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    devices = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {nccl}"
    return {name: x.cpu() for name, x in wanted.items()}, max(relative_errors(rounded, wanted).values()), devices


def _trials(config: Any, cp: int, lora: bool, strategies: list[str], wanted: _Gradients, noise: float) -> list[Trial]:
    CHOICES.disabled = True
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    passing_blocks = TorchContextParallelConfig(cp_comm_strategy="alltoall")  # as in `train`, and as `_Watch` times it

    def trial(strategy: str) -> Trial:
        model, batches = _model_and_batches(config, cp, lora)
        timed = [_text(cp * TIMED_PER_RANK)] * len(batches)
        rows, watch = [*batches, *timed * (TIMED_STEPS + 2)], _Watch(len(batches))
        with tempfile.TemporaryDirectory() as folder:
            args = transformers.TrainingArguments(
                folder, num_train_epochs=1, per_device_train_batch_size=1, gradient_accumulation_steps=len(batches),
                train_sampling_strategy="sequential", optim="sgd", learning_rate=0, max_grad_norm=0, bf16=True,
                activation_checkpointing=model.supports_gradient_checkpointing, remove_unused_columns=False,
                parallelism_config=ParallelismConfig(cp_size=cp, cp_handler=passing_blocks), save_strategy="no",
                disable_tqdm=True, log_level="error", log_level_replica="error",
            )  # fmt: skip
            options = ContextParallelConfig(strategy=strategy)
            trainer = ContextParallelTrainer(model, args, lambda x: x[0], rows, callbacks=[watch], cp_config=options)
            trainer.remove_callback(transformers.PrinterCallback)
            try:
                trainer.train()
            except UnsupportedError as error:
                return Trial(strategy, "refused", str(error))
        worst, kernels = max(relative_errors(watch.gradients, wanted).values()), trainer.sharded_model.findings.kernels
        verdict = "exact" if worst <= NOISE_FACTOR * noise else "wrong"
        return Trial(strategy, verdict, "", worst, kernels, statistics.median(watch.step_ms[2:-1]), watch.wire_ms)

    return list(map(trial, strategies))


class _Watch(transformers.TrainerCallback):
    """The first step gives the gradients, the second warms up, the last is profiled, and the others are timed."""

    def __init__(self, batches: int) -> None:
        self.batches, self.profiler = batches, profile(activities=[ProfilerActivity.CUDA])
        self.step_ms: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == state.max_steps - 1:
            self.profiler.start()
        torch.cuda.synchronize()
        self.began = time.perf_counter()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        torch.cuda.synchronize()
        self.step_ms.append(1e3 * (time.perf_counter() - self.began) / self.batches)
        if state.global_step == 0:
            self.gradients = {name: x.cpu() for name, x in gradients_of(model).items()}
        if state.global_step == state.max_steps - 1:
            self.profiler.stop()
            exchanges = [x for x in self.profiler.key_averages() if x.key.startswith("nccl") and "SendRecv" in x.key]
            self.wire_ms = sum(x.device_time_total for x in exchanges) / 1e3 / self.batches
