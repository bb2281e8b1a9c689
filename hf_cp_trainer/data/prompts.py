"""Reading a row as a prompt that a model is to answer. The answer that the row may end with is left off."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from hf_cp_trainer.data import key_names
from hf_cp_trainer.data.collator import AnyRow, ChatCollator, TooLongError, as_row
from hf_cp_trainer.data.conversation import WHOLE, Conversation, Cut, Message, Piece, PlainText, Row
from hf_cp_trainer.data.decoding import read_image
from hf_cp_trainer.data.fields import Fields, answer, given, normal
from hf_cp_trainer.data.last_answer import check_prompt_is_open, last_answer, with_answer, with_questions_in_prompt
from hf_cp_trainer.data.layouts import COLUMNS, holds_messages, open_row, read_fields
from hf_cp_trainer.data.preferences import split_pair
from hf_cp_trainer.data.rendering import Rendered, render_prompt
from hf_cp_trainer.plan.batch import IGNORE, Inputs

PLAIN_PROMPT = "plain prompt"  # the layout of those that get no template
_STAND_IN = "?"  # for the answer, so that a prompt is read and checked as a finished example is
_REFERENCE_KEYS = ("reference", "answer", "ground_truth", "target", "solution")  # the first that a row has counts


def reference_of(row: Row) -> str | None:
    """Return the answer that a row ends with, or its chosen one, or else that of a column such as `answer`."""
    if (reply := last_answer(_open(row)[0])) is not None:
        return reply
    fields = _all_fields(row)
    values = (answer(fields, key) for key in _REFERENCE_KEYS)
    return next((str(value) for value in values if isinstance(value, str | int | float)), None)


def _all_fields(row: Row) -> Fields:
    """Return a row's fields under the user's names, with those that are left out of the prompt."""
    fields, _ = open_row(row)
    assert isinstance(row.fields, Mapping)
    return {normal(key): value for key, value in row.fields.items()} | fields


def _open(row: Row) -> tuple[Fields, set[str]]:
    """Return a row's fields without those that only say what the answer should be, and all the keys left out."""
    fields, reader = open_row(row)
    check_prompt_is_open(fields)
    if pair := split_pair(fields):
        fields = pair[0]
    fields = with_questions_in_prompt(fields)
    about_the_answer = {key for key in fields.keys() - COLUMNS if _is_about_the_answer(key)}
    fields = {key: value for key, value in fields.items() if key not in about_the_answer}
    return fields, reader.ignored | about_the_answer


def _is_about_the_answer(key: str) -> bool:
    return key == "kto_tag" or key_names.name_of(key).last in {*key_names.ANSWER_WORDS, "label"}


@dataclass
class PromptCollator(ChatCollator):
    """Makes a row's prompt as in training, up to the template's generation prompt. No token is labelled."""

    def describe(self, row: Row) -> str:
        return "the prompt"

    def _read_row(self, row: Row) -> Conversation | PlainText:
        fields, left_out = _open(row)
        if "text" in fields and not any(given(fields, key) is not None for key in COLUMNS - {"text"}):
            fields["prompt"] = fields.pop("text")  # a document is continued
        _, reader = open_row(row)
        reader.ignored |= left_out
        own = last_answer(fields) or ""  # by which another column is known to repeat the row
        reply = own if own.strip() and not holds_messages(own) else _STAND_IN
        example = read_fields(with_answer(fields, reply), reader, row.folders, self._media_rules)
        if isinstance(example, Conversation):
            turns = [replace(turn, is_labelled=False) for turn in example.turns[:-1]]
            return replace(example, turns=[*turns, example.turns[-1].with_text(_STAND_IN)])
        if not example.prompt:
            raise ValueError(
                "it has no question. Give it `messages`, `instruction` or `prompt`. `--columns question=instruction` "
                "reads a key under another name."
            )
        return replace(example, layout=PLAIN_PROMPT, completion="")

    def _render(self, conversation: Conversation, cut: Cut) -> Rendered:
        return render_prompt(self.template, conversation)

    def _cuts(self, row: Row, conversation: Conversation) -> list[Cut]:
        return [WHOLE]

    def _plain(self, row: Row, text: PlainText) -> list[tuple[Cut | Piece, Inputs]]:
        input_ids = torch.tensor(self._tokenizer_for(text)(text.prompt, verbose=False)["input_ids"])
        return [(WHOLE, self._within_limit({"input_ids": input_ids, "labels": torch.full_like(input_ids, IGNORE)}))]

    def _within_limit(self, example: Inputs) -> Inputs:
        length = len(example["input_ids"])
        if self.max_length is not None and length > self.max_length:
            raise TooLongError(length, self.max_length, "Raise `--max_length`, or give `--long_rows drop`.")
        return example


@dataclass
class GrpoCollator(PromptCollator):
    """Gives TRL's GRPO a row's prompt and images, and its columns for the reward functions."""

    def _read_row(self, row: Row) -> Conversation | PlainText:
        example = super()._read_row(row)
        if kinds := {part["type"] for part in example.media} - {"image"}:
            raise ValueError(f"it has {kinds.pop()}, and TRL's GRPO takes only text and images. Remove the row.")
        if isinstance(example, Conversation) and example.tools:
            raise ValueError("it lists tools, which `--method grpo` cannot run. Use TRL's `GRPOTrainer` in a script.")
        return example

    def for_trl(self, row: AnyRow) -> dict[str, object]:
        """Return the row's `prompt` and its `images`."""
        row = as_row(row)
        example = self.read(row)
        with row.named_in_errors():
            images = [read_image(part["image"]) for part in example.media]
        if isinstance(example, PlainText):
            return {"prompt": example.prompt, "images": images}
        return {"prompt": list(map(_without_images, self._render(example, WHOLE).messages)), "images": images}

    def for_rewards(self, row: AnyRow) -> dict[str, object]:
        """Return the row's columns, as they were written and as they are read, and its `reference` answer."""
        row = as_row(row)
        assert isinstance(row.fields, Mapping)
        columns = {**row.fields, **_all_fields(row)}
        if given(columns, "reference") is None:
            columns["reference"] = reference_of(row)
        return columns


def _without_images(message: Message) -> Message:
    """Return the message with an empty part for each image, which TRL fills."""
    if not isinstance(message["content"], list):
        return message
    return message | {"content": [part if part["type"] == "text" else {"type": "image"} for part in message["content"]]}
