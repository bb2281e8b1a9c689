"""Refusing flags that would be ignored, or would fail only after the weights are loaded."""

import argparse
import copy
import json

import torch
from torch import nn
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations

from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.errors import summarize
from hf_cp_trainer.integrations.accelerate.fp8 import check_fp8_available
from hf_cp_trainer.layers.fp8.recipe import Fp8Recipe
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning.source import ModelSource

POSITIVE_FLAGS = ("gradient_accumulation_steps", "per_device_train_batch_size", "per_device_eval_batch_size")
SCHEDULES_WITHOUT_KWARGS = ("constant", "constant_with_warmup")  # `get_scheduler` drops them


def check_flags(flags: argparse.Namespace, has_gpus: bool) -> None:
    """Make the checks that need neither the model nor the data."""
    if flags.method == "sft" and flags.metric_for_best_model not in (None, "loss", "eval_loss"):
        raise ValueError(f"`--metric_for_best_model` is {flags.metric_for_best_model}. The only metric is `loss`.")
    if flags.use_liger_kernel and not has_gpus:
        raise ValueError("`--use_liger_kernel` needs a GPU. Leave it out.")
    _check_run_length(flags)
    _check_sampling(flags)
    _check_reporters(flags)
    if isinstance(flags.lr_scheduler_kwargs, str):
        _check_json_object("lr_scheduler_kwargs", flags.lr_scheduler_kwargs)


def check_fp8(flags: argparse.Namespace, source: ModelSource, parts: ModelParts, has_gpus: bool) -> None:
    """Refuse `--fp8` where it cannot run, or would do nothing. The model of `parts` needs no weights."""
    if flags.fp16 or flags.bf16 is False:
        raise ValueError("With `--fp8`, all but the linear layers runs in bf16. Leave out `--fp16` or `--bf16 false`.")
    if source.stays_quantized():
        raise ValueError("`--fp8` needs unquantized weights. Leave it out for `--load_in_4bit` or a quantized MODEL.")
    check_fp8_available(has_gpus)
    Fp8Recipe(Thresholds.fp8_features).check(parts)


def check_optimization(args: TrainingArguments, model: nn.Module) -> None:
    """Try the arguments of the schedule and the optimizer. `model` needs no weights."""
    _check_schedule_kwargs(args)
    if args.optim_args:
        _check_optim_args(args, model)


def check_batches(args: TrainingArguments, num_train: int, num_eval: int, replicas: int, is_packed: bool) -> None:
    """Refuse a run that would have no batch to train on, or none for the evaluation that it asks for."""
    if args.eval_strategy != "no" and not num_eval:
        raise ValueError("The run is to evaluate, and no row is held out. Give `--eval_rows`.")
    global_batch_size = args.per_device_train_batch_size * replicas
    if args.dataloader_drop_last and not is_packed and num_train < global_batch_size:
        raise ValueError(
            f"`--dataloader_drop_last` would drop all {num_train} examples, since the replicas take "
            f"{global_batch_size} at a time. Leave it out."
        )


def _check_run_length(flags: argparse.Namespace) -> None:
    """Refuse a run of no steps, and steps of no examples."""
    if not flags.do_train:
        raise ValueError("`--do_train` is false, and this command always trains. To check the data, use `inspect`.")
    for name in POSITIVE_FLAGS:
        if getattr(flags, name) is not None and getattr(flags, name) < 1:
            raise ValueError(f"`--{name}` is {getattr(flags, name)}. Give 1 or more.")
    if flags.max_steps == 0:
        raise ValueError("`--max_steps` is 0. Give 1 or more, or leave it out.")
    if flags.max_steps < 0 and not flags.num_train_epochs > 0:
        raise ValueError(f"`--num_train_epochs` is {flags.num_train_epochs:g}. Give more than 0.")


def _check_sampling(flags: argparse.Namespace) -> None:
    """Refuse batch sizes and orders that packs would overrule, and orders that need the examples' lengths."""
    strategy = flags.train_sampling_strategy
    if flags.pack_length and flags.per_device_train_batch_size != 1:
        raise ValueError(
            "With `--pack_length`, a batch is one pack. Leave `--per_device_train_batch_size` out, and raise "
            "`--pack_length` or `--gradient_accumulation_steps`."
        )
    if flags.pack_length and strategy != "random":
        raise ValueError(
            "With `--pack_length`, the packs come in a random order. Leave `--train_sampling_strategy` out."
        )
    if strategy not in ("random", "sequential"):
        raise ValueError(f"`--train_sampling_strategy {strategy}` needs tokenized rows. Use `--pack_length` instead.")


def _check_reporters(flags: argparse.Namespace) -> None:
    reporters = [flags.report_to] if isinstance(flags.report_to, str) else flags.report_to
    available = [*get_available_reporting_integrations(), "none"]
    for name in reporters or ():
        if name not in (*available, "all"):
            raise ValueError(
                f"`--report_to {name}` is not installed. Install that package, or choose from: {', '.join(available)}."
            )


def _check_json_object(name: str, text: str) -> None:
    try:
        is_object = isinstance(json.loads(text), dict)
    except ValueError:
        is_object = False
    if not is_object:
        raise ValueError(f"`--{name}` is {text}. Give a JSON object.")


def _check_schedule_kwargs(args: TrainingArguments) -> None:
    """Build the schedule for a stand-in optimizer."""
    name = args.lr_scheduler_type.value
    if args.lr_scheduler_kwargs and name in SCHEDULES_WITHOUT_KWARGS:
        raise ValueError(f"`--lr_scheduler_type {name}` ignores `--lr_scheduler_kwargs`. Leave that out.")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    try:
        get_scheduler(name, optimizer, 0, max(args.max_steps, 1), copy.copy(args.lr_scheduler_kwargs))
    except (TypeError, ValueError) as error:
        raise ValueError(f"`--lr_scheduler_kwargs` do not suit the {name} schedule. {summarize(error)}") from None


def _check_optim_args(args: TrainingArguments, model: nn.Module) -> None:
    """Refuse a key that the optimizer ignores: one whose value can be nonsense without any effect."""

    def describe_optimizer(optim_args: str) -> str:
        changed = copy.copy(args)
        changed.optim_args = optim_args
        try:
            return repr(Trainer.get_optimizer_cls_and_kwargs(changed, model))
        except (ValueError, AttributeError) as error:
            return summarize(error)

    pairs = [pair.split("=") for pair in args.optim_args.replace(" ", "").split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"`--optim_args` is {args.optim_args}. Give KEY=VALUE, with commas between several.")
    Trainer.get_optimizer_cls_and_kwargs(args, model)  # raises for a bad value, or a missing package
    without_args = describe_optimizer("")
    for key, _ in pairs:
        if describe_optimizer(f"{key}=nonsense") == without_args:
            raise ValueError(f"`--optim_args` has `{key}`, which `--optim {args.optim.value}` ignores. Leave it out.")
