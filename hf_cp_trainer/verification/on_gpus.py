"""Checking one node's GPUs, kernels and interconnect: each strategy's gradients in bf16, and then its speed.

In bf16 no fixed tolerance fits all models. So the unmodified model runs on one GPU in fp32 and in bf16, and the
distance between those two, the *noise*, says how far from fp32 the ranks may be.

For FP8, the model that gives the noise has torchao's layers. That noise is large enough to hide a wrong scale. So each
shape of linear layer is also compared with torchao's directly, on the same inputs.
"""

import os
import platform
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata, util
from typing import NamedTuple

import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import TorchContextParallelConfig
from torch import nn
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedConfig, PreTrainedModel, TrainerControl, TrainerState, TrainingArguments

from hf_cp_trainer.config import ContextParallelConfig, Thresholds
from hf_cp_trainer.errors import CHOICES, UnsupportedError
from hf_cp_trainer.integrations.accelerate.fp8 import check_fp8_available
from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.model.tolerances import FP8_NOISE_FACTOR, NOISE_FACTOR, VERIFIED_FP8_LAYER
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.verification.fp8 import MIN_FEATURES, fp8_layers, with_torchao, worst_layer_error
from hf_cp_trainer.verification.from_config import with_random_lora
from hf_cp_trainer.verification.ranks import RankError, run_ranks
from hf_cp_trainer.verification.reference import (
    Gradients,
    gradients_of,
    make_repeatable,
    reference_step,
    relative_errors,
)
from hf_cp_trainer.verification.samples import make_sample
from hf_cp_trainer.verification.shrink import FIRST_SPECIAL_TOKEN, NUM_HEADS, small_model

CHECKED_LENGTH = 2047
TIMED_TOKENS_PER_RANK = 16384
NUM_TIMED_STEPS = 3
TIMEOUT_SECONDS = 900
PACKAGES = (
    "hf-cp-trainer",
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "flash-attn-4",
    "fla-core",
    "liger-kernel",
    "torchao",
)


@dataclass(frozen=True)
class StrategyResult:
    """How one strategy did.

    Args:
        strategy: Its name in `ContextParallelConfig`.
        verdict: `"exact"`, `"wrong"` or `"refused"`.
        reason: The error, if there was one.
        error: The worst relative error of a gradient against fp32.
        kernels: Those that ran.
        step_ms: The median time of a micro-batch's forward and backward.
        wire_ms: The time of its transfers between ranks, overlapped or not.
    """

    strategy: str
    verdict: str
    reason: str = ""
    error: float = 0
    kernels: str = ""
    step_ms: float = 0
    wire_ms: float = 0


@dataclass(frozen=True)
class NodeReport:
    """What `check_node` found.

    Args:
        verdict: `"wrong"` if any strategy or FP8 layer is, else `"exact"` if any strategy is, and else `"refused"`.
        facts: The lines that describe the model, the hardware and the versions, by their labels.
        noise: The unmodified model's own `error` in bf16, or in torchao's FP8.
        trials: One result for each strategy.
        fp8_layer_error: If FP8 was checked, the worst distance of a linear layer from torchao's.
    """

    verdict: str
    facts: dict[str, str]
    noise: float
    trials: list[StrategyResult] = field(default_factory=list)
    fp8_layer_error: float | None = None

    def __str__(self) -> str:
        lines = [f"{name + ':':10}{text}" for name, text in self.facts.items()]
        plain, factor = "The plain model in bf16", NOISE_FACTOR
        if (error := self.fp8_layer_error) is not None:
            plain, factor = "The plain model in torchao's FP8", FP8_NOISE_FACTOR
            lines.append(f"The FP8 layers are {error:.1e} from torchao's; the limit is {VERIFIED_FP8_LAYER:.0e}.")
        lines += [f"{plain} is {self.noise:.1e} from fp32; the limit is {factor} times that.", ""]
        lines.append(f"{'strategy':20}{'verdict':9}{'error':>8}{'step, ms':>10}{'wire, ms':>10}  kernels")
        for trial in self.trials:
            figures = f"{trial.error:8.1e}{trial.step_ms:10.1f}{trial.wire_ms:10.1f}  {trial.kernels}"
            lines.append(f"{trial.strategy:20}{trial.verdict:9}{trial.reason or figures}")
        return "\n".join([*lines, self.verdict.upper()])


