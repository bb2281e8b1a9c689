"""Collecting the settings of a run, as values for the flags that would repeat it."""

import argparse
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from enum import Enum
from pathlib import Path

from hf_cp_trainer.options.base import Options
from hf_cp_trainer.options.data import DataOptions
from hf_cp_trainer.options.methods import ARGUMENTS_CLASSES
from hf_cp_trainer.options.model import LoadOptions
from hf_cp_trainer.options.run import RankOptions, RunOptions
from hf_cp_trainer.tuning.arguments import FLAG_DEFAULTS
from hf_cp_trainer.tuning.source import ModelSource, absolute

_UNRECORDED = (
    "hub_token",  # a secret
    "resume",  # a repeat begins at the start
    "resume_from_checkpoint",
    "local_rank",
    # The command sets these itself.
    "remove_unused_columns",
    "label_names",
    "include_num_input_tokens_seen",
)
_AS_GIVEN = ("use_cpu", "dataloader_num_workers")  # their defaults depend on the machine
_ALWAYS_NOTABLE = (
    "method",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "lr_scheduler_type",
    "optim",
    "seed",
)
_NEVER_NOTABLE = ("output_dir", "use_cpu", "eval_strategy")


def resolved_settings(
    flags: argparse.Namespace,
    source: ModelSource,
    groups: Iterable[Options],
    data_flags: Mapping[str, object],
    argument_values: Mapping[str, object],
) -> dict[str, object]:
    """Return every setting by its flag's name, with the defaults filled in and with absolute paths.

    Args:
        flags: The command line.
        source: The model.
        groups: The command's own options, with what the run has chosen for them.
        data_flags: `data` and its options.
        argument_values: The fields of the method's `TrainingArguments`.
    """
    own = {
        "model": absolute(flags.model),
        "data": data_flags["data"],
        "lora_from": flags.lora_from and absolute(flags.lora_from),
        "trust_remote_code": source.trust_remote_code,
        **vars(source.options),
        "method": flags.method,
        "reward": flags.reward and [_absolute_function(name) for name in flags.reward],
    }
    for group in groups:
        own.update(vars(group))
    own.update(data_flags)
    arguments = {name: value for name, value in argument_values.items() if name not in own}
    arguments.update({name: getattr(flags, name) for name in _AS_GIVEN})
    arguments["output_dir"] = str(Path(flags.output_dir).absolute())
    settings = own | arguments
    return {name: _plain(value) for name, value in settings.items() if name not in _UNRECORDED}


def notable_settings(settings: Mapping[str, object]) -> set[str]:
    """Return the names of the settings that a reader wants to see: a few, and all that differ from their defaults."""
    arguments_class = ARGUMENTS_CLASSES[str(settings["method"])].load()
    groups = (arguments_class, LoadOptions, RunOptions, RankOptions, DataOptions)
    defaults = {option.name: _plain(option.default) for group in groups for option in fields(group)} | FLAG_DEFAULTS
    changed = {
        name for name, value in settings.items() if value != defaults.get(name) and (value or defaults.get(name))
    }
    length = "max_steps" if "max_steps" in changed else "num_train_epochs"
    return {*changed, *_ALWAYS_NOTABLE, length} - set(_NEVER_NOTABLE)


def _absolute_function(name: str) -> str:
    file, _, function = name.rpartition(":")
    return f"{absolute(file)}:{function}"


def _plain(value: object) -> object:
    """Return a value that YAML can write."""
    if value is MISSING:  # the default of a field that has a factory
        return None
    return value.value if isinstance(value, Enum) else value
