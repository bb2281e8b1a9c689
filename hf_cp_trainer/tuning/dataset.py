"""The rows of a run, with the collator that reads them for its model."""

import json
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import transformers

from hf_cp_trainer.data import cache
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.files import Rows, read_chats
from hf_cp_trainer.data.inventory import Inventory
from hf_cp_trainer.data.survey import Survey, Surveyor
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.tuning.options import Flags, flag

MOST_HELD_OUT = 64  # by default
LIBRARIES = ("hf-cp-trainer", "transformers", "tokenizers", "jinja2", "av", "pillow", "datasets")  # of the data check
_SET_BY_EACH_CALL = {"truncation": None, "padding": None}  # in a tokenizer


@dataclass(frozen=True)
class DataOptions(Flags):
    chat_template: str | None = flag(None, "A Jinja file, in place of the model's own template.")
    dataset_config: str | None = flag(None, "The configuration of a hub data set.")
    dataset_split: str = flag("train", "Its split.")
    streamed_rows: int | None = flag(None, "Take only its first rows, and download no others.")
    media_dir: str | None = flag(None, "What the paths of media start from, if not from the data's folder.")
    media_first: bool = flag(False, "Let media that have no tag or part open the first question.")
    processor_options: str | None = flag(None, "JSON for AutoProcessor.from_pretrained.")
    video_frames: int | None = flag(None, "Frames for each video, if not the processor's own choice.")
    check_media: bool = flag(True, "Decode all media before training, to check and measure them.")
    max_length: int | None = flag(None, "The most tokens in a row.")
    long_rows: Literal["error", "drop", "truncate"] = flag("error", "What happens to a longer row.")
    pack_length: int | None = flag(None, "Pack rows into batches of this many tokens, and balance the replicas.")
    packing: bool = flag(False, "Flatten each batch into one row, without padding.")


@dataclass(frozen=True)
class Data:
    rows: Rows
    collator: ChatCollator
    options: DataOptions

    @classmethod
    def read(cls, model: Pretrained, data: str, options: DataOptions) -> "Data":
        if not options.check_media and (options.pack_length or options.long_rows == "drop"):
            raise ValueError("Packing and dropping need every row's length. Leave `--no_check_media` out.")
        limit = min(filter(None, (options.max_length, options.pack_length)), default=None)
        if limit is None and options.long_rows != "error":
            raise ValueError(f"`--long_rows {options.long_rows}` needs a limit. Give `--max_length`.")
        rows = read_chats(
            data, config=options.dataset_config, split=options.dataset_split, streamed_rows=options.streamed_rows,
            media_dir=options.media_dir,
        )  # fmt: skip
        packing, truncate = options.packing or bool(options.pack_length), options.long_rows == "truncate"
        processor = _processor(model, options)
        return cls(
            rows, ChatCollator(processor, packing, options.video_frames, limit, truncate, options.media_first), options
        )

    @property
    def fingerprint(self) -> str:
        """A hash of the rows and their media files, which is the same in any folder and with any library's version."""
        return self._inventory.fingerprint

    def survey(self, rank: int = 0, ranks: int = 1) -> Survey:
        """Check one rank's share of the rows, unless the same data have been checked with the same settings."""
        key = cache.digest("survey", self._inventory.stamp, self._settings, rank, ranks)
        if stored := cache.load(key):
            return Survey.from_json(stored)
        surveyor = Surveyor(self.rows, self.collator, self.options.check_media, self.options.long_rows == "drop")
        survey = surveyor.survey(range(len(self.rows))[rank::ranks], self._inventory.has_media, rank == 0)
        cache.store(key, survey.to_json())
        return survey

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


def held_out(survey: Survey, eval_rows: int | None) -> tuple[list[int], list[int]]:
    """Return the rows to train on, and the last ones for evaluation."""
    if not (kept := list(survey.lengths)):
        raise ValueError("Every row is over the length limit. Raise `--max_length`.")
    count = min(MOST_HELD_OUT, len(kept) // 10) if eval_rows is None else eval_rows
    if count >= len(kept):
        raise ValueError(f"There are {len(kept)} rows, so `--eval_rows` must be between 0 and {len(kept) - 1}.")
    return kept[: len(kept) - count], kept[len(kept) - count :]


def _processor(model: Pretrained, options: DataOptions) -> Any:
    try:
        settings: Any = options.processor_options or {}
        settings = dict(json.loads(settings) if isinstance(settings, str) else settings)
    except (ValueError, TypeError):
        raise ValueError(f"`--processor_options` is {options.processor_options}. Give a JSON object.") from None
    processor = model.processor(**settings)
    tokenizer = getattr(processor, "tokenizer", processor)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise ValueError(f"{model.name} has no tokenizer. Give a chat model.")
    if options.chat_template:
        template = Path(options.chat_template).read_bytes()
        text = template.decode(json.detect_encoding(template)).replace("\r\n", "\n")
        processor.chat_template = tokenizer.chat_template = text
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