@dataclass(frozen=True)
class _Setup:
    """What to check. Each process builds the same model and batches from it."""

    config: PreTrainedConfig
    cp: int
    lora: bool
    fp8: bool

    def build(self) -> tuple[PreTrainedModel, list[Inputs]]:
        """Return the small model, and the micro-batches of the step that is compared."""
        transformers.logging.set_verbosity_error()
        model = small_model(self.config, max(NUM_HEADS, self.cp))
        batches = [make_sample(model).batch, _random_text(CHECKED_LENGTH)]
        if self.lora:
            model = with_random_lora(model)
        make_repeatable(model)
        return model, batches


class _Reference(NamedTuple):
    """What the unmodified model gives on one GPU."""

    gradients: Gradients  # in fp32, on the host
    noise: float
    hardware: str
    fp8_layer_error: float | None


def check_node(config: PreTrainedConfig, cp: int | None, lora: bool, fp8: bool) -> NodeReport:
    """Train a small random model, which has the real head size, with each strategy. Only other processes use a GPU.

    Args:
        config: The real model's.
        cp: The number of ranks. By default it is the number of GPUs, and at least 2.
        lora: Whether to train LoRA adapters instead of all the weights.
        fp8: Whether the decoder's linear layers run in FP8.
    """
    num_gpus = torch.cuda.device_count()
    if not num_gpus:
        raise ValueError("`--gpu` finds no GPU. Leave it out to check on the CPU.")
    if fp8:
        check_fp8_available(on_gpu=True)
    setup = _Setup(config, cp or max(2, num_gpus), lora, fp8)
    strategies = ["all_to_all", "ring"]
    if util.find_spec("transformer_engine"):
        strategies.append("transformer_engine")

    spawn = partial(run_ranks, timeout=TIMEOUT_SECONDS, start_method="spawn", gpu=True)
    try:
        (reference,) = spawn(1, partial(_run_reference, setup))
    except RankError as error:
        raise ValueError(f"The unmodified model fails on one GPU. {error.summary}") from error
    try:
        results = spawn(setup.cp, partial(_run_strategies, setup, strategies, reference))[0]
    except RankError as error:
        results = [StrategyResult("any", "wrong", str(error))]

    verdicts = {result.verdict for result in results}
    if (reference.fp8_layer_error or 0) > VERIFIED_FP8_LAYER:
        verdicts.add("wrong")
    verdict = next(x for x in ("wrong", "exact", "refused") if x in verdicts)
    facts = _describe(setup, num_gpus, reference.hardware)
    return NodeReport(verdict, facts, reference.noise, results, reference.fp8_layer_error)


def _describe(setup: _Setup, num_gpus: int, hardware: str) -> dict[str, str]:
    """Return the facts that a bug report needs."""
    model = f"{setup.config.model_type}, small and random"
    if setup.lora:
        model += ", with LoRA"
    if setup.fp8:
        model += ", in FP8"
    ranks = f"cp={setup.cp}"
    if num_gpus < setup.cp:
        ranks += "; they share one GPU, so the times say nothing of a real wire"
    timed_length = setup.cp * TIMED_TOKENS_PER_RANK
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES:
        if installed := list(metadata.distributions(name=name)):
            versions.append(f"{name} {installed[0].version}")
    return {
        "Model": model,
        "GPUs": f"{num_gpus} x {hardware}",
        "Ranks": ranks,
        "Tokens": f"{CHECKED_LENGTH:,} and a padded batch for parity, {timed_length:,} for the times",
        "Versions": ", ".join(versions),
    }


