"""Reading rows of preferences, and making the batches of TRL's DPO and KTO of them.

Each answer of a row becomes an ordinary example, in which only that answer is labelled.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Literal, NamedTuple

import torch

from hf_cp_trainer.data.collator import AnyRow, ChatCollator, as_row
from hf_cp_trainer.data.conversation import WHOLE, Conversation, Cut, PlainText, Row
from hf_cp_trainer.data.decoded import DecodedMedia
from hf_cp_trainer.data.fields import Fields, KeyReader, answer, as_switch, given
from hf_cp_trainer.data.last_answer import check_prompt_is_open, with_answer
from hf_cp_trainer.data.layouts import open_row, read_fields, said
from hf_cp_trainer.data.media import MediaRules
from hf_cp_trainer.data.packing import TOKEN_KEYS, padded_batch
from hf_cp_trainer.plan.batch import IGNORE, Inputs

_REJECTED_KEYS = ("rejected", "rejected_response", "rejected_messages")
_LABEL_KEYS = ("label", "kto_tag")
# The cuts that stand for a row's first and second answer.
FIRST = WHOLE
SECOND = Cut(1, None)


class Answer(NamedTuple):
    """An example whose last answer is judged."""

    example: Conversation | PlainText
    is_preferred: bool


def read_answers(row: Row, media_rules: MediaRules) -> list[Answer]:
    """Read a chosen and a rejected answer to one prompt, or a lone answer with a `label`."""
    fields, reader = open_row(row)
    check_prompt_is_open(fields)

    def read(variant: Fields) -> Conversation | PlainText:
        own_reader = KeyReader(row.columns)
        own_reader.ignored = reader.ignored
        return read_fields(variant, own_reader, row.folders, media_rules)

    if pair := split_pair(fields):
        chosen, rejected = _with_common_prompt(*map(read, pair))
        return [Answer(chosen, True), Answer(rejected, False)]
    label = given(fields, *_LABEL_KEYS)
    if label is None:
        raise ValueError(
            "it has no preference. Give it `chosen` and `rejected`, or for KTO an answer with a `label`. "
            "`--columns OLD=NEW` reads a key under another name."
        )
    if (is_preferred := as_switch(label)) is None:
        raise ValueError(f"its label is {label!r:.40}. Give true for a good answer, and false for a bad one.")
    example = read({key: value for key, value in fields.items() if key not in _LABEL_KEYS})
    if isinstance(example, Conversation) and given(fields, "completion") is None:
        questions = [number for number, turn in enumerate(example.turns) if turn.role == "user"]
        example = _labelled_from(example, max(questions, default=0))
    return [Answer(example, is_preferred)]


def split_pair(fields: Fields) -> tuple[Fields, Fields] | None:
    """Return a row once with its chosen answer and once with its rejected one, or `None` if it has no such pair."""
    chosen = answer(fields, "chosen")
    rejected = answer(fields, *_REJECTED_KEYS)
    if chosen is None and rejected is None:
        return None
    if rejected is None or (chosen is None and answer(fields, "rejected") is not None):
        raise ValueError("one of its `chosen` and `rejected` answers is missing or empty. Give both, or remove it.")
    rest = {key: value for key, value in fields.items() if key not in ("chosen", *_REJECTED_KEYS)}
    if chosen is None:  # ms-swift's row ends with the chosen answer
        return rest, with_answer(rest, rejected)
    pair = with_answer(rest, chosen), with_answer(rest, rejected)
    are_texts = all(isinstance(reply, str) for reply in (chosen, rejected))
    if are_texts and given(rest, "prompt") is None and all("completion" in row for row in pair):
        rest["prompt"] = prompt = _common_start(chosen, rejected)
        return with_answer(rest, chosen[len(prompt) :]), with_answer(rest, rejected[len(prompt) :])
    return pair


def _common_start(chosen: str, rejected: str) -> str:
    """Return what two texts begin with, up to the word in which they part. A script without spaces parts anywhere."""
    common = commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])  # each keeps an answer
    if words := re.match(r"(.*\S)\s", common, re.DOTALL):
        return words[1]
    return "" if common.isascii() else common


def _with_common_prompt(
    chosen: Conversation | PlainText, rejected: Conversation | PlainText
) -> tuple[Conversation | PlainText, Conversation | PlainText]:
    """Label each example from where the two part. Raise unless they have one prompt."""
    if isinstance(chosen, PlainText) or isinstance(rejected, PlainText):
        if not (isinstance(chosen, PlainText) and isinstance(rejected, PlainText) and chosen.prompt):
            raise ValueError("its answers have no common prompt. Give it a `prompt`, and write both in the same way.")
        return chosen, rejected
    shorter = min(len(chosen.turns), len(rejected.turns))
    differing = (number for number in range(shorter) if said(chosen.turns[number]) != said(rejected.turns[number]))
    first = next(differing, shorter - 1)
    if first == 0 or {chosen.turns[first].role, rejected.turns[first].role} != {"assistant"}:
        raise ValueError("its two conversations part before an answer. Give both the same prompt.")
    return _labelled_from(chosen, first), _labelled_from(rejected, first)


def _labelled_from(conversation: Conversation, first: int) -> Conversation:
    prompt = [replace(turn, is_labelled=False) for turn in conversation.turns[:first]]
    return replace(conversation, turns=prompt + conversation.turns[first:])


@dataclass
class PreferenceCollator(ChatCollator):
    """Makes an example of each answer of a row. The cuts `FIRST` and `SECOND` stand for them."""

    def answers(self, row: AnyRow) -> list[Answer]:
        row = as_row(row)
        with row.named_in_errors():
            return read_answers(row, self._media_rules)

    def cuts(self, row: AnyRow) -> list[Cut]:
        row = as_row(row)
        return [row.cut] if isinstance(row.cut, Cut) else [FIRST, SECOND][: len(self.answers(row))]

    def examples(
        self, row: AnyRow, videos: Literal["keep", "check", "skip"] = "keep", decoded: DecodedMedia | None = None
    ) -> Iterator[tuple[Cut, Inputs]]:
        row = as_row(row)
        decoded = decoded or DecodedMedia()
        for cut in self.cuts(row):
            ((_, example),) = super().examples(replace(row, cut=cut), videos, decoded)
            yield cut, example
            videos = "skip" if videos == "check" else videos

    def describe(self, row: Row) -> str:
        return "a preferred answer" if self._answer(row).is_preferred else "a rejected answer"

    def _answer(self, row: Row) -> Answer:
        return self.answers(row)[(row.cut or FIRST).start]

    def _read_row(self, row: Row) -> Conversation | PlainText:
        return self._answer(row).example

    def _cuts(self, row: Row, conversation: Conversation) -> list[Cut]:
        return [WHOLE]

    def _completions(self, examples: Sequence[Inputs]) -> Inputs:
        """Return a padded batch that marks the labelled tokens in `completion_mask`, as TRL wants them."""
        batch = padded_batch(examples, self.pad_id, self.share_media)
        batch["completion_mask"] = (batch.pop("labels") != IGNORE).long()
        return batch


@dataclass
class DpoCollator(PreferenceCollator):
    """Makes a batch of all the chosen answers, and then all the rejected ones."""

    def answers(self, row: AnyRow) -> list[Answer]:
        answers = super().answers(row)
        with as_row(row).named_in_errors():
            if len(answers) < 2:
                raise ValueError("it has one answer with a label, and DPO compares two. Give `--method kto`.")
        return answers

    def __call__(self, rows: Sequence[AnyRow]) -> Inputs:
        decoded = DecodedMedia()
        pairs = [[x for _, x in self.examples(replace(as_row(row), cut=None), decoded=decoded)] for row in rows]
        return self._completions([chosen for chosen, _ in pairs] + [rejected for _, rejected in pairs])


@dataclass
class KtoCollator(PreferenceCollator):
    """Makes a batch of single answers. For KTO's estimate of the KL term, each prompt also gets another's answer."""

    def __call__(self, rows: Sequence[AnyRow]) -> Inputs:
        decoded = DecodedMedia()
        answered = [replace(as_row(row), cut=cut) for row in rows for cut in self.cuts(row)]
        examples = [example for row in answered for _, example in self.examples(row, decoded=decoded)]
        mismatched = [_with_answer_of(examples[i], examples[i - 1]) for i in range(len(examples))]
        return {
            **self._completions(examples),
            **{f"KL_{key}": value for key, value in self._completions(mismatched).items()},
            "label": torch.tensor([self._answer(row).is_preferred for row in answered]),
        }


def _with_answer_of(prompted: Inputs, answered: Inputs) -> Inputs:
    """Return the per-token inputs of one example's prompt, followed by another's answer."""
    prompt_length = _first_label(prompted)
    answer_start = _first_label(answered)
    mismatched = {}
    for key in prompted.keys() & TOKEN_KEYS:
        ending = answered[key] if key in answered else torch.zeros_like(answered["input_ids"])
        mismatched[key] = torch.cat([prompted[key][:prompt_length], ending[answer_start:]])
    return mismatched


def _first_label(example: Inputs) -> int:
    return int((example["labels"] != IGNORE).nonzero()[0])
