"""`--method dpo` and `--method kto`."""

import random
from types import MappingProxyType

import trl

from hf_cp_trainer.data.files import ExampleId
from hf_cp_trainer.data.preferences import FIRST, DpoCollator, KtoCollator
from hf_cp_trainer.tuning.methods.base import Ingredients
from hf_cp_trainer.tuning.methods.trl import EntryCollator, TrlMethod, TrlTuningTrainer


class DpoTrainer(TrlTuningTrainer, trl.DPOTrainer):
    """TRL's DPO on the command's batches."""


class KtoTrainer(TrlTuningTrainer, trl.KTOTrainer):
    """TRL's KTO on the command's batches."""


class _Preferences(TrlMethod):
    """A method whose trainer takes a collator."""

    unused_options = (*TrlMethod.unused_options, "pad_to_multiple_of")
    trainer_class: type[TrlTuningTrainer]

    def argument_values(self) -> dict[str, object]:
        return {"max_length": None}  # the collator has the limit

    def build_trainer(self, ingredients: Ingredients) -> TrlTuningTrainer:
        collator = EntryCollator(ingredients.all_rows, ingredients.data.collator)
        return self.trainer_class(ingredients, data_collator=collator)


class Dpo(_Preferences):
    """Prefers each row's chosen answer to its rejected one."""

    collator_class = DpoCollator
    config_class = trl.DPOConfig
    trainer_class = DpoTrainer
    sequences_per_entry = 2

    def entries(self, examples: list[ExampleId]) -> list[ExampleId]:
        """Return an entry for each pair."""
        return [example for example in examples if example.cut == FIRST]


class Kto(_Preferences):
    """Learns from single answers that are good or bad. A pair counts as one of each."""

    collator_class = KtoCollator
    config_class = trl.KTOConfig
    trainer_class = KtoTrainer
    # The KL term pairs each prompt of a batch with another's answer.
    flag_defaults = MappingProxyType({"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4})

    def check_arguments(self) -> None:
        super().check_arguments()
        if self.flags.loss_type == "kto" and self.flags.per_device_train_batch_size < 2:
            raise ValueError(
                "KTO compares the answers of a batch. Give a `--per_device_train_batch_size` of 2 or more."
            )

    def entries(self, examples: list[ExampleId]) -> list[ExampleId]:
        """Shuffle the examples once, as TRL does. Its KL term needs the same batches in each epoch."""
        seed = self.flags.seed if self.flags.data_seed is None else self.flags.data_seed
        return random.Random(seed).sample(examples, len(examples))
