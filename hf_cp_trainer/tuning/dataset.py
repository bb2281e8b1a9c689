"""The rows of a run, with the collator that reads them for its model."""

import argparse
import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import transformers

from hf_cp_trainer.data import cache
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.files import ExampleId, Rows, open_rows
from hf_cp_trainer.data.inventory import Inventory
from hf_cp_trainer.data.survey import Survey, Surveyor
from hf_cp_trainer.data.template import Processor
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.tuning.options import Flags, flag

MOST_HELD_OUT = 64  # by default
LIBRARIES = ("hf-cp-trainer", "transformers", "tokenizers", "jinja2", "av", "pillow", "datasets")  # of the data check
# The fingerprints stand for these options, or they change no example.
_NOT_OF_THE_EXAMPLES = ("chat_template", "dataset_config", "dataset_split", "media_dir", "check_media")
_LOADING_OPTIONS = ("backend", "cache_dir", "fix_mistral_regex", "revision", "subfolder", "use_fast")
_SET_BY_EACH_CALL = {"truncation": None, "padding": None}  # in a tokenizer


class _Collect(argparse.Action):
    """Gathers the values of a flag that is given several times. They replace those of a `--config` file."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        so_far = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if so_far is self.default else so_far + values)


def _list_flag(text: str, metavar: str) -> Any:
    return field(default=None, metadata={"help": text, "metavar": metavar, "action": _Collect})


@dataclass(frozen=True)
class DataOptions(Flags):
    chat_template: str | None = flag(None, "A Jinja file, in place of the model's own template.")
    dataset_config: str | None = flag(None, "The configuration of a hub data set.")
    dataset_split: str = flag("train", "Its split.")
    streamed_rows: int | None = flag(None, "Take only its first rows, and download no others.")
    columns: list[str] | None = _list_flag("Keys of rows or messages to read under other names.", "OLD=NEW")  # noqa: RUF009
    ignore_columns: list[str] | None = _list_flag("Keys of rows, messages or parts to leave out.", "KEY")  # noqa: RUF009
    bad_rows: Literal["error", "skip"] = flag("error", "What happens to a row that cannot be trained on.")
    media_dir: list[str] | None = _list_flag("Where media's paths start, if not in the data's folder.", "DIR")  # noqa: RUF009
    media_first: bool = flag(False, "Let media that have no tag or part open the first question.")
    processor_options: str | None = flag(None, "JSON for AutoProcessor.from_pretrained.")
    video_frames: int | None = flag(None, "Frames for each video, if not the processor's own choice.")
    video_fps: float | None = flag(None, "Frames for each second of a video, in place of --video_frames.")
    video_tokens: int | None = flag(None, "The most tokens for each video, if not the processor's own budget.")
    check_media: bool = flag(True, "Decode all media before training, to check and measure them.")
    max_length: int | None = flag(None, "The most tokens in an example.")
    long_rows: Literal["error", "drop", "truncate"] = flag("error", "What happens to a longer row.")
    pack_length: int | None = flag(None, "Pack examples into batches of this many tokens, and balance the replicas.")
    packing: bool = flag(False, "Flatten each batch into one sequence, without padding.")


@dataclass(frozen=True)
class Data:
    """A run's rows, and the collator that makes their examples for its model."""

    rows: Rows
    collator: ChatCollator
    options: DataOptions

    @classmethod
    def read(cls, model: Pretrained, data: str, options: DataOptions) -> "Data":
        """Open the rows and the model's processor. No row is checked until `survey`."""
        if not options.check_media and (options.pack_length or options.long_rows == "drop"):
            raise ValueError("Packing and dropping need every row's length. Leave `--no_check_media` out.")
        limit = min(filter(None, (options.max_length, options.pack_length)), default=None)
        if limit is None and options.long_rows != "error":
            raise ValueError(f"`--long_rows {options.long_rows}` needs a limit. Give `--max_length`.")
        rows = open_rows(
            data,
            options.dataset_config,
            options.dataset_split,
            options.streamed_rows,
            options.media_dir,
            _columns(options),
        )
        collator = ChatCollator(
            _processor(model, options),
            packing=options.packing or bool(options.pack_length),
            max_length=limit,
            truncate=options.long_rows == "truncate",
            media_first=options.media_first,
            video_frames=options.video_frames,
            video_fps=options.video_fps,
            video_tokens=options.video_tokens,
        )
        return cls(rows, collator, options)

    @property
    def fingerprint(self) -> str:
        """A hash of the rows and their media files, which is the same in any folder and with any library's version."""
        return self._inventory.fingerprint

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the examples, by the names that users know."""
        options = {name: value for name, value in vars(self.options).items() if name not in _NOT_OF_THE_EXAMPLES}
        return options | {
            "DATA's fingerprint": self.fingerprint[:16],
            "chat template's fingerprint": cache.digest(self.collator.processor.chat_template)[:16],
        }

    def survey(self, rank: int = 0, ranks: int = 1) -> Survey:
        """Check one rank's share of the rows, unless the same data have been checked with the same settings.

        Bad rows raise once all are known: here if there is one rank, and otherwise in `Survey.joined`.
        """
        key = cache.digest("survey", self._inventory.stamp, self._settings, rank, ranks)
        if stored := cache.load(key):
            share = Survey.from_json(stored, self.rows)
        else:
            skips = self.options.bad_rows == "skip"
            surveyor = Surveyor(
                self.rows, self.collator, self.options.check_media, self.options.long_rows == "drop", skips
            )
            share = surveyor.survey(range(len(self.rows))[rank::ranks], self._inventory.has_media, rank == 0)
            if not share.bad_rows or (skips and share.lengths):  # a URL may answer the next time
                cache.store(key, share.to_json())
        return Survey.joined([share]) if ranks == 1 else share

    @cached_property
    def _inventory(self) -> Inventory:
        return Inventory.take(self.rows, self.collator.read, self._settings)

    @cached_property
    def _settings(self) -> str:
        """A hash of all that the result of the data check depends on, besides the data."""
        processor = self.collator.processor
        tokenizer = self.collator.tokenizer
        vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        return cache.digest(
            vars(self.options),
            [_version(library) for library in LIBRARIES],
            [type(tokenizer).__name__, vocabulary | _SET_BY_EACH_CALL, tokenizer.special_tokens_map],
            [tokenizer.split_special_tokens, tokenizer.chat_template, processor.chat_template],
            processor is tokenizer or processor.to_json_string(),
            "strftime_now" in str(processor.chat_template) and date.today(),
        )


def held_out(survey: Survey, eval_rows: int | None) -> tuple[list[ExampleId], list[ExampleId]]:
    """Return the examples to train on, and those of the last rows for evaluation."""
    if not (rows := survey.kept_rows):
        raise ValueError("Every row is over the length limit. Raise `--max_length`.")
    count = min(MOST_HELD_OUT, len(rows) // 10) if eval_rows is None else eval_rows
    if count >= len(rows):
        raise ValueError(f"There are {len(rows)} rows, so `--eval_rows` must be between 0 and {len(rows) - 1}.")
    last = rows[-count - 1]  # that is trained on
    for_training = [example for example in survey.lengths if example.row <= last]
    for_evaluation = [example for example in survey.lengths if example.row > last]
    return for_training, for_evaluation


def _columns(options: DataOptions) -> Columns:
    """Parse the flags for columns. Commas may part their words, and a `--config` file may give a mapping."""
    ignored = [key for word in options.ignore_columns or () for key in str(word).split(",")]
    if isinstance(options.columns, Mapping):
        return Columns.of(options.columns, ignored)
    pairs = [pair.split("=") for word in options.columns or () for pair in word.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ValueError("`--columns` takes words of the form OLD=NEW, such as `question=instruction`.")
    return Columns.of(dict(pairs), ignored)


def _processor(model: Pretrained, options: DataOptions) -> Processor:
    """Load the model's processor with the user's settings and chat template."""
    try:
        settings: Any = options.processor_options or {}
        settings = dict(json.loads(settings) if isinstance(settings, str) else settings)
    except (ValueError, TypeError):
        raise ValueError(f"`--processor_options` is {options.processor_options}. Give a JSON object.") from None
    takes_sound_tracks = settings.pop("load_audio_from_video", False)  # which most processors would drop
    if settings:
        _check_known(settings, model.processor())
    processor = model.processor(**settings)
    if takes_sound_tracks:
        processor.load_audio_from_video = True
    tokenizer = getattr(processor, "tokenizer", processor)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise ValueError(f"{model.name} has no tokenizer. Give a chat model.")
    if options.chat_template:
        template = Path(options.chat_template).read_bytes()
        text = template.decode(json.detect_encoding(template)).replace("\r\n", "\n")
        processor.chat_template = tokenizer.chat_template = text
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


def _check_known(settings: Mapping[str, Any], processor: Processor) -> None:
    """Refuse settings that no part of the processor has, which `from_pretrained` would ignore."""
    names: list[str] = getattr(processor, "get_attributes", list)()
    parts: list[Any] = [processor, *(getattr(processor, name, None) for name in names)]
    known = set(_LOADING_OPTIONS)
    for part in parts:
        known |= {*dir(part), *parameters(type(part))}
        known |= {*getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())}
    for name in settings:
        if name not in known and not any(hasattr(part, name) for part in parts):
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else "Leave it out."
            raise ValueError(f"`--processor_options` has `{name}`, which this model's processor ignores. {remedy}")


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
