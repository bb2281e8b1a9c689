"""`--method grpo`."""

import argparse
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch
import trl

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.data.fields import normal
from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.data.layouts import COLUMNS
from hf_cp_trainer.data.prompts import PLAIN_PROMPT, GrpoCollator
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.integrations.trainer.stopping import add_stop_tokens
from hf_cp_trainer.options.data import DataOptions
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.methods.base import Ingredients
from hf_cp_trainer.tuning.methods.rewards import Reward, columns_of, load_reward
from hf_cp_trainer.tuning.methods.trl import ENTRY, Feature, TrlMethod, TrlTuningTrainer

_COLUMNS = "columns"  # the key of an entry's own, which only the reward functions see


@dataclass(frozen=True)
class PromptEntries:
    """Gives TRL a dict for each entry of a batch. All have the same columns, since it reads those of the first.

    The columns are kept apart, since TRL would take `chosen`, `messages` or `image` for a part of the prompt.

    Args:
        rows: By their entries' numbers.
        data_collator: The command's, as in `EntryCollator`.
        columns: Those that the reward functions name. They are `None` for a row that lacks them.
    """

    rows: Rows
    data_collator: GrpoCollator
    columns: Sequence[str]

    def __call__(self, features: Sequence[Feature]) -> list[dict[str, object]]:
        entries = [feature[ENTRY] for feature in features]
        rows = {entry: self.rows[entry] for entry in dict.fromkeys(entries)}
        prompts = {entry: self.data_collator.for_trl(row) for entry, row in rows.items()}
        columns = {entry: self.data_collator.for_rewards(row) for entry, row in rows.items()}
        names = dict.fromkeys([*self.columns, *(key for own in columns.values() for key in own)])
        return [prompts[entry] | {_COLUMNS: _named(columns[entry], names)} for entry in entries]


def _named(columns: Mapping[str, object], names: Iterable[str]) -> dict[str, object]:
    """Return a row's value for each name, in any letter case. TRL gives `prompts` and `completions` itself."""
    return {
        name: columns.get(name, columns.get(normal(name))) for name in names if name not in ("prompts", "completions")
    }


class GrpoTrainer(TrlTuningTrainer, trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's GRPO on the command's prompts."""

    def __init__(self, ingredients: Ingredients, rewards: list[Reward]) -> None:
        collator = ingredients.data.collator
        assert isinstance(collator, GrpoCollator)
        if PLAIN_PROMPT not in ingredients.survey.layouts:
            add_stop_tokens(ingredients.model.generation_config, collator.template)
        super().__init__(ingredients, reward_funcs=rewards)
        columns = [name for reward in rewards for name in columns_of(reward)]
        self.data_collator = PromptEntries(ingredients.all_rows, collator, columns)
        has_escapes = ingredients.survey.counts["escapes"]
        self._prompt_processor = collator.processor_for_escapes() if has_escapes else collator.processor

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Inputs:
        with patched(self, "processing_class", self._prompt_processor):
            return super()._generate_and_score_completions(*args, **kwargs)

    def _calculate_rewards(self, inputs: list[Feature], *args: Any, **kwargs: Any) -> torch.Tensor:
        rows = [entry[_COLUMNS] | {key: x for key, x in entry.items() if key != _COLUMNS} for entry in inputs]
        return super()._calculate_rewards(rows, *args, **kwargs)


class Grpo(TrlMethod):
    """Samples several answers to each prompt, and learns from their rewards."""

    collator_class = GrpoCollator
    config_class = trl.GRPOConfig
    unused_options = (*TrlMethod.unused_options, "chat_template_kwargs")
    # `argument_values` fills them in.
    flag_defaults = MappingProxyType(
        dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"))
    )

    def __init__(self, flags: argparse.Namespace) -> None:
        super().__init__(flags)
        if flags.long_rows == "truncate":
            raise ValueError("A cut would take the end off a question. Give `--long_rows drop`.")
        self.rewards = [load_reward(name) for name in flags.reward or ()]

    def _data_options(self) -> DataOptions:
        """Leave the columns that a reward function names out of the prompt."""
        options = super()._data_options()
        renamed = {normal(pair.partition("=")[0]) for pair in options.columns or ()}
        for_rewards = {normal(name) for reward in self.rewards for name in columns_of(reward)} - COLUMNS - renamed
        return replace(options, ignore_columns=sorted({*for_rewards, *(options.ignore_columns or ())}) or None)

    def check_survey(self, data: Data, survey: Survey) -> None:
        if PLAIN_PROMPT in survey.layouts and len(survey.layouts) > 1:
            raise ValueError("Some prompts are plain text, and others conversations. TRL's GRPO takes only one kind.")
        known = {*survey.ignored, *COLUMNS, *data.rows.columns.renamed, *data.rows.columns.renamed.values()}
        for reward in self.rewards:
            for name, is_required in columns_of(reward).items():
                if is_required and normal(name) not in known:
                    raise ValueError(
                        f"A reward function takes `{name}`, and no row has that column. Rename it with "
                        f"`--columns OLD={name}`. The answer that a row ends with is given as `reference`."
                    )

    def check_arguments(self) -> None:
        super().check_arguments()
        if not self.rewards:
            raise ValueError("`--method grpo` needs a reward. Give `--reward FILE.py:FUNCTION`.")
        if self.flags.num_generations < 2:
            raise ValueError(f"`--num_generations` is {self.flags.num_generations}. Give 2 or more.")

    def argument_values(self) -> dict[str, object]:
        """By default, a replica's step has the answers to one prompt. They are one batch, so they share it."""
        flags = self.flags
        batch_size = flags.per_device_train_batch_size or flags.num_generations
        batches_for_a_prompt = flags.num_generations // math.gcd(batch_size, flags.num_generations)
        eval_generations = flags.num_generations_eval or flags.num_generations
        return {
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": flags.gradient_accumulation_steps or batches_for_a_prompt,
            "per_device_eval_batch_size": flags.per_device_eval_batch_size or eval_generations,
            "include_num_input_tokens_seen": "no",  # TRL counts them
        }

    @property
    def generated_tokens(self) -> int:
        return getattr(self.flags, "max_completion_length", None) or 0  # `inspect` has no such flag

    def build_trainer(self, ingredients: Ingredients) -> GrpoTrainer:
        args = ingredients.args
        prompts_in_a_step = args.per_device_train_batch_size * args.steps_per_generation * ingredients.replicas
        prompts_in_a_step //= args.num_generations
        if len(ingredients.train_examples) < prompts_in_a_step:
            raise ValueError(
                f"A step takes {prompts_in_a_step} prompts, and there are {len(ingredients.train_examples)} to train "
                "on. Lower `--gradient_accumulation_steps` or `--per_device_train_batch_size`."
            )
        _check_images_stay_apart(ingredients)
        return GrpoTrainer(ingredients, self.rewards)


def _check_images_stay_apart(ingredients: Ingredients) -> None:
    """Refuse batches that could have prompts both with and without images, on which TRL fails mid-run."""
    args = ingredients.args
    collator = ingredients.data.collator
    generated = args.per_device_train_batch_size * args.steps_per_generation
    eval_generations = args.num_generations_eval or args.num_generations
    has_one_prompt = args.num_generations % generated == eval_generations % args.per_device_eval_batch_size == 0
    if has_one_prompt or collator.processor is collator.tokenizer:
        return
    if len({bool(collator.read(row).media) for row in ingredients.all_rows}) > 1:
        raise ValueError(
            "Some prompts have images and others none, and TRL's GRPO cannot answer both in one batch. Leave the "
            "batch sizes out, and give `--steps_per_generation 1`."
        )
