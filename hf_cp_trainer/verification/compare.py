"""One training step on CPU ranks, against the unmodified model on one process."""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import plain_name
from hf_cp_trainer.compat.transformers import attention_replaced
from hf_cp_trainer.config import ContextParallelConfig, config_or_default
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.plan.batch import IGNORE, Conventions, Inputs, labels_for, parse_batch, targets_of
from hf_cp_trainer.verification.ranks import RankError, run_ranks

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 2e-5, 1e-3
_Step = tuple[float, dict[str, Tensor]]


@dataclass(frozen=True)
class Report:
    """What `verify` found. It is true only when the verdict is `"exact"`.

    Args:
        verdict: `"exact"`; `"wrong"`; `"refused"`, if the trainer raised; or `"not checkable"`, if one process did,
            or if a rank died or ran out of time.
        reason: The error, for the last two.
        loss: The loss on the ranks.
        reference_loss: The loss on one process.
        errors: The relative error of each trainable parameter's gradient, the worst first.
        shared: The kinds of media whose tower's work the ranks shared.
    """

    verdict: str
    reason: str = ""
    loss: float | None = None
    reference_loss: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    shared: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict == "exact"

    def __str__(self) -> str:
        if self.loss is None:
            return f"{self.verdict.upper()}: {self.reason}"
        worst = [f"  {error:.1e}  {name}" for name, error in list(self.errors.items())[:5]]
        return "\n".join([
            f"Loss: {self.loss:.6f} on the ranks, {self.reference_loss:.6f} on one process.",
            f"Worst of {len(self.errors)} gradients (relative error; the limit is {GRADIENT_TOLERANCE:.0e}):", *worst,
            self.verdict.upper(),
        ])  # fmt: skip


def verify(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    cp: int = 2,
    dp: int = 1,
    cp_config: ContextParallelConfig | None = None,
    reference: Sequence[Mapping[str, Any]] | None = None,
    timeout: float = 1800,
) -> Report:
    """Compare the loss and every gradient of one step on `cp * dp` CPU ranks with those of one plain process.

    Both run in forked processes, in fp32 and without dropout, so `model` is left as it is. Call this before the
    process has used a GPU or joined a process group.

    Args:
        model: The model, on the CPU.
        batch: What the collator gives for one step, with labels. Every replica gets it.
        cp: The number of ranks that split each row.
        dp: The number of replicas.
        cp_config: The trainer's options.
        reference: The same tokens as batches that the plain model understands. A packed batch with media needs it.
        timeout: The seconds after which a run counts as hung.
    """
    if min(cp, dp) < 1:
        raise ValueError(f"`cp` is {cp} and `dp` is {dp}. Give positive sizes.")
    if torch.cuda.is_initialized() or dist.is_initialized():
        raise RuntimeError("`verify` forks. Call it in a plain `python` process, before anything has used a GPU.")
    cp_config = config_or_default(cp_config)
    if not any(isinstance(x := batch.get(key), Tensor) and x.ndim == 2 for key in ("labels", "shift_labels")):
        raise ValueError("`verify` compares a next-token loss. Give the batch `labels`, a tensor of [rows, tokens].")
    if (targets := targets_of(batch)) is None or (targets == IGNORE).all():
        raise ValueError("No token of the batch is labelled, so there is no loss to compare. Give another batch.")
    plain_step = partial(plain_step_of, model, reference or _apart(model, batch))
    try:
        (want,) = run_ranks(1, plain_step, timeout)
    except RankError as error:
        return Report("not checkable", f"The unmodified model fails on one process. {error.summary}")
    try:
        report = run_ranks(cp * dp, partial(_compare, model, dict(batch), cp, dp, cp_config, want), timeout)[0]
    except RankError as error:
        return Report("refused" if error.details else "not checkable", error.summary)
    if report.verdict == "wrong":
        noise = max(relative_errors(run_ranks(1, partial(plain_step, nudge=True), timeout)[0][1], want[1]).values())
        if noise > GRADIENT_TOLERANCE / 3 and max(report.errors.values()) < 3 * noise:
            return Report("not checkable", f"On one process, rounding alone moves a gradient by {noise:.0e}.")
    return report


def _outer(model: nn.Module) -> Any:
    return next((module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)), model)


