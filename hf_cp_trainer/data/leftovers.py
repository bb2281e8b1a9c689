"""Telling metadata from keys that could be a part of the example, among those that no layout reads.

A key is metadata if it only repeats the example, if its name says so, or if its value is a number or a short label.
Any other stops the job, since training without it could teach something else than its author meant.
"""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import PureWindowsPath

from hf_cp_trainer.data import key_names
from hf_cp_trainer.data.conversation import Conversation, PlainText
from hf_cp_trainer.data.decoding import MEDIA_FILE, is_url, media_files
from hf_cp_trainer.data.fields import KeyReader, as_switch, is_absent, normal
from hf_cp_trainer.data.json_text import leaves, loads
from hf_cp_trainer.data.key_names import KeyName, name_of

MAX_METADATA_CHARACTERS = 500
_IDENTIFIER = r"[\w./:@+#=%&?~-]*[\w/=]"
_FEW_WORDS = r"[\w&/(),:+-]+( [\w&/(),:+-]+){0,2}"
_HEADING = r"[A-Z][\w-]*( ([A-Z][\w-]*|&|and|for|in|of|on|the|to|with)){0,8} [A-Z][\w-]*"
_LABEL = re.compile(f"{_IDENTIFIER}|{_FEW_WORDS}|{_HEADING}", re.ASCII)
_SENTENCE = re.compile(r"( \S+){3}(?<=[a-z)][.?!])\s*\Z|\n.|[\u3002\uff01\uff1f]")  # four words and a stop, or lines
_SETTINGS = ("auto", "high", "low", "medium", "none", "off", "on", "required")  # as of `reasoning` or `tool_choice`
_STRUCTURE_KEYS = ("role", "from", "type")  # in a copy of messages


def ignored_keys(reader: KeyReader, example: Conversation | PlainText) -> frozenset[str]:
    """Return the row's keys that are left out. Raises `ValueError` for those that could be a part of the example."""
    judge = _Judge(example)
    suspects = sorted({leftover.key for leftover in reader.leftovers if not judge.is_metadata(*leftover)})
    if suspects:
        names = ", ".join(f"`{key}`" for key in suspects)
        renaming = f"{suspects[0]}={name_of(suspects[0]).likely_meaning}"
        raise ValueError(
            f"its {names} would be left out, and could be a part of the example. Say what it is, as in "
            f"`--columns {renaming}`, or give `--ignore_columns {' '.join(suspects)}`."
        )
    return frozenset(reader.ignored | {leftover.key for leftover in reader.leftovers})


