"""Turning rows of any layout into a batch whose loss lies on what the model would generate."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from hf_cp_trainer.data.conversation import MEDIA, Conversation, PlainText, Row
from hf_cp_trainer.data.layouts import read_row
from hf_cp_trainer.data.media import decoded
from hf_cp_trainer.data.packing import TOKEN_KEYS, PackingCollator, padded_rows
from hf_cp_trainer.data.template import ChatTemplate, Rendered
from hf_cp_trainer.sequence.batch import IGNORE, Inputs

Span = tuple[int, int, bool]  # an answer's first token, its end, and if it is labelled
HEADER_TOKENS = 3  # of a turn's opening, matched along with an answer to tell it from the same words elsewhere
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
        self.template, self.tokenizer = (
            ChatTemplate(self.processor),
            getattr(self.processor, "tokenizer", self.processor),
        )
        if (self.tokenizer.pad_token or self.tokenizer.eos_token) is None:
            raise ValueError("The tokenizer has no `eos_token`. Set one.")
        self.pad_id = self.tokenizer.convert_tokens_to_ids(self.tokenizer.pad_token or self.tokenizer.eos_token)
        media = {str(token) for kind in MEDIA if (token := getattr(self.processor, f"{kind}_token", None))}
        self.media_ids = torch.tensor(self.tokenizer.convert_tokens_to_ids(list(media)), dtype=torch.long)
        special = media | {str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        special |= self.template.turn_tokens
        self._special = re.compile("|".join(re.escape(token) for token in special if token.strip()) or "(?!)")

    def __call__(self, rows: Sequence[Any]) -> Inputs:
        nothing = {"input_ids": torch.full((2,), self.pad_id), "labels": torch.full((2,), IGNORE)}  # for an empty pack
        examples = [self.encode(row) for row in rows] or [nothing]
        return PackingCollator()(examples) if self.packing else padded_rows(examples, self.pad_id)

    def lengths(self, rows: Iterable[Any]) -> list[int]:
        """Each row's count of tokens, for `PackingSampler`. Media are decoded for it."""
        return [len(self.encode(row)["input_ids"]) for row in rows]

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
        read = self.read(row)
        with _as_row(row).named_in_errors():
            example = self._plain(read) if isinstance(read, PlainText) else self._chat(read)
            if (example["labels"][1:] == IGNORE).all():
                raise ValueError("none of its tokens is labelled. Give it an answer, or remove it.")
            return self._within_limit(example)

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

    def _plain(self, text: PlainText) -> Inputs:
        if self.tokenizer.eos_token is None:
            raise ValueError("plain text must end in the tokenizer's `eos_token`, and it has none. Set one.")
        found = self.tokenizer(text.prompt + text.completion, return_offsets_mapping=True, verbose=False)
        ids, ends = found["input_ids"], [end for _, end in found["offset_mapping"]]
        first = next(i for i, end in enumerate([*ends, float("inf")]) if end > len(text.prompt)) if text.prompt else 0
        ids = torch.tensor(ids + [self.tokenizer.eos_token_id] * (ids[-1:] != [self.tokenizer.eos_token_id]))
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < first, IGNORE)}

    def _chat(self, conversation: Conversation) -> Inputs:
        rendered = self.template.render(conversation)
        plain = self.tokenizer(rendered.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        example = {"input_ids": torch.tensor(plain["input_ids"])}
        if self.processor is not self.tokenizer:
            example = self._processed(rendered, conversation.tools)
        ids, (starts, ends) = example["input_ids"], torch.tensor(plain["offset_mapping"]).T
        spans = [
            (int(inside[0]), int(inside[-1]) + 1, is_labelled)
            for start, stop, is_labelled in rendered.answers
            if len(inside := ((ends > start) & (starts < stop)).nonzero())
        ]
        labels = torch.full_like(ids, IGNORE)
        for first, end, is_labelled in self._moved_by_media(spans, plain["input_ids"], ids.tolist()):
            labels[first:end] = ids[first:end] if is_labelled else IGNORE
        return example | {"labels": labels}

    def _moved_by_media(self, spans: list[Span], plain: list[int], expanded: list[int]) -> Iterator[Span]:
        """Find each answer again, from the last to the first, among the tokens that the processor gave."""
        if plain == expanded:
            yield from spans
            return
        line, limit, media = _as_text(expanded), len(expanded), self.media_ids.tolist()
        for first, end, is_labelled in spans[::-1]:
            header = list(takewhile(lambda token: token not in media, plain[:first][: -HEADER_TOKENS - 1 : -1]))
            if (found := line.rfind(_as_text(plain[first - len(header) : end]), 0, limit)) < 0:
                raise ValueError("the processor changes the tokens of an answer. Take markup out of the answer.")
            limit = found + len(header)
            yield limit, limit + end - first, is_labelled

    def _processed(self, rendered: Rendered, tools: list[Any]) -> Inputs:
        metadata: list[Any] = []

        def decode(message: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(parts := message["content"], list):
                return message
            return message | {"content": [decoded(part, self.processor, self.video_frames, metadata) for part in parts]}

        try:
            messages = list(map(decode, rendered.messages))
            options = {"video_metadata": metadata, "do_sample_frames": False} if metadata else {}
            batch = self.processor.apply_chat_template(
                [messages], tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options,
                **{"tools": tools} if tools else {},
            )  # fmt: skip
        except ImportError:
            raise
        except Exception as error:  # each decoder and processor has its own classes
            raise ValueError(f"its media cannot be prepared ({error}). Mend the file, or remove the row.") from error
        dropped = ("video_metadata", "attention_mask")
        return {key: x[0] if key in TOKEN_KEYS else x for key, x in batch.items() if key not in dropped}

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


def _as_text(ids: list[int]) -> str:
    """A character for each token, so that a run of them can be searched for."""
    return "".join(map(chr, ids))
