"""Telling metadata from keys that could be a part of the example, among those that no layout reads.

A key is metadata if it only repeats the example, if its name says so, or if its value is a number or a short label.
Any other stops the job, since training without it could teach something else than its author meant.
"""

import re
from contextlib import suppress
from functools import cached_property, lru_cache

from hf_cp_trainer.data.conversation import Conversation, PlainText
from hf_cp_trainer.data.decoding import MEDIA_FILE
from hf_cp_trainer.data.fields import KeyReader, Leftover, is_absent, normal
from hf_cp_trainer.data.json_text import leaves, loads


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


ANSWER_WORDS = _set("answer completion output reference reply response solution target truth")
PART_WORDS = ANSWER_WORDS | _set(
    "assistant audio background candidate caption channel chat choice code content context conversation cot dialog "
    "dialogue doc document evidence example frame function hint history human image img input instruction knowledge "
    "message option paragraph passage persona prefix problem prompt query question rationale reasoning recipient "
    "refusal schema suffix system table text thinking thought tool transcript user video"
)
METADATA_WORDS = _set(
    "annotator at author category config control count country created dataset date detail difficulty "
    "domain dump duration error field file filename fingerprint format generator hash header id identifier idx index "
    "ip lang language len length level licence license link model name origin path quality rank rating redacted "
    "repo reward score signature skill source split state status subcategory subject subset tag time timestamp "
    "title token topic toxic turn type uid uri url usage uuid version"
)
_BAG_WORDS = _set("meta metadata info")  # which may hold anything
_OFF_WORDS = _set("exclude ignore mask masked skip")
_SWITCH_WORDS = _OFF_WORDS | _set("learn loss supervise train trainable training weight")
_NUMBER_WORDS = ANSWER_WORDS | _set("choice input option question")  # under which a number is no metadata
_SPAN_WORDS = _set("end fps nframe start")  # of a video or a sound
MAX_METADATA_CHARACTERS = 500
# An identifier, or up to three words that are no sentence.
_LABEL = re.compile(r"[\w./:@+#=%&?~-]*[\w/=]|[\w&/(),:+-]+( [\w&/(),:+-]+){0,2}", re.ASCII)
_STRUCTURE_KEYS = ("role", "from", "type")  # in a copy of messages


def ignored_keys(reader: KeyReader, example: Conversation | PlainText) -> frozenset[str]:
    """Return the row's keys that are left out. Raises `ValueError` for those that could be a part of the example."""
    judge = _Judge(example)
    if suspects := sorted({leftover.key for leftover in reader.leftovers if not judge.is_metadata(leftover)}):
        names = ", ".join(f"`{key}`" for key in suspects)
        renaming = f"{suspects[0]}={_likely_meaning(suspects[0])}"
        raise ValueError(
            f"its {names} would be left out, and could be a part of the example. Say what it is, as in "
            f"`--columns {renaming}`, or give `--ignore_columns {' '.join(suspects)}`."
        )
    return frozenset(reader.ignored | {leftover.key for leftover in reader.leftovers})