def _random_text(length: int) -> Inputs:
    ids = torch.randint(3, FIRST_SPECIAL_TOKEN, (1, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def _run_reference(setup: _Setup) -> _Reference:
    """Run the unmodified model on one GPU, in fp32 and then in bf16, with torchao's layers for FP8."""
    model, batches = setup.build()
    batches = [{key: x.cuda() for key, x in batch.items()} for batch in batches]
    fp32_gradients = reference_step(model.cuda(), batches).gradients
    bf16_batches = [
        {key: x.bfloat16() if x.is_floating_point() else x for key, x in batch.items()} for batch in batches
    ]
    layers = fp8_layers(model) if setup.fp8 else []
    layer_error = worst_layer_error(layers, torch.bfloat16) if layers else None
    if layers:
        model = with_torchao(model, layers)
    bf16_gradients = reference_step(model, bf16_batches, dtype=torch.bfloat16).gradients
    nccl_version = ".".join(map(str, torch.cuda.nccl.version()))
    return _Reference(
        gradients={name: x.cpu() for name, x in fp32_gradients.items()},
        noise=max(relative_errors(bf16_gradients, fp32_gradients).values()),
        hardware=f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {nccl_version}",
        fp8_layer_error=layer_error,
    )


def _run_strategies(setup: _Setup, strategies: list[str], reference: _Reference) -> list[StrategyResult]:
    """Run each strategy on this rank."""
    CHOICES.disabled = True
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp8" if setup.fp8 else "bf16"
    return [_run_strategy(setup, strategy, reference) for strategy in strategies]


def _run_strategy(setup: _Setup, strategy: str, reference: _Reference) -> StrategyResult:
    """Train a new model for the steps that `_StepRecorder` expects, with a learning rate of 0."""
    model, checked_step = setup.build()
    num_micro_batches = len(checked_step)
    timed_step = [_random_text(setup.cp * TIMED_TOKENS_PER_RANK)] * num_micro_batches
    batches = checked_step + timed_step * (NUM_TIMED_STEPS + 2)
    recorder = _StepRecorder(num_micro_batches)
    # The ring passes blocks of keys on, as in `train`. Those are the transfers that the recorder times.
    cp_handler = TorchContextParallelConfig(cp_comm_strategy="alltoall")
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            parallelism_config=ParallelismConfig(cp_size=setup.cp, cp_handler=cp_handler),
            num_train_epochs=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=num_micro_batches,
            train_sampling_strategy="sequential",
            optim="sgd",
            learning_rate=0,
            max_grad_norm=0,
            bf16=True,
            activation_checkpointing=model.supports_gradient_checkpointing,
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
            log_level="error",
            log_level_replica="error",
        )
        cp_config = ContextParallelConfig(strategy=strategy, thresholds=Thresholds(fp8_features=MIN_FEATURES))
        # Each example of the data set is a batch already.
        trainer = ContextParallelTrainer(
            model, args, lambda examples: examples[0], batches, callbacks=[recorder], cp_config=cp_config
        )
        trainer.remove_callback(transformers.PrinterCallback)
        try:
            trainer.train()
        except UnsupportedError as error:
            return StrategyResult(strategy, "refused", str(error))
    worst_error = max(relative_errors(recorder.gradients, reference.gradients).values())
    limit = (FP8_NOISE_FACTOR if setup.fp8 else NOISE_FACTOR) * reference.noise
    return StrategyResult(
        strategy,
        verdict="exact" if worst_error <= limit else "wrong",
        error=worst_error,
        kernels=trainer.sharded_model.findings.kernels,
        step_ms=statistics.median(recorder.step_ms[2:-1]),
        wire_ms=recorder.wire_ms,
    )


class _StepRecorder(transformers.TrainerCallback):
    """Records a run: the first step gives the gradients, the second warms up, and the last is profiled.

    Attributes:
        gradients: Of the first step, on the host.
        step_ms: For each step, the mean time of a micro-batch.
        wire_ms: For the last step, the mean time of a micro-batch's all-to-all kernels.
    """

    gradients: Gradients
    wire_ms: float

    def __init__(self, num_micro_batches: int) -> None:
        self.num_micro_batches = num_micro_batches
        self.profiler = profile(activities=[ProfilerActivity.CUDA])
        self.step_ms: list[float] = []

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step == state.max_steps - 1:
            self.profiler.start()
        torch.cuda.synchronize()
        self.start_time = time.perf_counter()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **_: object
    ) -> None:
        torch.cuda.synchronize()
        self.step_ms.append(1e3 * (time.perf_counter() - self.start_time) / self.num_micro_batches)
        if state.global_step == 0:
            self.gradients = {name: x.cpu() for name, x in gradients_of(model).items()}
        if state.global_step == state.max_steps - 1:
            self.profiler.stop()
            transfers = [x for x in self.profiler.key_averages() if x.key.startswith("nccl") and "SendRecv" in x.key]
            self.wire_ms = sum(x.device_time_total for x in transfers) / 1e3 / self.num_micro_batches
