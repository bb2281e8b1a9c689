"""A model that is to be evaluated: all that can be found and checked before its weights load."""

import argparse
from dataclasses import dataclass, fields

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from hf_cp_trainer.data.template import Processor
from hf_cp_trainer.evaluation.needle import NeedleTest
from hf_cp_trainer.evaluation.positions import LossTest
from hf_cp_trainer.model.loading import find_file, skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.options.data import DataOptions
from hf_cp_trainer.options.model import LoadOptions
from hf_cp_trainer.tuning.context import has_position_table, past_the_limit
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.lora import add_saved_adapter
from hf_cp_trainer.tuning.processor import load_processor
from hf_cp_trainer.tuning.run_file import recorded_preparation
from hf_cp_trainer.tuning.source import ModelSource

_WEIGHT_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


@dataclass
class Subject:
    """A model, and the tests that it gets.

    Args:
        name: As the user gave it.
        source: The model.
        parts: Those of the model, built without weights.
        processor: Its own.
        data: The rows with a collator for this model, if there is `DATA`.
        loss_test: Set once the rows are checked, if their loss is measured.
        needle_test: Set if there is one.
    """

    name: str
    source: ModelSource
    parts: ModelParts
    processor: Processor
    data: Data | None
    loss_test: LossTest | None = None
    needle_test: NeedleTest | None = None

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "Subject":
        """Find `MODEL` and open `DATA`. Raise if the model cannot be loaded, or cannot be split."""
        source = ModelSource.from_flags(flags)
        source.extended_to(flags.max_length or 0)  # so that a bad flag for RoPE shows before the data check
        parts = ModelParts.of(skeleton(source.config()))
        check_model(parts)
        _check_weights(source)
        name = f"{flags.model} + {flags.lora_from}" if flags.lora_from else flags.model
        if not flags.data:
            return cls(name, source, parts, load_processor(source, flags.processor_options, flags.chat_template), None)
        data = Data.read(source, flags.data, DataOptions.from_flags(flags))
        return cls(name, source, parts, data.collator.processor, data)

    @property
    def longest_example(self) -> int:
        """The tokens of the longest example or prompt."""
        longest_prompt = max(self.needle_test.grid.lengths) if self.needle_test else 0
        return max(self.loss_test.longest_example if self.loss_test else 0, longest_prompt)

    @property
    def longest_batch(self) -> int:
        return max(self.loss_test.longest_batch if self.loss_test else 0, self.longest_example)

    def check_length(self) -> None:
        """Refuse a sequence that is past the end of a learnt table of positions."""
        config = self.source.config()
        if (refusal := past_the_limit(config, self.longest_example)) and has_position_table(config):
            is_prompt = self.needle_test and self.longest_example in self.needle_test.grid.lengths
            remedy = "Give shorter `--lengths`." if is_prompt else "Give `--max_length` and `--long_rows`."
            raise ValueError(f"{self.name}: {refusal} {remedy}")


def flags_of_compared(flags: argparse.Namespace) -> argparse.Namespace:
    """Return the flags for the model of `--compare`: the same for the data, and none of those that change `MODEL`.

    What the run that made this model has recorded fills in the flags that have no value.
    """
    unchanged = {option.name: option.default for option in fields(LoadOptions)}
    own = argparse.Namespace(**vars(flags) | unchanged | {"model": flags.compare, "lora_from": None})
    for name, value in recorded_preparation(own).items():
        setattr(own, name, getattr(own, name) or value)
    return own


def _check_weights(source: ModelSource) -> None:
    """Refuse a model that has no file of weights, and an adapter that does not fit it."""
    config = source.config()
    names = filter(None, (getattr(config, "transformers_weights", None), *_WEIGHT_FILES))
    if not any(find_file(source.name, name) for name in names):
        raise ValueError(f"{source.name} has no `{SAFE_WEIGHTS_NAME}`, or other weights. Give a complete checkpoint.")
    if source.adapter:
        add_saved_adapter(skeleton(config), source.adapter, is_trainable=False)
