"""`verify`: one training step on CPU ranks, compared with the unmodified model on one process."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from torch import Tensor, nn

from hf_cp_trainer.config import ContextParallelConfig, config_or_default
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.model import tolerances
from hf_cp_trainer.plan.batch import IGNORE, Inputs, targets_of
from hf_cp_trainer.verification.ranks import RankError, run_ranks
from hf_cp_trainer.verification.reference import (
    Gradients,
    StepResult,
    gradients_of,
    make_repeatable,
    reference_batches,
    reference_step,
    relative_errors,
)

_NUM_PRINTED_ERRORS = 5


@dataclass(frozen=True)
class Report:
    """What `verify` found.

    It is true only if the verdict is `"exact"`, so `assert verify(...)` works. Printing it shows both losses, the
    five worst gradients and the verdict.

    Attributes:
        verdict: One of four strings.

            - `"exact"`: the loss is within 2e-5, and each gradient within 1e-3, relative.
            - `"wrong"`: they are not. Do not train this model with context parallelism.
            - `"refused"`: the trainer raised an error.
            - `"not checkable"`: the model fails on one process too, rounding alone moves its gradients as far, or a
              rank died or ran out of time.
        reason: For the last two verdicts, the error or the cause. Otherwise it is empty.
        loss: The loss on the ranks, or `None` for the last two verdicts.
        reference_loss: The loss on one process, or `None` for the last two verdicts.
        errors: The relative error of each trainable parameter's gradient, by its name, with the worst first.
        shared: The kinds of media whose tower's work the ranks shared: `"audio"`, `"image"` or `"video"`.
        saved_fraction: The fraction of the batch's tokens that were not computed, because they repeat a prefix.
    """

    verdict: str
    reason: str = ""
    loss: float | None = None
    reference_loss: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    shared: tuple[str, ...] = ()
    saved_fraction: float = 0.0

    def __bool__(self) -> bool:
        return self.verdict == "exact"

    def __str__(self) -> str:
        if self.loss is None:
            return f"{self.verdict.upper()}: {self.reason}"
        worst = list(self.errors.items())[:_NUM_PRINTED_ERRORS]
        lines = [
            f"Loss: {self.loss:.6f} on the ranks, {self.reference_loss:.6f} on one process.",
            f"Worst of {len(self.errors)} gradients (relative error; the limit is {tolerances.VERIFIED_GRADIENT:.0e}):",
            *(f"  {error:.1e}  {name}" for name, error in worst),
            self.verdict.upper(),
        ]
        if self.saved_fraction:
            lines.insert(0, f"Shared prefixes saved {self.saved_fraction:.0%} of the tokens.")
        return "\n".join(lines)


def verify(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    cp: int = 2,
    dp: int = 1,
    tp: int = 1,
    cp_config: ContextParallelConfig | None = None,
    reference: Sequence[Mapping[str, Any]] | None = None,
    timeout: float = 1800,
) -> Report:
    """Check that context parallelism trains a model exactly, on this machine's CPU.

    It runs one training step on `cp * dp * tp` ranks, and one of the unmodified model on a single process. It compares
    the loss and every gradient. Both run in forked processes, in fp32 and without dropout, so `model` is left as it is.
    It needs Linux. Call it before the process has used a GPU or joined a process group.

    Example:
        ```python
        ids = torch.randint(1000, (1, 61))
        report = verify(model, {"input_ids": ids, "labels": ids}, cp=2)
        print(report)
        assert report
        ```

    Args:
        model: The model, on the CPU. It may have PEFT adapters.
        batch: What the collator gives for one step, with `labels` or `shift_labels`. Every replica gets it.
        cp: The number of ranks that split each sequence.
        dp: The number of replicas.
        tp: The number of ranks that split each attention layer and MLP.
        cp_config: The trainer's options, with `ep_size` and `sequence_parallel`.
        reference: The same tokens, as batches that the unmodified model understands. By default they are derived from
            `batch`, which is not possible for a packed batch with media.
        timeout: The seconds after which a run counts as hung.

    Returns:
        The verdict and its figures. A model that fails or is refused gives a report, and no exception.

    Raises:
        ValueError: A size is not positive, the batch is malformed or has no labelled token, or it needs `reference`.
        RuntimeError: This process has used a GPU or joined a process group, and so cannot fork.
    """
    if min(cp, dp, tp) < 1:
        raise ValueError(f"`cp` is {cp}, `dp` is {dp} and `tp` is {tp}. Give positive sizes.")
    if torch.cuda.is_initialized() or dist.is_initialized():
        raise RuntimeError(
            "`verify` forks. Call it in a plain `python` process, before anything has used a GPU. Where torchao is "
            "installed, importing transformers uses one: start Python with `CUDA_VISIBLE_DEVICES=''`."
        )
    cp_config = config_or_default(cp_config)
    _check_labels(batch)

    run_reference = partial(reference_step, model, reference or reference_batches(model, batch))
    try:
        (expected,) = run_ranks(1, run_reference, timeout)
    except RankError as error:
        return Report("not checkable", f"The unmodified model fails on one process. {error.summary}")
    sizes = {"cp_size": cp, "dp_shard_size": dp, "tp_size": tp}
    train_and_compare = partial(_train_and_compare, model, dict(batch), sizes, cp_config, expected)
    try:
        report = run_ranks(cp * dp * tp, train_and_compare, timeout)[0]
    except RankError as error:
        has_raised = bool(error.details)  # and has not died or hung
        return Report("refused" if has_raised else "not checkable", error.summary)

    if report.verdict == "wrong":
        (perturbed,) = run_ranks(1, partial(run_reference, perturb=True), timeout)
        noise = max(relative_errors(perturbed.gradients, expected.gradients).values())
        worst_error = max(report.errors.values())
        is_noisy = noise > tolerances.VERIFIED_GRADIENT / tolerances.NOISE_FACTOR
        if is_noisy and worst_error < tolerances.NOISE_FACTOR * noise:
            return Report("not checkable", f"On one process, rounding alone moves a gradient by {noise:.0e}.")
    return report


def _check_labels(batch: Mapping[str, object]) -> None:
    """Raise unless the batch has a next-token loss."""
    given = [batch.get("labels"), batch.get("shift_labels")]
    if not any(isinstance(labels, Tensor) and labels.ndim == 2 for labels in given):
        raise ValueError("`verify` compares a next-token loss. Give the batch `labels`, a tensor of [batch, length].")
    targets = targets_of(batch)
    if targets is None or (targets == IGNORE).all():
        raise ValueError("No token of the batch is labelled, so there is no loss to compare. Give another batch.")


class _GradientRecorder(transformers.TrainerCallback):
    """Keeps the gradients that the optimizer is about to get."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.gradients: Gradients = {}

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self.gradients = gradients_of(self.model)