def _apart(model: nn.Module, batch: Mapping[str, Any]) -> list[Inputs]:
    """Rewrite the batch for the plain model, with each packed document on its own."""
    parsed = parse_batch(batch, Conventions(own_padding_mask="padding_mask" in parameters(_outer(model).forward)))
    plain, documents = dict(parsed.inputs), parsed.segments
    if (targets := plain.pop("shift_labels", None)) is not None:
        plain["labels"] = labels_for(targets)
    if not documents.is_packed:
        return [plain]
    per_token = {key: x for key, x in plain.items() if isinstance(x, Tensor)}
    if any(x.shape[:2] != documents.shape for x in per_token.values()):
        raise ValueError("The batch is packed and has media. Give `reference`: the same documents as unpacked batches.")
    chosen = [(documents.ids == number) & documents.non_padding for number in documents.ids.unique()]
    return [plain | {key: x[tokens][None] for key, x in per_token.items()} for tokens in chosen]


def make_repeatable(model: nn.Module) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    model.float().train().zero_grad()
    for owner in [x for module in model.modules() for x in (module, getattr(module, "config", module))]:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            is_rate = any(word in name for word in ("drop", "jitter")) or (
                name == "p" and "Drop" in type(owner).__name__
            )
            if is_rate and isinstance(value, float):
                vars(owner)[name] = 0.0
            elif name == "use_cache":  # as `Trainer` does
                vars(owner)[name] = False


def gradients_of(model: nn.Module) -> dict[str, Tensor]:
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            grad: Any = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            found[plain_name(name)] = getattr(grad, "full_tensor", grad.detach)().clone()
    return found


def relative_errors(got: Mapping[str, Tensor], want: Mapping[str, Tensor]) -> dict[str, float]:
    norms = {name: x.double().norm() for name, x in want.items()}
    floor = 1e-3 * torch.stack(list(norms.values())).norm()  # for those that are zero but for rounding
    return {n: float((got[n] - x).double().norm().nan_to_num(torch.inf) / (norms[n] + floor)) for n, x in want.items()}


def plain_step_of(
    model: nn.Module, batches: Sequence[Mapping[str, Any]], nudge: bool = False, dtype: torch.dtype = torch.float32
) -> _Step:
    make_repeatable(model)
    for parameter in model.parameters():  # RoPE's buffers stay in fp32, as they do when a model is loaded
        parameter.data = parameter.data.to(dtype)
    for parameter in model.parameters() if nudge else ():  # by about its last bit
        parameter.data = parameter.data * (1 + 1e-7 * torch.randn_like(parameter))
    with attention_replaced(_outer(model).config.get_text_config(), "eager"):
        counts = [int((batch["labels"][:, 1:] != IGNORE).sum()) for batch in batches]
        scored = [(batch, count / sum(counts)) for batch, count in zip(batches, counts, strict=True) if count]
        loss = torch.stack([model(**batch)["loss"] * share for batch, share in scored]).sum()
        loss.backward()
        with torch.no_grad():
            again = sum(model(**batch)["loss"] * share for batch, share in scored)
    gradients = gradients_of(model)
    if not all(x.isfinite().all() for x in (loss, *gradients.values())):
        raise ValueError("Its loss or a gradient is not finite.")
    if abs(again - loss) > LOSS_TOLERANCE * loss:
        raise ValueError("It gives another loss each time, even without dropout.")
    return loss.item(), gradients


def _compare(model: nn.Module, batch: Inputs, cp: int, dp: int, options: Any, want: _Step) -> Report:
    make_repeatable(model)
    got: dict[str, Tensor] = {}

    class Capture(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            got.update(gradients_of(model))

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder, max_steps=1, per_device_train_batch_size=1, optim="sgd", max_grad_norm=0, use_cpu=True,
            activation_checkpointing=bool(getattr(model, "supports_gradient_checkpointing", False)),
            parallelism_config=ParallelismConfig(cp_size=cp, dp_shard_size=dp), logging_nan_inf_filter=False,
            remove_unused_columns=False, save_strategy="no", report_to=[], disable_tqdm=True, log_level="error",
            log_level_replica="error",
        )  # fmt: skip
        try:
            trainer = ContextParallelTrainer(model, args, lambda _: batch, [0] * dp, cp_config=options)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(Capture())
            loss = trainer.train().training_loss
        except UnsupportedError as error:
            return Report("refused", str(error))
    errors = relative_errors(got, want[1])
    exact = abs(loss - want[0]) <= LOSS_TOLERANCE * abs(want[0]) and max(errors.values()) <= GRADIENT_TOLERANCE
    worst_first, shared = (
        dict(sorted(errors.items(), key=lambda x: -x[1])),
        trainer.sharded_model.findings.towers.shared,
    )
    return Report("exact" if exact else "wrong", "", loss, want[0], worst_first, tuple(sorted(shared)))
