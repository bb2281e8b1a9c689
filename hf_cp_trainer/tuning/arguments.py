"""The `TrainingArguments` of a run, with the command's defaults."""

import copy
from collections.abc import Mapping
from dataclasses import fields

import torch
from transformers import TrainingArguments

from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.methods import ARGUMENTS_CLASSES
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.methods import Method, method_class

FLAG_DEFAULTS = {
    "output_dir": "outputs",
    "do_train": True,
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
    # These depend on other flags or on the device. `argument_values` fills them in.
    "learning_rate": None,
    "bf16": None,
    "activation_checkpointing": None,
    "dataloader_num_workers": None,
    "eval_strategy": None,
}


def flag_defaults(method_name: str) -> dict[str, object]:
    """Return the command's defaults for the fields of a method's arguments class, where they are not the class's."""
    return FLAG_DEFAULTS | dict(method_class(method_name).flag_defaults)


def argument_values(method: Method, data: Data, parts: ModelParts) -> dict[str, object]:
    """Return a value for each field of the method's arguments class."""
    flags = method.flags
    on_gpu = torch.cuda.is_available() and not flags.use_cpu
    arguments_class = ARGUMENTS_CLASSES[flags.method].load()
    values = {field.name: getattr(flags, field.name) for field in fields(arguments_class) if field.init}
    dependent_defaults = {
        "learning_rate": method.adapter_learning_rate if flags.lora else method.learning_rate,
        "bf16": (on_gpu or flags.fp8) and not flags.fp16,
        "activation_checkpointing": on_gpu and parts.outer.supports_gradient_checkpointing,
        "dataloader_num_workers": 1,
        "eval_strategy": "steps" if flags.eval_steps else "no",
    }
    for name, default in dependent_defaults.items():
        if values[name] is None:
            values[name] = default
    values["use_cpu"] = not on_gpu
    values["remove_unused_columns"] = False  # the collator needs the raw rows
    values["label_names"] = ["labels"]
    values["include_num_input_tokens_seen"] = "all" if data.collator.packing else "non_padding"
    return values | method.argument_values()


def build_arguments(method: str, values: Mapping[str, object]) -> TrainingArguments:
    """Return the arguments that have these values. On a launched rank, this joins the process group."""
    return ARGUMENTS_CLASSES[method].load()(**copy.deepcopy(values))