class _Judge:
    """Judges the leftovers of one example."""

    def __init__(self, example: Conversation | PlainText) -> None:
        self.example = example
        self.media_kinds = {part["type"] for part in example.media}
        self.is_document = example.layout == "text"
        # Such a row would train on an answer alone, so any other text in it may well be the question.
        self.lacks_question = isinstance(example, PlainText) and not example.prompt and not self.is_document

    def is_metadata(self, key: str, value: object, is_column: bool) -> bool:
        """Apply the rules in order. The first that fits decides."""
        name = name_of(key)
        value = _parsed_cell(value)
        values = [leaf for _, leaf in leaves(value) if not is_absent(leaf)]
        texts = [leaf for leaf in values if isinstance(leaf, str)]
        if not values or _is_bag(name, value):
            return True
        if name.names_a_switch:  # which is harmless only where it says that the whole row is learnt
            says_learn = name.last in key_names.SWITCH_WORDS and not name.has(key_names.OFF_WORDS)
            return is_column and says_learn and as_switch(value) is True
        if self.media_kinds - {"image"} and name.has(key_names.SPAN_WORDS):
            return False
        if any(self._is_unused_media(name, leaf) for leaf in values):
            return False
        if self._is_named_as_metadata(name, texts) or self._is_copy(name, value):
            return True
        if is_column and self._is_record_of_making(name, value):
            return True
        if not is_column and (not texts or as_switch(value) is not None):  # it may be a switch or a setting
            return False
        if not texts:
            return name.last not in key_names.NUMERIC_PART_WORDS
        if self.lacks_question or name.names_a_part:
            return False
        if isinstance(value, dict):
            return all(self.is_metadata(normal(inner), item, is_column) for inner, item in value.items())
        return all(map(_is_label, texts))

    def _is_named_as_metadata(self, name: KeyName, texts: list[str]) -> bool:
        """Whether the name says so, and the texts do not speak against it."""
        if name.last not in key_names.METADATA_WORDS:
            return False
        if all(map(_is_label, texts)) or (name.last in key_names.LINK_WORDS and all(map(is_url, texts))):
            return True
        if name.names_a_part or any(len(text) > MAX_METADATA_CHARACTERS for text in texts):
            return False
        if self.lacks_question and name.last == "source":
            return False
        if self.lacks_question or name.last in key_names.AMBIGUOUS_WORDS:
            return not any(map(_SENTENCE.search, texts))
        return True

    def _is_record_of_making(self, name: KeyName, value: object) -> bool:
        """Whether a column says how a finished conversation was generated, graded or grouped."""
        if not isinstance(self.example, Conversation) or self.example.turns[-1].role != "assistant":
            return False
        if name.last in key_names.GRADING_WORDS:
            return self.example.layout != "Alpaca"  # whose `output` may be only a piece of the answer
        if name.key == "channel":  # ms-swift's, by which it reports the loss
            return isinstance(value, str) and _is_label(value)
        return name.last in ("choice", "reasoning", "thinking") and value in _SETTINGS

    def _is_unused_media(self, name: KeyName, value: object) -> bool:
        """Whether the value is an image, a video or a sound that the example lacks."""
        if name.last == "id" or (self.is_document and name.last in ("title", *key_names.LINK_WORDS)):
            return False
        if not isinstance(value, str):
            return not self.media_kinds and (isinstance(value, bytes) or hasattr(value, "getpixel"))
        if not MEDIA_FILE.search(value[-MAX_METADATA_CHARACTERS:]):
            return False
        if not self.media_kinds:
            return True
        if is_url(value) or name.last not in ("file", "path") or not self._file_stems:
            return False  # it may say where the example's own media came from
        return not any(PureWindowsPath(value).stem in stem for stem in self._file_stems)

    def _is_copy(self, name: KeyName, value: object) -> bool:
        """Whether the example has all of the value's text, or the value is the whole example in some template."""
        is_input = name.last in key_names.INPUT_WORDS  # which is lost unless the model reads it
        is_answer = name.has(key_names.ANSWER_WORDS)
        if isinstance(value, str) and not (is_input or self.lacks_question) and self._is_held_by(value):
            return True
        values = [leaf for key, leaf in leaves(value) if key not in _STRUCTURE_KEYS and not is_absent(leaf)]
        if not is_answer and not any(isinstance(leaf, str) for _, leaf in leaves(value)):
            return False

        def is_in_example(text: str) -> bool:
            if text in self._questions or (text in self._answers and not is_input):
                return True
            searched = self._questions | self._answers if is_answer else self._questions
            return any(_holds(whole, text) for whole in searched)

        return all(is_in_example(str(leaf).strip()) for leaf in values)

    def _is_held_by(self, text: str) -> bool:
        """Whether the text has all the example's lines, in order."""
        if isinstance(self.example, PlainText):
            pieces = [self.example.prompt, self.example.completion]
        else:
            pieces = [turn.text for turn in self.example.turns]
        place = 0
        for piece in pieces:
            for line in piece.splitlines():
                place = text.find(line.strip(), place)
                if place < 0:
                    return False
        return True

    @cached_property
    def _file_stems(self) -> list[str]:
        return [PureWindowsPath(file).stem for part in self.example.media for file in media_files(part)]

    @cached_property
    def _questions(self) -> set[str]:
        """The texts that the model reads. In a document, that is all of it."""
        if isinstance(self.example, Conversation):
            return {turn.text.strip() for turn in self.example.turns if turn.role != "assistant"}
        return {self.example.completion if self.is_document else self.example.prompt}

    @cached_property
    def _answers(self) -> set[str]:
        if isinstance(self.example, PlainText):
            return {self.example.completion.strip()}
        turns = (turn for turn in self.example.turns if turn.role == "assistant")
        return {text.strip() for turn in turns for text in (turn.text, turn.reasoning)}


def _parsed_cell(value: object) -> object:
    """Parse a list or an object that is written as JSON, as in a table's cell."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError):
            return loads(value)
    return value


def _is_bag(name: KeyName, value: object) -> bool:
    """Whether the key gathers metadata of any kind."""
    is_object = isinstance(value, dict)
    if name.last in ("config", "label"):
        return is_object
    return not name.names_a_part and (name.has(key_names.BAG_WORDS) or (name.last == "info" and is_object))


def _holds(whole: str, text: str) -> bool:
    """Whether `text` is in `whole`. A lone word must not be just a piece of another."""
    if text not in whole:
        return False
    return not text.isalpha() or bool(re.search(f"(?<![a-zA-Z]){text}(?![a-zA-Z])", whole))


def _is_label(text: str) -> bool:
    return len(text) <= MAX_METADATA_CHARACTERS and bool(_LABEL.fullmatch(text.strip()))