class _Judge:
    """Judges the leftovers of one example."""

    def __init__(self, example: Conversation | PlainText) -> None:
        self.example = example
        self.kinds = {part["type"] for part in example.media}
        # Such a row would train on an answer alone, so any other text in it may well be the question.
        self.lacks_question = isinstance(example, PlainText) and not example.prompt and example.layout != "text"

    def is_metadata(self, leftover: Leftover) -> bool:
        key, value, is_column = leftover
        if isinstance(value, str) and value.startswith(("[", "{")):  # as a table's cell holds a structure
            with suppress(ValueError):
                value = loads(value)
        words = _words(key)
        last = words[-1]
        names_a_part = not PART_WORDS.isdisjoint(words)
        values = [leaf for _, leaf in leaves(value) if not is_absent(leaf)]
        texts = [leaf for leaf in values if isinstance(leaf, str)]
        are_short = all(len(text) <= MAX_METADATA_CHARACTERS for text in texts)
        are_labels = are_short and all(_LABEL.fullmatch(text.strip()) for text in texts)

        if not values or (last in _BAG_WORDS and not names_a_part):
            return True
        if _is_switch(words):  # which is harmless only where it says that the row is to be learnt
            return is_column and _OFF_WORDS.isdisjoint(words) and value in (1, "1")
        if self.kinds - {"image"} and not _SPAN_WORDS.isdisjoint(words):
            return False
        if not self.kinds and last != "id" and any(map(_is_media, values)):
            return False
        may_be_prose = not (names_a_part or (self.lacks_question and last == "source"))
        if last in METADATA_WORDS and (are_labels or (are_short and may_be_prose)):
            return True
        if self._is_copy(value, is_answer=not ANSWER_WORDS.isdisjoint(words)):
            return True
        if not texts:  # in a message or a part, a number may be a switch or a setting
            return is_column and last not in _NUMBER_WORDS
        if self.lacks_question or names_a_part:
            return False
        if isinstance(value, dict):
            return all(self.is_metadata(Leftover(normal(name), item, is_column)) for name, item in value.items())
        return are_labels

    def _is_copy(self, value: object, is_answer: bool) -> bool:
        """Whether the example has all of the value's text, or the value is the whole example in some template."""
        if isinstance(value, str) and not self.lacks_question and self._is_held_by(value):
            return True
        texts = [str(x).strip() for key, x in leaves(value) if key not in _STRUCTURE_KEYS and not is_absent(x)]
        if not is_answer and not any(isinstance(x, str) for _, x in leaves(value)):
            return False
        return all(
            text in self._answers or text in self._asked or (is_answer and any(text in x for x in self._answers))
            for text in texts
        )

    def _is_held_by(self, text: str) -> bool:
        """Whether the text has all the example's lines, in order."""
        place = 0
        for piece in self._pieces:
            for line in piece.splitlines():
                if (place := text.find(line.strip(), place)) < 0:
                    return False
        return True

    @cached_property
    def _pieces(self) -> list[str]:
        if isinstance(self.example, PlainText):
            return [self.example.prompt, self.example.completion]
        return [turn.text for turn in self.example.turns]

    @cached_property
    def _asked(self) -> str:
        """What the model reads. In a document, that is all of it."""
        if isinstance(self.example, PlainText):
            return self.example.completion if self.example.layout == "text" else self.example.prompt
        return "\n".join(turn.text for turn in self.example.turns if turn.role != "assistant")

    @cached_property
    def _answers(self) -> set[str]:
        if isinstance(self.example, PlainText):
            return {self.example.completion.strip()}
        turns = (turn for turn in self.example.turns if turn.role == "assistant")
        return {text.strip() for turn in turns for text in (turn.text, turn.reasoning)}


@lru_cache(maxsize=4096)
def _words(key: str) -> list[str]:
    """In the singular, without numbers."""
    words = [re.sub("ies$", "y", word) for word in re.findall(r"[^\W\d_]+", key)] or [""]
    return [word if word.endswith(("ss", "us", "fps")) else word.removesuffix("s") for word in words]


def _is_switch(words: list[str]) -> bool:
    is_about_training = words[0] in ("loss", "train") and words[-1] not in ("id", "idx", "index", "split")
    return is_about_training or words[-1] in _SWITCH_WORDS


def _is_media(value: object) -> bool:
    if isinstance(value, str):
        return bool(MEDIA_FILE.search(value[-MAX_METADATA_CHARACTERS:]))
    return isinstance(value, bytes) or hasattr(value, "getpixel")


def _likely_meaning(key: str) -> str:
    words = set(_words(key))
    meanings = {
        "weight": _SWITCH_WORDS, "images": {"image", "img"}, "videos": {"video"}, "audios": {"audio"},
        "system": {"system", "persona"}, "output": ANSWER_WORDS, "instruction": {"question", "problem", "prompt"},
    }  # fmt: skip
    return next((name for name, hints in meanings.items() if words & hints and name != key), "input")
