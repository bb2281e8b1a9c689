"""What the methods that run one of TRL's trainers have in common."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch import nn

from hf_cp_trainer.compat.trl import references_made_by
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.conversation import PlainText
from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.tuning.methods.base import Ingredients, Method
from hf_cp_trainer.tuning.trainer import TuningTrainer

ENTRY = "entry"  # the one column of the data sets that TRL gets
Feature = dict[str, Any]  # a row of such a data set
# TRL's options for loading models and preparing data, which the command does itself.
_UNUSED_OPTIONS = ("model_init_kwargs", "dataset_num_proc", "truncation_mode", "padding_free", "pad_token")
# The beginnings of TRL's options that change no update.
_UNRECORDED_OPTIONS = ("log_", "num_completions_to_print", "vllm_server", "vllm_group", "precompute_", "activation_")


@dataclass(frozen=True)
class EntryCollator:
    """Makes the batch of the rows that some entries stand for, with the columns that TRL has added to those.

    Args:
        rows: By their entries' numbers.
        data_collator: The command's, under the name by which `Trainer`'s own wrapper holds a collator.
    """

    rows: Rows
    data_collator: ChatCollator

    def __call__(self, features: Sequence[Feature]) -> Inputs:
        batch = self.data_collator([self.rows[feature[ENTRY]] for feature in features])
        for key in features[0].keys() - {ENTRY}:
            batch[key] = torch.tensor([feature[key] for feature in features])
        return batch


class TrlTuningTrainer(TuningTrainer):
    """Gives a TRL trainer data sets of row numbers, so that the command's own collator makes its batches.

    TRL would tokenize the rows itself, and cut them to its `max_length`.

    Args:
        ingredients: What it is built of.
        arguments: Further ones of TRL's trainer.
    """

    def __init__(self, ingredients: Ingredients, **arguments: Any) -> None:
        data = ingredients.data
        num_train = len(ingredients.train_examples)
        self._has_plain_text = isinstance(data.collator.read(ingredients.all_rows[0]), PlainText)
        eval_entries = list(range(num_train, len(ingredients.all_rows)))
        if hasattr(ingredients.model, "peft_config"):
            _allow_reference_adapter(ingredients.model)
        with references_made_by(type(self), ingredients.load_reference, self._shard_reference):
            super().__init__(
                ingredients.setup,
                model=ingredients.model,
                args=ingredients.args,
                train_dataset=Dataset.from_dict({ENTRY: range(num_train)}),
                eval_dataset=Dataset.from_dict({ENTRY: eval_entries}) if eval_entries else None,
                processing_class=data.collator.processor,
                cp_config=ingredients.cp_config,
                **arguments,
            )

    def _shard_reference(self, model: nn.Module) -> None:
        """Shard the reference model by layer, as the policy is."""
        self.accelerator.sharded(model.requires_grad_(False))
        self.accelerator.prepare(model)

    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        return dataset

    def _cp_trains_on_plain_text(self) -> bool:
        return self._has_plain_text

    def _cp_training_settings(self) -> Settings:
        own_fields = vars(type(self.args))["__annotations__"]
        names = [name for name in own_fields if not name.startswith(("_", *_UNRECORDED_OPTIONS))]
        values = {name: self._setup.description.settings.get(name) for name in names}
        return {**super()._cp_training_settings(), **values}


def _allow_reference_adapter(model: nn.Module) -> None:
    """Let TRL copy the adapter as its reference, and keep that copy out of what is saved.

    A rank that gets its weights only as they are sharded has nothing to copy from, so it is given zeros.
    """
    for weight in trainable(model):
        if weight.is_meta:
            torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros_like(weight, device="cpu")))
    model.save_pretrained = partial(model.save_pretrained, selected_adapters=["default"])  # type: ignore


class TrlMethod(Method):
    """A method of TRL's.

    Attributes:
        unused_options: The fields of TRL's config that have no effect under the command.
    """

    learning_rate = 1e-6  # TRL's
    adapter_learning_rate = 1e-5
    has_reference = True
    unused_options: ClassVar[Sequence[str]] = _UNUSED_OPTIONS
    config_class: ClassVar[type]

    def __init__(self, flags: argparse.Namespace) -> None:
        super().__init__(flags)
        for name in ("pack_length", "packing"):
            if getattr(flags, name):
                raise ValueError(f"`--method {flags.method}` pads its batches. Leave `--{name}` out.")
        if flags.long_rows == "split":
            raise ValueError(f"`--method {flags.method}` cannot split a row. Give `--long_rows drop`.")

    def check_arguments(self) -> None:
        for option in fields(self.config_class):
            if option.name in self.unused_options and getattr(self.flags, option.name) != option.default:
                raise ValueError(f"The command loads the model and reads the rows itself. Leave `--{option.name}` out.")
