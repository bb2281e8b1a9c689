"""The needle test: a fact is hidden in a long text, and the answer to a question about it is scored.

The answer is a part of the prompt, so one forward pass scores it. If each of its tokens is the likeliest, greedy
generation would have written it.
"""

import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from os.path import commonprefix
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.data.conversation import Turn
from hf_cp_trainer.data.template import MARK, ChatTemplate, Processor
from hf_cp_trainer.evaluation.haystack import Haystack, continuing_tokens, made_up_sentences, sentences_from_words
from hf_cp_trainer.evaluation.scoring import Scorer
from hf_cp_trainer.plan.batch import IGNORE, Inputs

MAX_DEFAULT_LENGTH = 32_768
MIN_DEFAULT_LENGTH = 256
ANSWER_DIGITS = 6
ANSWER_WORDS = 3  # for a tokenizer that has no digits

_REQUEST = f"Read this text, and remember the secret code in it.\n{MARK}\n\nWhat is the secret code of the {{owner}}?"
# The fact, and the reply up to its answer. After the quotation mark, only the answer can follow.
_LEAD = 'The secret code of the {owner} is "'
_OWNERS = ("lighthouse", "museum", "castle", "theatre", "observatory", "windmill", "monastery", "vineyard")


class Trial(NamedTuple):
    """One prompt: its tokens, the depth of its fact, and its number among those of the same length and depth."""

    length: int
    depth: float
    number: int


class Cell(NamedTuple):
    """The outcome of the trials at one length and depth.

    Attributes:
        length: The tokens of each prompt, with its answer.
        depth: The fraction of the text that comes before the fact.
        trials: Their number.
        found: Those in which every token of the answer was the likeliest.
        tokens: Of all their answers.
        loss: The mean over those tokens.
    """

    length: int
    depth: float
    trials: int
    found: int
    tokens: int
    loss: float


class _Frame(NamedTuple):
    """A prompt's tokens besides the haystack, in their order."""

    opening: list[int]
    fact: list[int]
    question: list[int]
    answer: list[int]


