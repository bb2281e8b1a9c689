"""What a key's name says about its value, by the words that data sets use."""

import re
from dataclasses import dataclass
from functools import lru_cache


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Of a part of an example.
ANSWER_WORDS = _set("answer completion output reference reply response solution target truth")
INPUT_WORDS = _set("article context ctx doc document evidence hint paragraph passage premise question")
PART_WORDS = ANSWER_WORDS.union(
    INPUT_WORDS,
    _set(
        "assistant audio background call candidate caption channel chat choice code content conversation cot dialog "
        "dialogue example explanation frame function history human hypothesis image img input instruction knowledge "
        "message option persona prefix problem prompt query rationale reasoning recipient refusal scenario schema "
        "sentence statement story suffix summary sys system table text think thinking thought tool transcript user "
        "video"
    ),
)
NUMERIC_PART_WORDS = ANSWER_WORDS | _set("choice input option question")  # whose value may be a number
GRADING_WORDS = _set("answer generation solution target truth")  # what an answer was compared with, or chosen from

# Of metadata.
AMBIGUOUS_WORDS = _set("detail error field file info source state")  # which name an input if they hold a sentence
LINK_WORDS = _set("link uri url")
METADATA_WORDS = AMBIGUOUS_WORDS.union(
    LINK_WORDS,
    _set(
        "annotator at author category class config control copyright count country created dataset date difficulty "
        "domain dump duration filename fingerprint format from generator genre hash header id identifier idx index "
        "ip keyword kind lang language len length level licence license model name origin path publisher "
        "quality rank rating redacted repo reward score signature skill split status subcategory subject subset tag "
        "time timestamp title token topic toxic turn type uid usage uuid version"
    ),
)
BAG_WORDS = _set("avatar meta metadata")  # whose value is metadata, whatever it holds

# Of how an example is trained.
OFF_WORDS = _set("disabled exclude ignore mask masked skip")
SWITCH_WORDS = OFF_WORDS | _set("enabled learn loss supervise train trainable training weight")
SPAN_WORDS = _set("end fps nframe start")  # of a video or a sound

_KNOWN_WORDS = PART_WORDS | METADATA_WORDS | BAG_WORDS | SWITCH_WORDS | SPAN_WORDS
_MIN_ENDING = 6  # letters of a known word that is recognised at the end of an unknown one
_LAYOUT_KEYS = {
    "weight": SWITCH_WORDS,
    "tool_calls": _set("call"),
    "images": _set("image img"),
    "videos": _set("video"),
    "audios": _set("audio"),
    "system": _set("persona sys system"),
    "output": ANSWER_WORDS,
    "instruction": _set("problem prompt question"),
}


@dataclass(frozen=True)
class KeyName:
    """The words of a key, in the singular and without numbers. The last is what the key holds: `prompt_id` is an id."""

    key: str
    words: tuple[str, ...]

    @property
    def last(self) -> str:
        return self.words[-1]

    def has(self, words: frozenset[str]) -> bool:
        return not words.isdisjoint(self.words)

    @property
    def names_a_part(self) -> bool:
        """Whether it names a part of an example. A lone letter does too, as the choices `A` to `D` are named."""
        return self.has(PART_WORDS) or self.key in _set("a b c d e q")

    @property
    def names_a_switch(self) -> bool:
        """Whether it says what is learnt, as `masked` and `train_on_turns` do."""
        if self.last in SWITCH_WORDS:
            return True
        return self.words[0] in ("loss", "train", "trainable") and self.last not in ("id", "idx", "index", "split")

    @property
    def likely_meaning(self) -> str:
        """The key of a layout to suggest for `--columns`."""
        meanings = (key for key, words in _LAYOUT_KEYS.items() if self.has(words) and key != self.key)
        return next(meanings, "input")


@lru_cache(maxsize=4096)
def name_of(key: str) -> KeyName:
    """Divide a key in normal form into its words."""
    words = [word for letters in re.findall(r"[^\W\d_]+", key) for word in _divided(_singular(letters))]
    return KeyName(key, tuple(words) or ("",))


def _singular(word: str) -> str:
    if word.endswith(("ss", "us", "fps", "sis")) or word == "sys":
        return word
    return re.sub("ies$", "y", word).removesuffix("s")


def _divided(word: str) -> list[str]:
    """Divide two words that are written as one. `systemPrompt` is, once it has lost its letter case."""
    if word in _KNOWN_WORDS:
        return [word]
    for place in range(1, len(word)):
        start = word[:place]
        ending = word[place:]
        if ending in _KNOWN_WORDS and (start in _KNOWN_WORDS or len(ending) >= _MIN_ENDING):
            return [start, ending]
    return [word]
