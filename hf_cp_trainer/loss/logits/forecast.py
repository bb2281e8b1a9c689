"""Forecasting which reductions a loss will take of its logits, from those that it took in the step before.

A reduction returns an ordinary tensor, which one rank alone may print, so it cannot wait for the ones that follow it.
But a loss takes the same reductions in every step. So while a chunk's logits exist, the head's pass also computes the
reductions that came later last time, and those then look their results up.

A label, as for `gather`, is guessed to be the next token, or the number that the loss put in for ignored tokens. A
result is looked up by its recipe, token and label, so a wrong forecast costs time and changes no value. Every rank of a
CP group notes the same reads, and so makes the same forecast.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hf_cp_trainer.loss.logits.graph import Projection
from hf_cp_trainer.loss.logits.ledger import Ledger
from hf_cp_trainer.loss.logits.program import Logits
from hf_cp_trainer.loss.logits.recipe import Recipe, Request

# A guess runs on all the tokens of other reductions. It pays if about this share of them then needs no pass of its own.
MIN_USEFUL_SHARE = 1 / 8
# The model's own loss gives up its single pass if this share of its tokens would otherwise get a second backward.
MIN_SHARE_READ_AGAIN = 1 / 2


class Guess(NamedTuple):
    """A reduction that may follow, and its label for every token. With `None`, that is the next token."""

    recipe: Recipe
    label: int | None


@dataclass
class Usage:
    """How the logits of one call were read, in numbers of tokens. It refers to no tensor of that call.

    Args:
        first_reads: Those for which each recipe was the first to run the head. `None` stands for all other reads.
        repeated_reads: Those for which the head had run already, by the guess that would have served them.
        scored: Those of the model's own loss.
        scored_and_read_again: Those of them whose logits also got a gradient from another reduction.
    """

    first_reads: Counter[Recipe | None] = field(default_factory=Counter)
    repeated_reads: Counter[Guess] = field(default_factory=Counter)
    scored: int = 0
    scored_and_read_again: int = 0

    def useful_guesses(self) -> list[Guess]:
        all_reads = self.first_reads.total()
        return [
            guess
            for guess, count in self.repeated_reads.items()
            if count > MIN_USEFUL_SHARE * (all_reads - self.first_reads[guess.recipe])
        ]


class Forecast:
    """What is expected of the logits of one call of the decoder, and how they are really read.

    Args:
        previous: The usage of the same call in the step before.
        input_ids: The call's, if it has any.

    Attributes:
        usage: This call's, so far.
        expects_second_gradient: Whether the logits that the model's own loss scores will also be in another term.
    """

    def __init__(self, previous: Usage, input_ids: Tensor | None) -> None:
        self.usage = Usage()
        self.expects_second_gradient = previous.scored_and_read_again > MIN_SHARE_READ_AGAIN * previous.scored
        self._guesses = previous.useful_guesses()
        self._input_ids = input_ids
        self._ledgers = WeakKeyDictionary[Projection, Ledger]()

    def ledger(self, projection: Projection) -> Ledger:
        if projection not in self._ledgers:
            self._ledgers[projection] = Ledger(projection)
        return self._ledgers[projection]

    def expected(self, logits: Logits, asked: Recipe | None) -> Iterator[tuple[Guess, Request]]:
        """Yield the reductions that are expected of these logits, besides the one that is asked for now."""
        for guess in self._guesses:
            if guess.recipe == asked:
                continue
            if guess.label is None:
                labels = self._next_tokens(logits).clamp(0, guess.recipe.num_classes - 1)
            else:
                labels = torch.full_like(logits.tokens, guess.label)
            yield guess, Request(guess.recipe, labels)

    def note_read(self, logits: Logits, request: Request | None, has_gradient: bool) -> None:
        """Note a reduction of these logits. `request` is `None` if it cannot be forecast."""
        is_repeated, scored_and_read_again = self.ledger(logits.node).note_read(logits.tokens, has_gradient)
        self.usage.first_reads[None if request is None else request.recipe] += int((~is_repeated).sum())
        self.usage.scored_and_read_again += scored_and_read_again
        if request is None or not is_repeated.any():
            return
        recipe, labels = request
        if recipe.num_classes:
            is_next_token = labels == self._next_tokens(logits)
            self.usage.repeated_reads[Guess(recipe, None)] += int((is_repeated & is_next_token).sum())
            is_repeated &= ~is_next_token
        if is_repeated.any():
            values, counts = labels[is_repeated].unique(return_counts=True)
            self.usage.repeated_reads[Guess(recipe, int(values[counts.argmax()]))] += int(counts.max())

    def note_scored(self, logits: Logits) -> None:
        """Note the logits that the model's own loss scores."""
        self.ledger(logits.node).note_scored(logits.tokens)
        self.usage.scored += len(logits.tokens)

    def _next_tokens(self, logits: Logits) -> Tensor:
        """Return the id of the token after each of these, on the host. It is -1 if the call has no ids."""
        if self._shifted_ids is None:
            return torch.full_like(logits.tokens, -1)
        return self._shifted_ids[logits.node.shard_tokens(logits.tokens)]

    @cached_property
    def _shifted_ids(self) -> Tensor | None:
        return None if self._input_ids is None else self._input_ids.flatten().roll(-1).long().cpu()
