"""The rows of a run, with the collator that makes their examples for its model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from importlib import metadata

from hf_cp_trainer.data import cache
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.files import ExampleId, Rows, open_rows
from hf_cp_trainer.data.inventory import Inventory
from hf_cp_trainer.data.survey import Survey, Surveyor
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.integrations.trainer.run_settings import FINGERPRINT_DIGITS
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.options.data import DataOptions, HeldOutOptions
from hf_cp_trainer.tuning.processor import load_processor
from hf_cp_trainer.tuning.source import absolute

MAX_DEFAULT_EVAL_ROWS = 64
SURVEY_FORMAT = 1  # a cached check of another format is made again
# The result of the data check depends on their versions.
_LIBRARIES = ("hf-cp-trainer", "transformers", "tokenizers", "jinja2", "av", "pillow", "datasets")
# The fingerprints of the data and the template cover these options, or they change no example.
_UNRECORDED_OPTIONS = ("chat_template", "dataset_config", "dataset_split", "media_dir", "check_media")


@dataclass(frozen=True)
class Data:
    """A run's rows, and the collator that makes their examples for its model."""

    rows: Rows
    collator: ChatCollator
    options: DataOptions
    held_out_options: HeldOutOptions

    @classmethod
    def read(
        cls, model: Pretrained, names: Sequence[str], options: DataOptions, held_out: HeldOutOptions | None = None
    ) -> "Data":
        """Open the rows and the model's processor. No row is checked until `survey`."""
        if not options.check_media and (options.pack_length or options.long_rows == "drop"):
            raise ValueError("Packing and dropping need every row's length. Leave `--no_check_media` out.")
        max_length = min(filter(None, (options.max_length, options.pack_length)), default=None)
        if max_length is None and options.long_rows != "error":
            raise ValueError(f"`--long_rows {options.long_rows}` needs a limit. Give `--max_length`.")
        (data,) = names
        rows = open_rows(
            data,
            options.dataset_config,
            options.dataset_split,
            options.streamed_rows,
            options.media_dir,
            _parse_columns(options),
        )
        collator = ChatCollator(
            load_processor(model, options.processor_options, options.chat_template),
            packing=options.packing or bool(options.pack_length),
            max_length=max_length,
            truncate=options.long_rows == "truncate",
            media_first=options.media_first,
            video_frames=options.video_frames,
            video_fps=options.video_fps,
            video_tokens=options.video_tokens,
        )
        return cls(rows, collator, options, held_out or HeldOutOptions(eval_rows=0))

    @property
    def fingerprint(self) -> str:
        """A hash of the rows and their media files, which is the same in any folder and with any library's version."""
        return self._inventory.fingerprint

    @property
    def settings(self) -> Settings:
        """The fingerprint and the options that decide the examples, for the run's record."""
        options = {name: value for name, value in vars(self.options).items() if name not in _UNRECORDED_OPTIONS}
        return options | {"DATA's fingerprint": self.fingerprint[:FINGERPRINT_DIGITS]}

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

    def split(self, survey: Survey) -> tuple[list[ExampleId], list[ExampleId]]:
        """Return the examples to train on, and those to evaluate on."""
        return held_out(survey, self.held_out_options.eval_rows)

    def flags_to_repeat(self, names: Sequence[str], survey: Survey) -> dict[str, object]:
        """Return `data` and the options that give the same examples in any working directory, for `run.yaml`."""
        paths = {
            "data": [absolute(name) for name in names],
            "chat_template": self.options.chat_template and absolute(self.options.chat_template),
            "media_dir": self.options.media_dir and [absolute(folder) for folder in self.options.media_dir],
        }
        eval_rows = len({example.row for example in self.split(survey)[1]})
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
            [_version(library) for library in _LIBRARIES],
            [type(tokenizer).__name__, vocabulary, tokenizer.special_tokens_map, tokenizer.split_special_tokens],
            [tokenizer.chat_template, processor.chat_template],
            None if processor is tokenizer else processor.to_json_string(),
            date.today() if shows_date else None,
        )


def held_out(survey: Survey, eval_rows: int | None) -> tuple[list[ExampleId], list[ExampleId]]:
    """Split the examples into those to train on, and those of the last `eval_rows` rows for evaluation."""
    rows = survey.kept_rows
    if not rows:
        raise ValueError("Every row is over the length limit. Raise `--max_length`.")
    if eval_rows is None:
        eval_rows = min(MAX_DEFAULT_EVAL_ROWS, len(rows) // 10)
    if eval_rows >= len(rows):
        raise ValueError(f"There are {len(rows)} rows, so `--eval_rows` must be between 0 and {len(rows) - 1}.")
    last_train_row = rows[-eval_rows - 1]
    train_examples = [example for example in survey.lengths if example.row <= last_train_row]
    eval_examples = [example for example in survey.lengths if example.row > last_train_row]
    return train_examples, eval_examples


def _parse_columns(options: DataOptions) -> Columns:
    """Parse the flags for columns. Commas may separate their values, and a `--config` file may give a mapping."""
    ignored = [key for value in options.ignore_columns or () for key in str(value).split(",")]
    if isinstance(options.columns, Mapping):
        return Columns.of(options.columns, ignored)
    pairs = [pair.split("=") for value in options.columns or () for pair in value.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ValueError("`--columns` takes words of the form OLD=NEW, such as `question=instruction`.")
    return Columns.of(dict(pairs), ignored)


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
