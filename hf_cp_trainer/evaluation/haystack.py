"""The text in which a needle is hidden: made up, or taken from the user's rows."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.data.conversation import PlainText, RowError
from hf_cp_trainer.data.template import ESCAPE
from hf_cp_trainer.tuning.dataset import Data

SENTENCES_AT_ONCE = 256  # for the tokenizer
# A sentence with the space before it. A long one is cut at a space, or else anywhere.
_SENTENCE = re.compile(r".{1,200}?[.!?](?=\s|\Z)|.{1,200}(?=\s|\Z)|.{1,200}", re.DOTALL)

# The parts of the made-up sentences. None has a number, so none can be taken for a needle.
_PEOPLE = (
    "the baker|a young teacher|the old fisherman|my neighbour|the night nurse|a tired traveller|the mayor|her brother|"
    "the gardener|a quiet student|the ferry captain|his aunt|the carpenter|a visiting painter|the shepherd|our doctor"
).split("|")
_DEEDS = (
    "repaired|painted|carried|found|sold|borrowed|cleaned|measured|described|forgot|admired|wrapped|moved|ordered|"
    "photographed|returned"
).split("|")
_THINGS = (
    "a wooden chair|the blue kettle|a basket of pears|the broken fence|an old map|a heavy coat|the spare wheel|"
    "a box of letters|the copper lamp|a small boat|the kitchen table|a woollen blanket|the garden gate|a jar of honey|"
    "the long ladder|a pair of boots"
).split("|")
_PLACES = (
    "near the river|behind the school|at the market|on the hill|beside the station|in the orchard|under the bridge|"
    "outside the library|by the harbour|in the square|along the canal|at the edge of the forest"
).split("|")
_TIMES = (
    "at dawn|after lunch|last winter|before the storm|late in the evening|during the fair|the next morning|"
    "in early spring|on the way home|while it rained|after a long wait|just before dark"
).split("|")
_FORMS = (
    "{time}, {person} {deed} {thing} {place}.",
    "{person} {deed} {thing} {time}.",
    "{place}, {person} met {other} and {deed} {thing}.",
    "nobody knew why {person} {deed} {thing} {place}.",
    "{person} told {other} about {thing} {time}.",
    "it was {person} who {deed} {thing}, and {other} waited {place}.",
    "{time}, {thing} was still {place}.",
)


def made_up_sentences(draw: random.Random) -> Iterator[str]:
    """Yield sentences without end, in paragraphs. Each begins with the space before it."""
    parts = {"person": _PEOPLE, "other": _PEOPLE, "deed": _DEEDS, "thing": _THINGS, "place": _PLACES, "time": _TIMES}
    while True:
        sentence = draw.choice(_FORMS).format(**{name: draw.choice(choices) for name, choices in parts.items()})
        space = "\n\n" if draw.random() < 0.15 else " "
        yield space + sentence[0].upper() + sentence[1:]


def sentences_from_words(draw: random.Random, words: Sequence[str]) -> Iterator[str]:
    """Yield runs of these words without end, for a tokenizer that cannot spell the made-up sentences."""
    while True:
        yield "".join(f" {word}" for word in draw.choices(words, k=draw.randint(5, 12)))


def sentences_of(data: Data) -> Iterator[str]:
    """Yield the sentences of the rows' documents and messages, in order. Their media are left out."""
    for index in range(len(data.rows)):
        try:
            read = data.collator.read(data.rows[index])
        except RowError:
            if data.options.bad_rows == "skip":
                continue
            raise
        texts = [read.prompt + read.completion] if isinstance(read, PlainText) else [turn.text for turn in read.turns]
        for text in filter(None, map(str.strip, texts)):
            spelled_apart = text.replace(ESCAPE, " ")  # so that no control token is read
            yield from (match[0] for match in _SENTENCE.finditer(f"\n\n{spelled_apart}"))


def continuing_tokens(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Tokenize each text as it would be in the middle of another. At the start, some tokenizers add a space."""

    def encode(batch: list[str]) -> list[list[int]]:
        return tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]

    before, *all_ids = encode(["a", *(f"a{text}" for text in texts)])
    return [
        ids[len(before) :] if ids[: len(before)] == before and text[:1].isspace() else encode([text])[0]
        for text, ids in zip(texts, all_ids, strict=True)
    ]


class Haystack:
    """The tokens of some sentences, as a ring: after the last comes the first again.

    Args:
        tokenizer: The model's.
        sentences: They are read only until there are enough.
        length: The tokens that are enough.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, sentences: Iterable[str], length: int) -> None:
        remaining = iter(sentences)
        tokens: list[int] = []
        starts = []
        while len(tokens) < length and (texts := list(islice(remaining, SENTENCES_AT_ONCE))):
            for ids in filter(None, continuing_tokens(tokenizer, texts)):
                starts.append(len(tokens))
                tokens += ids
        if not tokens:
            raise ValueError("DATA has no text to hide a needle in. Leave it out, and the text is made up.")
        self._tokens = np.array(tokens)
        self._starts = np.array(starts)
        self._is_start = np.isin(np.arange(len(tokens)), self._starts)

    def __len__(self) -> int:
        return len(self._tokens)

    def split(self, length: int, depth: float, place: float) -> tuple[list[int], list[int]]:
        """Return `length` tokens that end with a sentence, in two parts. They meet at the sentence nearest `depth`.

        Args:
            length: The tokens of both parts.
            depth: The fraction of them that the first part should have.
            place: Where in the ring they end, from 0 to below 1.
        """
        stop = self._starts[int(place * len(self._starts))]
        indices = np.arange(stop - length, stop) % len(self)
        gaps = np.array([0, *np.flatnonzero(self._is_start[indices]), length])
        gap = gaps[np.abs(gaps - depth * length).argmin()]
        return self._tokens[indices[:gap]].tolist(), self._tokens[indices[gap:]].tolist()