def default_lengths(limit: int | None) -> list[int]:
    """Return up to four lengths, each twice the one before, that end at the model's limit."""
    longest = min(limit or MAX_DEFAULT_LENGTH, MAX_DEFAULT_LENGTH)
    return [longest // part for part in (8, 4, 2) if longest // part >= MIN_DEFAULT_LENGTH] + [longest]


@dataclass(frozen=True)
class NeedleGrid:
    """The lengths and the depths to try, the trials at each pair of them, and the seed of it all."""

    lengths: list[int]
    depths: list[float]
    trials: int
    seed: int


class NeedleTest:
    """The prompts of a grid, in one model's tokens. A length that cannot hold its prompt raises.

    Args:
        processor: The model's processor or tokenizer. Its chat template is used, if it has one.
        grid: What to try.
        sentences: The text around the facts, if it is not to be made up.
    """

    def __init__(self, processor: Processor, grid: NeedleGrid, sentences: Iterable[str] | None = None) -> None:
        self.grid = grid
        self.trials = [Trial(*values) for values in product(grid.lengths[::-1], grid.depths, range(grid.trials))]
        self._tokenizer: PreTrainedTokenizerBase = getattr(processor, "tokenizer", processor)
        self._template = ChatTemplate(processor) if processor.chat_template else None
        self._words = [] if _spells_digits(self._tokenizer) else _words_of(self._tokenizer)
        if sentences is None:
            draw = random.Random(grid.seed)
            sentences = sentences_from_words(draw, self._words) if self._words else made_up_sentences(draw)
        self.haystack = Haystack(self._tokenizer, sentences, max(grid.lengths))
        self._frames = {trial: self._frame(trial) for trial in self.trials}
        needed = max(sum(map(len, frame)) for frame in self._frames.values())
        if min(grid.lengths) <= needed:
            raise ValueError(
                f"A length of {min(grid.lengths):,} leaves no room for a text: the fact, the question and the answer "
                f"take {needed:,} tokens. Give longer `--lengths`, with commas only between them."
            )

    def prompt(self, trial: Trial) -> Inputs:
        """Return a batch of exactly `trial.length` tokens. It ends with the answer, which alone is labelled."""
        frame = self._frames[trial]
        room = trial.length - sum(map(len, frame))
        before, after = self.haystack.split(room, trial.depth, self._draw(trial, "text").random())
        input_ids = torch.tensor([[*frame.opening, *before, *frame.fact, *after, *frame.question, *frame.answer]])
        labels = input_ids.clone()
        labels[:, : -len(frame.answer)] = IGNORE
        return {"input_ids": input_ids, "labels": labels}

    def run(self, scorer: Scorer) -> list[Cell]:
        """Score every prompt once. Every rank must call it, and gets all cells, by length and then by depth."""
        batches = [[index] for index in range(len(self.trials))]
        scored = scorer.score(self.trials, batches, lambda one: self.prompt(*one), title="Needles", with_argmax=True)
        by_cell = defaultdict(list)
        for share in scorer.from_all_replicas(list(scored)):
            for index, scores in share:
                by_cell[self.trials[index].length, self.trials[index].depth].append(scores)
        cells = []
        for (length, depth), outcomes in sorted(by_cell.items()):
            found = sum(scores.is_argmax is not None and bool(scores.is_argmax.all()) for scores in outcomes)
            losses = torch.cat([scores.losses for scores in outcomes])
            cells.append(Cell(length, depth, len(outcomes), found, len(losses), float(losses.mean())))
        return cells

    def _draw(self, trial: Trial, purpose: str) -> random.Random:
        """Return a generator that depends on neither the ranks nor the grid's other cells."""
        return random.Random(f"{self.grid.seed} {trial.length} {trial.depth} {trial.number} {purpose}")

    def _frame(self, trial: Trial) -> _Frame:
        draw = self._draw(trial, "fact")
        owner = draw.choice(_OWNERS)
        if self._words:
            answer = "".join(f" {word}" for word in draw.choices(self._words, k=ANSWER_WORDS))
            closing = ' ".'
        else:
            answer = str(draw.randrange(10 ** (ANSWER_DIGITS - 1), 10**ANSWER_DIGITS))
            closing = '".'
        reply = _LEAD.format(owner=owner) + answer
        opening, rest = self._rendered(_REQUEST.format(owner=owner), reply, closing).split(MARK)
        texts = [f" {reply}{closing}", rest, rest.removesuffix(answer)]
        fact, answered, unanswered = continuing_tokens(self._tokenizer, texts)
        question = list(commonprefix([answered, unanswered]))  # a token that has a part of the answer is scored
        opening_ids = self._tokenizer(opening, add_special_tokens=False)["input_ids"]
        if self._template is None:
            opening_ids = _leading_special_tokens(self._tokenizer) + opening_ids
        return _Frame(opening_ids, fact, question, answered[len(question) :])

    def _rendered(self, request: str, reply: str, closing: str) -> str:
        """Return the request and the reply as one text, which ends with the reply.

        The reply is rendered as a finished turn. A generation prompt could open a block of reasoning instead.
        """
        if self._template is None:
            return f"{request}\n{reply}"
        turns = [Turn("user").with_text(request), Turn("assistant").with_text(reply + closing)]
        before, found, _ = self._template.tried(turns, []).rpartition(reply)
        if not found or before.count(MARK) != 1:
            raise ValueError("The chat template does not render a question and its answer. Give `--chat_template`.")
        return before + reply


def _spells_digits(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer keeps a number in quotation marks, and does not make it an unknown token."""
    digits = "9081726354"
    ids = tokenizer(f'is "{digits}".', add_special_tokens=False)["input_ids"]
    return digits in tokenizer.decode(ids).replace(" ", "")


def _words_of(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the plain words of a vocabulary."""
    special = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), "user", "assistant", "system"}
    words = sorted(word for word in tokenizer.get_vocab() if word.isalnum() and word not in special)
    if not words:
        raise ValueError("The tokenizer has neither digits nor words to write a needle in. Leave `--needle` out.")
    return words


def _leading_special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return what the tokenizer puts before a plain text, such as its BOS."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    is_added = [*encoded["special_tokens_mask"], 0]
    return encoded["input_ids"][: is_added.index(0)]
