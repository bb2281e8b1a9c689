"""Turning rows of any layout into a batch whose loss is on what the model would generate."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.data.clips import Clip
from hf_cp_trainer.data.control_tokens import ControlTokens
from hf_cp_trainer.data.conversation import WHOLE, Conversation, Cut, Part, Piece, PlainText, Row
from hf_cp_trainer.data.decoded import DecodedMedia
from hf_cp_trainer.data.decoding import read_image, read_sound
from hf_cp_trainer.data.files import ExampleId, Rows, read_chats
from hf_cp_trainer.data.labels import chat_labels, plain_example
from hf_cp_trainer.data.layouts import read_row
from hf_cp_trainer.data.media import MediaRules
from hf_cp_trainer.data.packing import TOKEN_KEYS, PackingCollator, padded_batch
from hf_cp_trainer.data.pieces import MIN_LIMIT, PieceStore
from hf_cp_trainer.data.prefixes import prefix_key
from hf_cp_trainer.data.processing import ProcessorCall, interleaves_sound, media_token_ids
from hf_cp_trainer.data.rendering import Rendered, cut_for_reasoning, render
from hf_cp_trainer.data.template import ChatTemplate, Processor
from hf_cp_trainer.data.video_sampling import VideoSampler
from hf_cp_trainer.plan.batch import IGNORE, Inputs

AnyRow = Row | Mapping[str, object]
_READERS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
_SOUND_TRACK = {"type": "audio", "audio": None}  # of the video before it
_CAN_BE_SPLIT = "Raise `--max_length`, or give `--long_rows split`, `--long_rows drop` or `--long_rows truncate`."
_CANNOT_BE_SPLIT = (
    "Only plain text can be split, since an answer needs its question. Raise `--max_length`, give `--long_rows drop` "
    "or `--long_rows truncate`, or leave the row out with `--bad_rows skip`."
)


class TooLongError(ValueError):
    """An example has more tokens than the limit, and is not to be cut or cannot be."""

    def __init__(self, length: int, limit: int, reason: str = "") -> None:
        remedy = reason or "Raise `--max_length`, or give `--long_rows drop` or `--long_rows truncate`."
        super().__init__(f"it has {length:,} tokens, and the limit is {limit:,}. {remedy}")


@dataclass
class ChatCollator:
    """Renders, tokenizes and labels rows: those of `read_chats`, or dicts in any of its layouts.

    A row is one example, unless the template would drop the reasoning of an earlier answer. It then gives several,
    each a sequence of the batch or a document of the pack.

    Args:
        processor: The model's processor or tokenizer. Afterwards the attribute holds one with the video settings
            below, which is the one to save with the model.
        packing: Flatten a batch into one sequence, without padding.
        video_frames: How many frames of each video to use, if not the processor's own choice.
        max_length: A longer example raises.
        truncate: Cut a longer example's end instead, unless that has media or all the row's labels.
        media_first: Media that have no tag or part open the first question, as in TRL. Otherwise they raise.
        video_fps: How many frames to use for each second of a video, in place of `video_frames`.
        video_tokens: The most tokens for each video.
        share_media: Store the pixels or the sound only once, if several examples of a batch have the same media. The
            batch then has a tensor that stands for the repetitions, and that cannot be changed in place.
        split_text: Cut plain text that is over `max_length` into pieces, each an example. Joined, they have all its
            tokens once. Conversations and text with a prompt are never split.
    """

    processor: Processor
    packing: bool = False
    video_frames: int | None = None
    max_length: int | None = None
    truncate: bool = False
    media_first: bool = False
    video_fps: float | None = None
    video_tokens: int | None = None
    share_media: bool = False
    split_text: bool = False

    def __post_init__(self) -> None:
        if self.split_text and (self.max_length or 0) < MIN_LIMIT:
            raise ValueError(f"To split text, give a `max_length` of {MIN_LIMIT} tokens or more.")
        kinds = {kind for kind, name in _READERS.items() if getattr(self.processor, name, None) is not None}
        self._media_rules = MediaRules(kinds, self.media_first)
        if "video" in kinds:
            self.videos = VideoSampler(self.processor, self.video_frames, self.video_fps, self.video_tokens)
            self.processor = self.videos.processor
        self._takes_sound_tracks = getattr(self.processor, "load_audio_from_video", False)
        if self._takes_sound_tracks and "audio" not in kinds:
            raise ValueError("`load_audio_from_video` is set, and this model takes no audio. Leave it out.")
        self.template = ChatTemplate(self.processor)
        self.tokenizer = self.template.tokenizer
        if (self.tokenizer.pad_token or self.tokenizer.eos_token) is None:
            raise ValueError("The tokenizer has no `eos_token`. Set one.")
        self.pad_id = self.tokenizer.convert_tokens_to_ids(self.tokenizer.pad_token or self.tokenizer.eos_token)
        self.media_ids = media_token_ids(self.processor)
        self._control_tokens = ControlTokens(self.template, self.media_ids.tolist())
        self._piece_store = PieceStore(self.tokenizer)

    def __call__(self, rows: Sequence[AnyRow]) -> Inputs:
        """Return the batch of the rows' examples. No rows, as in an empty pack, give two tokens of padding."""
        decoded = DecodedMedia()
        examples = [example for row in rows for _, example in self.examples(row, decoded=decoded)]
        if not examples:
            examples = [{"input_ids": torch.full((2,), self.pad_id), "labels": torch.full((2,), IGNORE)}]
        if self.packing:
            return PackingCollator(self.share_media)(examples)
        return padded_batch(examples, self.pad_id, self.share_media)

    def encode(self, row: AnyRow) -> Inputs:
        """Return one row's `input_ids`, `labels` and media, with no batch axis on the tokens.

        Several examples are packed, with `position_ids` that restart at each.
        """
        examples = [example for _, example in self.examples(row)]
        if len(examples) == 1:
            return examples[0]
        packed = PackingCollator()(examples)
        return {key: x[0] if key in (*TOKEN_KEYS, "position_ids") else x for key, x in packed.items()}

    def lengths(self, rows: Iterable[AnyRow]) -> list[int]:
        """Count each row's tokens over all its examples, for `PackingSampler`. Media are decoded to check them."""
        return [sum(len(example["input_ids"]) for _, example in self.examples(row, "check")) for row in rows]

    def prefixes(self, rows: Iterable[AnyRow]) -> list[bytes]:
        """Return a key of how each row begins, for `PackingSampler`. It is empty for a row with several examples."""
        keys = []
        for row in rows:
            (cut, first), *others = self.examples(row, "skip")
            media = [] if isinstance(cut, Piece) else self.read(row).media
            keys.append(b"" if others else prefix_key(first["input_ids"], self.media_ids, media))
        return keys

    def split(self, rows: Rows | Sequence[Mapping[str, object]]) -> Rows:
        """Return the rows with an entry for each example, so that a row's examples may go to different batches."""
        rows = rows if isinstance(rows, Rows) else read_chats(rows)
        return rows.select([ExampleId(index, cut) for index, row in enumerate(rows) for cut in self.cuts(row)])

    def read(self, row: AnyRow) -> Conversation | PlainText:
        """Read a row in its layout, and check all that needs no template and no decoding of media."""
        row = as_row(row)
        with row.named_in_errors():
            read = self._read_row(row)
            if self._takes_sound_tracks and not interleaves_sound(self.processor) and isinstance(read, Conversation):
                for turn in read.turns:
                    turn.parts = list(_with_sound_tracks(turn.parts))
            return self._control_tokens.escaped(read)

    def cuts(self, row: AnyRow) -> Sequence[Cut | Piece]:
        """Return which turns or tokens each of a row's examples has, after checking that the template keeps them."""
        row = as_row(row)
        if isinstance(row.cut, Piece):
            return [row.cut]
        read = self.read(row)
        if isinstance(read, PlainText):
            return [cut for cut, _ in self.examples(row)] if self.split_text else [WHOLE]
        with row.named_in_errors():
            cuts = self._cuts(row, read)
            for cut in cuts:
                self._render(read, cut)
            return cuts

    def examples(
        self, row: AnyRow, videos: Literal["keep", "check", "skip"] = "keep", decoded: DecodedMedia | None = None
    ) -> Iterator[tuple[Cut | Piece, Inputs]]:
        """Yield a row's examples.

        Args:
            row: Of `read_chats`, or a dict.
            videos: What happens to their frames. With `check` they are decoded once and thrown away, and with `skip`
                they are only counted. Both give an example's tokens and labels alone.
            decoded: The media of the batch's earlier rows, which are not decoded again.
        """
        row = as_row(row)
        if isinstance(row.cut, Piece) and (kept := self._piece_store.load(row.cut)):
            yield row.cut, self._within_limit(kept)
            return
        read = self.read(row)
        with row.named_in_errors():
            if isinstance(read, PlainText):
                yield from self._plain(row, read)
                return
            decoded = decoded or DecodedMedia()
            media = decoded.load(read.media, self._load)
            for number, cut in enumerate(self._cuts(row, read)):
                example = self._chat(read, cut, media, decoded if videos == "keep" else None)
                if number and self.truncate and not _has_labels(example, self.max_length):
                    break  # the rest of the row lies beyond the limit
                yield cut, self._within_limit(example)
            for item in media:
                if videos == "check" and isinstance(item, Clip):
                    item.check()

    def describe(self, row: Row) -> str:
        """Say which of its row's examples an entry stands for, or nothing if it is the whole row."""
        if isinstance(row.cut, Piece):
            return f"tokens {row.cut.start + 1:,} to {row.cut.stop:,}"
        return "" if row.cut in (None, WHOLE) else f"up to turn {row.cut.stop}"

    def decode_answer(self, tokens: list[int]) -> str:
        """Return the text of generated tokens. Special tokens that a model is meant to write, such as boxes, stay."""
        return self._control_tokens.removed_from_answer(self.tokenizer.decode(tokens))

    def processor_for_escapes(self) -> Processor:
        """Return a processor for the text that `read` gives, in which spelled control tokens stay text."""
        return self._processor_with(self._control_tokens.tokenizer)

    # What a subclass changes to make other examples of a row

    def _read_row(self, row: Row) -> Conversation | PlainText:
        return read_row(row, self._media_rules)

    def _render(self, conversation: Conversation, cut: Cut) -> Rendered:
        return render(self.template, conversation, cut)

    def _plain(self, row: Row, text: PlainText) -> list[tuple[Cut | Piece, Inputs]]:
        """Return the example of plain text, its pieces, or the one piece that the row stands for."""
        example = plain_example(self._tokenizer_for(text), text)
        limit = self.max_length
        pieces: dict[Piece, Inputs] = {}
        if limit and len(example["input_ids"]) > limit and not text.prompt:
            if self.split_text:
                pieces = self._piece_store.cut(example["input_ids"], limit)
            elif not self.truncate:
                raise TooLongError(len(example["input_ids"]), limit, _CAN_BE_SPLIT)
        if not isinstance(row.cut, Piece):
            return [*pieces.items()] or [(WHOLE, self._within_limit(example))]
        if row.cut not in pieces:
            raise ValueError("it was split with another tokenizer or limit. Split it with the collator that trains.")
        return [(row.cut, pieces[row.cut])]

    def _cuts(self, row: Row, conversation: Conversation) -> list[Cut]:
        return [row.cut] if isinstance(row.cut, Cut) else cut_for_reasoning(self.template, conversation)

    # Making an example

    def _processor_with(self, tokenizer: PreTrainedTokenizerBase) -> Processor:
        if self.processor is self.tokenizer:
            return tokenizer
        processor = copy.copy(self.processor)
        processor.tokenizer = tokenizer
        return processor

    def _tokenizer_for(self, example: Conversation | PlainText) -> PreTrainedTokenizerBase:
        return self._control_tokens.tokenizer if example.has_escapes else self.tokenizer

    def _load(self, parts: list[Part]) -> list[Any]:
        """Decode images and sounds, and choose each video's frames. An array of pixels stays as it is."""
        media: list[Any] = []
        for part in parts:
            item = part[part["type"]]
            if part["type"] == "video":
                media.append(self.videos.clip(part))
            elif part["type"] == "image":
                media.append(item if hasattr(item, "shape") else read_image(item))
            else:
                rate = self.processor.feature_extractor.sampling_rate
                media.append(media[-1].sound(rate) if part is _SOUND_TRACK else read_sound(item, rate))
        return media

    def _chat(
        self, conversation: Conversation, cut: Cut, media: Sequence[object], decoded: DecodedMedia | None
    ) -> Inputs:
        """Return one example. Without `decoded`, it has only its per-token keys."""
        rendered = self._render(conversation, cut)
        tokenizer = self._tokenizer_for(conversation)
        plain = tokenizer(rendered.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if self.processor is self.tokenizer:
            example = {"input_ids": torch.tensor(plain["input_ids"])}
        else:
            processor = self._processor_with(tokenizer)
            parts = replace(conversation, turns=conversation.turns[: cut.stop]).media
            call = ProcessorCall(processor, rendered.text, rendered.messages, media[: len(parts)])
            example = call.tokens() if decoded is None else decoded.process(parts, call, self.media_ids)
        return example | {"labels": chat_labels(example["input_ids"], plain, rendered.answers, self.media_ids)}

    def _within_limit(self, example: Inputs) -> Inputs:
        """Return the example, cut to the limit if that is allowed. Otherwise a longer one raises."""
        if not _has_labels(example):
            raise ValueError("none of its tokens is labelled. Give it an answer, or remove it.")
        length = len(example["input_ids"])
        limit = self.max_length
        if limit is None or length <= limit:
            return example
        if not self.truncate:
            raise TooLongError(length, limit, _CANNOT_BE_SPLIT if self.split_text else "")
        if torch.isin(example["input_ids"][limit - 1 :], self.media_ids).any() or not _has_labels(example, limit):
            raise TooLongError(length, limit, "A cut would lose media, or all labels. Give `--long_rows drop`.")
        return {key: x[:limit] if key in TOKEN_KEYS else x for key, x in example.items()}


def as_row(row: AnyRow) -> Row:
    return row if isinstance(row, Row) else Row(row)


def _with_sound_tracks(parts: list[Part]) -> Iterator[Part]:
    for part in parts:
        yield part
        if part["type"] == "video":
            yield _SOUND_TRACK


def _has_labels(example: Inputs, limit: int | None = None) -> bool:
    return bool((example["labels"][1:limit] != IGNORE).any())
