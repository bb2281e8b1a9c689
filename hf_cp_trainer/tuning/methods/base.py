"""What differs between the training methods of `train`."""

import argparse
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import nn
from transformers import TrainingArguments

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.files import ExampleId, Rows
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.options.data import DataOptions, HeldOutOptions
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.source import ModelSource
from hf_cp_trainer.tuning.trainer import TrainerSetup, TuningTrainer


@dataclass(frozen=True)
class Ingredients:
    """What a method builds its trainer of.

    Args:
        setup: What the command has decided.
        model: With its adapters.
        load_reference: Loads the model once more, frozen and without adapters.
        args: Of the method's arguments class.
        data: The rows and their collator.
        survey: What the data check found.
        train_examples: Those of `Method.entries`, as are the next.
        eval_examples: They may be none.
        cp_config: The engine's options.
        replicas: How many there are.
    """

    setup: TrainerSetup
    model: nn.Module
    load_reference: Callable[[], nn.Module]
    args: TrainingArguments
    data: Data
    survey: Survey
    train_examples: list[ExampleId]
    eval_examples: list[ExampleId]
    cp_config: ContextParallelConfig
    replicas: int

    @cached_property
    def all_rows(self) -> Rows:
        """The training entries, and then the held-out ones."""
        return self.data.rows.select([*self.train_examples, *self.eval_examples])


class Method(ABC):
    """A way to learn from the rows. Building it checks the flags that concern the data.

    Attributes:
        collator_class: Makes the examples of a row.
        learning_rate: The default for training all the weights.
        adapter_learning_rate: The default with LoRA.
        flag_defaults: The fields of its arguments class whose default is not the command's usual one.
        sequences_per_entry: The sequences in a batch for each entry of the data set.
        has_reference: Whether its loss compares the model with the one that the run began with.
    """

    collator_class: ClassVar[type[ChatCollator]] = ChatCollator
    learning_rate: ClassVar[float]
    adapter_learning_rate: ClassVar[float]
    flag_defaults: ClassVar[Mapping[str, object]] = {}
    sequences_per_entry: ClassVar[int] = 1
    has_reference: ClassVar[bool] = False

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        if flags.reward and flags.method != "grpo":
            raise ValueError("`--reward` is for `--method grpo`. Add that, or leave it out.")

    def read_data(self, source: ModelSource) -> Data:
        """Open the rows, with this method's collator."""
        held_out = HeldOutOptions.from_flags(self.flags)
        return Data.read(source, self.flags.data, self._data_options(), held_out, self.collator_class)

    def _data_options(self) -> DataOptions:
        return DataOptions.from_flags(self.flags)

    def check_survey(self, data: Data, survey: Survey) -> None:  # noqa: B027
        """Raise for data whose rows are each fine, but cannot be trained on together."""

    def check_arguments(self) -> None:  # noqa: B027
        """Raise for flags of the arguments class that would be ignored."""

    def argument_values(self) -> dict[str, object]:
        """Return the fields of the arguments class that the method sets itself, or whose defaults it works out."""
        return {}

    @property
    def generated_tokens(self) -> int:
        """The most tokens that training appends to an example."""
        return 0

    def entries(self, examples: list[ExampleId]) -> list[ExampleId]:
        """Return the data set's entries for these examples."""
        return examples

    @abstractmethod
    def build_trainer(self, ingredients: Ingredients) -> TuningTrainer:
        """Return the trainer."""
