"""Turning rows of any layout into a batch whose loss lies on what the model would generate."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hf_cp_trainer.data.clips import Clip
from hf_cp_trainer.data.conversation import MEDIA, Conversation, Part, PlainText, Row
from hf_cp_trainer.data.decoding import read_image, read_sound
from hf_cp_trainer.data.labels import chat_labels, plain_example
from hf_cp_trainer.data.layouts import read_row
from hf_cp_trainer.data.packing import TOKEN_KEYS, PackingCollator, padded_rows
from hf_cp_trainer.data.processing import ProcessorCall, media_token_ids
from hf_cp_trainer.data.rendering import render
from hf_cp_trainer.data.template import ChatTemplate
from hf_cp_trainer.data.video_sampling import VideoSampler
from hf_cp_trainer.sequence.batch import IGNORE, Inputs

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_READERS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}


class TooLongError(ValueError):
    def __init__(self, length: int, limit: int, reason: str = "") -> None:
        remedy = reason or "Raise `--max_length`, or give `--long_rows drop` or `--long_rows truncate`."
        super().__init__(f"it has {length:,} tokens, and the limit is {limit:,}. {remedy}")


@dataclass
class ChatCollator:
    """Renders, tokenizes and labels rows: those of `read_chats`, or dicts in any of its layouts.

    Args:
        processor: The model's processor or tokenizer.
        packing: Flatten a batch into one row, without padding.
        video_frames: How many frames of each video to use, if not the processor's own choice.
        max_length: A longer row raises.
        truncate: Cut a longer row's end instead, unless that has media or all its labels.
        media_first: Media that have no tag or part open the first question, as in TRL. Otherwise they raise.
    """

    processor: Any
    packing: bool = False
    video_frames: int | None = None
    max_length: int | None = None
    truncate: bool = False
    media_first: bool = False

    def __post_init__(self) -> None:
        if getattr(self.processor, "video_processor", None) is not None:
            self.videos = VideoSampler(self.processor, self.video_frames, None, None)
            self.processor = self.videos.processor
        self.template = ChatTemplate(self.processor)
        self.tokenizer = self.template.tokenizer
        if (self.tokenizer.pad_token or self.tokenizer.eos_token) is None:
            raise ValueError("The tokenizer has no `eos_token`. Set one.")
        self.pad_id = self.tokenizer.convert_tokens_to_ids(self.tokenizer.pad_token or self.tokenizer.eos_token)
        media = {str(token) for kind in MEDIA if (token := getattr(self.processor, f"{kind}_token", None))}
        self.media_ids = media_token_ids(self.processor)
        special = media | {str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        special |= self.template.turn_tokens
        self._special = re.compile("|".join(re.escape(token) for token in special if token.strip()) or "(?!)")

    def __call__(self, rows: Sequence[Any]) -> Inputs:
        nothing = {"input_ids": torch.full((2,), self.pad_id), "labels": torch.full((2,), IGNORE)}  # for an empty pack
        examples = [self.encode(row) for row in rows] or [nothing]
        return PackingCollator()(examples) if self.packing else padded_rows(examples, self.pad_id)

    def lengths(self, rows: Iterable[Any]) -> list[int]:
        """Each row's count of tokens, for `PackingSampler`. Media are decoded for it."""
        return [len(self.tokens(row)["input_ids"]) for row in rows]

    def read(self, row: Any) -> Conversation | PlainText:
        """Check all of a row that needs no media decoded."""
        row = _as_row(row)
        with row.named_in_errors():
            read = read_row(row, self.media_first)
            for kind in {part["type"] for part in read.media} if isinstance(read, Conversation) else ():
                if getattr(self.processor, _READERS[kind], None) is None:
                    raise ValueError(f"this model takes no {kind}. Choose one that does, or remove the row.")
            self._check_no_special_tokens(read)
            return read

    def encode(self, row: Any) -> Inputs:
        """Return one row's `input_ids`, `labels` and media, with no batch axis on the tokens."""
        return self._encode(row, with_pixels=True, checks_videos=True)

    def tokens(self, row: Any, checks_videos: bool = True) -> Inputs:
        """Return one row's `input_ids` and `labels`. A video's frames are decoded to check them, and not kept."""
        return self._encode(row, with_pixels=False, checks_videos=checks_videos)

    def _encode(self, row: Any, with_pixels: bool, checks_videos: bool) -> Inputs:
        read = self.read(row)
        with _as_row(row).named_in_errors():
            media = [self._load(part) for part in read.media] if isinstance(read, Conversation) else []
            if isinstance(read, PlainText):
                example = plain_example(self.tokenizer, read)
            else:
                example = self._chat(read, media, with_pixels)
            if (example["labels"][1:] == IGNORE).all():
                raise ValueError("none of its tokens is labelled. Give it an answer, or remove it.")
            example = self._within_limit(example)
            for item in media:
                if checks_videos and isinstance(item, Clip):
                    item.check()
            return example

    def _check_no_special_tokens(self, read: Conversation | PlainText) -> None:
        if isinstance(read, PlainText):
            texts: Any = [read.prompt + read.completion.removesuffix(self.tokenizer.eos_token or "")]
        else:
            turns = map(self.template.with_reasoning_apart, read.turns)
            texts = [read.tools, *((turn.text, turn.reasoning, turn.calls, turn.answers) for turn in turns)]
        for text in _strings(texts):
            if found := self._special.search(text):
                raise ValueError(f"its text holds {found[0]}, which the model reads as a special token. Reword it.")
            if _HALF_A_CHARACTER.search(text):
                raise ValueError("its text holds half a character, as a lone `\\ud83d` is. Remove that.")

    def _load(self, part: Part) -> object:
        """Decode an image or a sound, or choose a video's frames. An array of pixels stays as it is."""
        kind = part["type"]
        if kind == "video":
            return self.videos.clip(part)
        if kind == "audio":
            return read_sound(part[kind], self.processor.feature_extractor.sampling_rate)
        return part[kind] if hasattr(part[kind], "shape") else read_image(part[kind])

    def _chat(self, conversation: Conversation, media: list[object], with_pixels: bool) -> Inputs:
        rendered = render(self.template, conversation)
        plain = self.tokenizer(rendered.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if self.processor is self.tokenizer:
            example = {"input_ids": torch.tensor(plain["input_ids"])}
        else:
            call = ProcessorCall(self.processor, rendered.messages, media, conversation.tools)
            example = call.inputs() if with_pixels else call.tokens()
        return example | {"labels": chat_labels(example["input_ids"], plain, rendered.answers, self.media_ids)}

    def _within_limit(self, example: Inputs) -> Inputs:
        length, limit = len(example["input_ids"]), self.max_length
        if limit is None or length <= limit:
            return example
        if not self.truncate:
            raise TooLongError(length, limit)
        if (
            torch.isin(example["input_ids"][limit - 1 :], self.media_ids).any()
            or (example["labels"][1:limit] == IGNORE).all()
        ):
            raise TooLongError(length, limit, "A cut would lose media, or all labels. Give `--long_rows drop`.")
        return {key: x[:limit] if key in TOKEN_KEYS else x for key, x in example.items()}


def _as_row(row: Row | Mapping[str, Any]) -> Row:
    return row if isinstance(row, Row) else Row(row)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)