def _train_and_compare(
    model: nn.Module, batch: Inputs, sizes: Mapping[str, int], cp_config: ContextParallelConfig, expected: StepResult
) -> Report:
    """Run one step of the trainer on this rank, and compare it with the reference."""
    make_repeatable(model)
    recorder = _GradientRecorder(model)
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            parallelism_config=ParallelismConfig(**sizes),
            max_steps=1,
            per_device_train_batch_size=1,
            optim="sgd",
            max_grad_norm=0,
            use_cpu=True,
            activation_checkpointing=bool(getattr(model, "supports_gradient_checkpointing", False)),
            logging_nan_inf_filter=False,
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            log_level="error",
            log_level_replica="error",
        )
        try:
            # The data set has a dummy example for each replica, which the collator replaces with the batch.
            trainer = ContextParallelTrainer(
                model, args, lambda _: batch, [0] * sizes["dp_shard_size"], cp_config=cp_config
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(recorder)
            loss = trainer.train().training_loss
        except UnsupportedError as error:
            return Report("refused", str(error))

    errors = relative_errors(recorder.gradients, expected.gradients)
    has_same_loss = abs(loss - expected.loss) <= tolerances.VERIFIED_LOSS * abs(expected.loss)
    has_same_gradients = max(errors.values()) <= tolerances.VERIFIED_GRADIENT
    return Report(
        verdict="exact" if has_same_loss and has_same_gradients else "wrong",
        loss=loss,
        reference_loss=expected.loss,
        errors=dict(sorted(errors.items(), key=lambda item: item[1], reverse=True)),
        shared=tuple(sorted(trainer.sharded_model.findings.towers.shared)),
        saved_fraction=trainer.sharded_model.findings.saved_fraction,
    )
