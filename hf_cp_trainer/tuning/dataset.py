"""The rows of a run, with the collator that makes their examples for its model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from importlib import metadata

from hf_cp_trainer.data import cache
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.files import ExampleId, Rows
from hf_cp_trainer.data.inventory import Inventory
from hf_cp_trainer.data.mixture import Mixture, Portion, examples_of
from hf_cp_trainer.data.survey import Survey, Surveyor
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.integrations.trainer.run_settings import FINGERPRINT_DIGITS
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.options.data import DataOptions, HeldOutOptions
from hf_cp_trainer.tuning.data_names import absolute_names, open_mixture
from hf_cp_trainer.tuning.processor import load_processor
from hf_cp_trainer.tuning.source import absolute

SURVEY_FORMAT = 2  # a cached check of another format is made again
# The result of the data check depends on their versions.
_LIBRARIES = ("hf-cp-trainer", "transformers", "tokenizers", "jinja2", "av", "pillow", "datasets")
# The fingerprints of the data and the template cover these options, or they change no example.
_UNRECORDED_OPTIONS = ("chat_template", "dataset_config", "dataset_split", "media_dir", "check_media")


@dataclass(frozen=True)
class Data:
    """A run's rows, and the collator that makes their examples for its model. Those for evaluation come last."""

    rows: Rows
    collator: ChatCollator
    options: DataOptions
    held_out_options: HeldOutOptions
    mixture: Mixture

    @classmethod
    def read(
        cls,
        model: Pretrained,
        names: Sequence[str],
        options: DataOptions,
        held_out: HeldOutOptions | None = None,
        collator_class: type[ChatCollator] = ChatCollator,
    ) -> "Data":
        """Open the rows and the model's processor. No row is checked until `survey`."""
        if not options.check_media and (options.pack_length or options.long_rows == "drop"):
            raise ValueError("Packing and dropping need every row's length. Leave `--no_check_media` out.")
        max_length = min(filter(None, (options.max_length, options.pack_length)), default=None)
        if max_length is None and options.long_rows != "error":
            raise ValueError(f"`--long_rows {options.long_rows}` needs a limit. Give `--max_length`.")
        held_out = held_out or HeldOutOptions(eval_rows=0)
        rows, mixture = open_mixture(names, options, held_out)
        collator = collator_class(
            load_processor(model, options.processor_options, options.chat_template),
            packing=options.packing or bool(options.pack_length),
            max_length=max_length,
            truncate=options.long_rows == "truncate",
            split_text=options.long_rows == "split",
            media_first=options.media_first,
            video_frames=options.video_frames,
            video_fps=options.video_fps,
            video_tokens=options.video_tokens,
        )
        return cls(rows, collator, options, held_out, mixture)

    @property
    def fingerprint(self) -> str:
        """A hash of the rows and their media files, which is the same in any folder and with any library's version."""
        return self._inventory.fingerprint

    @property
    def settings(self) -> Settings:
        """The fingerprint and the options that decide the examples, for the run's record."""
        options = {name: value for name, value in vars(self.options).items() if name not in _UNRECORDED_OPTIONS}
        mixture = [f"{part.size}{part.name.suffix}" for part in self.mixture.ingredients if not part.evaluates]
        evaluation = [f"{part.size}{part.name.suffix}" for part in self.mixture.ingredients if part.evaluates]
        return options | {
            "DATA's fingerprint": self.fingerprint[:FINGERPRINT_DIGITS],
            "DATA's rows, counts and weights": mixture,
            "eval_data's rows, counts and weights": evaluation,
        }

    def survey(self, rank: int = 0, ranks: int = 1) -> Survey:
        """Check one rank's share of the rows, unless the same data have been checked with the same settings.

        Bad rows raise once all are known: here if there is one rank, and otherwise in `Survey.joined`.
        """
        key = cache.digest("survey", SURVEY_FORMAT, self._inventory.stamp, self._settings_digest, rank, ranks)
        if stored := cache.load(key):
            share = Survey.from_json(stored, self.rows)
        else:
            drops_long_rows = self.options.long_rows == "drop"
            skips_bad_rows = self.options.bad_rows == "skip"
            surveyor = Surveyor(self.rows, self.collator, self.options.check_media, drops_long_rows, skips_bad_rows)
            share = surveyor.survey(range(rank, len(self.rows), ranks), self._inventory.has_media, rank == 0)
            # A check that stops the run is not kept, since a URL may answer the next time.
            if not share.bad_rows or (skips_bad_rows and share.lengths):
                cache.store(key, share.to_json())
        return Survey.joined([share]) if ranks == 1 else share

    def longest_example(self, survey: Survey) -> int:
        """Return the tokens of the longest example. If media were not measured, it may be as long as the limit."""
        longest = max(survey.known_lengths, default=1)
        has_unmeasured_media = None in survey.lengths.values()
        return (self.collator.max_length or longest) if has_unmeasured_media else longest

    def portions(self, survey: Survey) -> list[Portion]:
        """Return what is trained and evaluated on, for each `DATA` argument and each source for evaluation."""
        if not survey.lengths:
            raise ValueError("Every row is over the length limit. Raise `--max_length`.")
        return self.mixture.portions(self.rows, survey.lengths)

    def split(self, survey: Survey) -> tuple[list[ExampleId], list[ExampleId]]:
        """Return the examples of an epoch, which may repeat, and those to evaluate on."""
        portions = self.portions(survey)
        train = examples_of(unit for portion in portions for unit in portion.train)
        return train, examples_of(unit for portion in portions for unit in portion.evaluation)

    def count_held_out(self, survey: Survey) -> int:
        """Return how many rows of `DATA` are held out, as `--eval_rows` counts them."""
        return sum(len(portion.evaluation) for portion in self.portions(survey) if not portion.ingredient.evaluates)

    def flags_to_repeat(self, names: Sequence[str], survey: Survey) -> dict[str, object]:
        """Return `data` and the options that give the same examples in any working directory, for `run.yaml`."""
        paths = {
            "data": absolute_names(names),
            "eval_data": self.held_out_options.eval_data and absolute_names(self.held_out_options.eval_data),
            "chat_template": self.options.chat_template and absolute(self.options.chat_template),
            "media_dir": self.options.media_dir and [absolute(folder) for folder in self.options.media_dir],
        }
        uses_validation = any(ingredient.has_validation for ingredient in self.mixture.ingredients)
        eval_rows = None if uses_validation else self.count_held_out(survey)  # a number would turn that split off
        return vars(self.options) | vars(self.held_out_options) | paths | {"eval_rows": eval_rows}

    @cached_property
    def _inventory(self) -> Inventory:
        return Inventory.take(self.rows, self.collator.read, self._settings_digest)

    @cached_property
    def _settings_digest(self) -> str:
        """A hash of all that the result of the data check depends on, besides the data."""
        processor = self.collator.processor
        tokenizer = self.collator.tokenizer
        vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        vocabulary |= {"truncation": None, "padding": None}  # each call of the tokenizer sets these
        shows_date = "strftime_now" in str(processor.chat_template)
        return cache.digest(
            vars(self.options),
            type(self.collator).__name__,
            [_version(library) for library in _LIBRARIES],
            [type(tokenizer).__name__, vocabulary, tokenizer.special_tokens_map, tokenizer.split_special_tokens],
            [tokenizer.chat_template, processor.chat_template],
            None if processor is tokenizer else processor.to_json_string(),
            date.today() if shows_date else None,
        )


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
