"""Which checked examples an epoch trains on, and which are held out for evaluation.

Rows are held out first, and counts and weights apply to the rest. A piece of a long text counts as a row.
"""

import heapq
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

from hf_cp_trainer.data.amounts import DataName
from hf_cp_trainer.data.conversation import Piece
from hf_cp_trainer.data.files import ExampleId, Rows

MAX_DEFAULT_EVAL_ROWS = 64
Unit = tuple[ExampleId, ...]  # what is drawn or held out together: a row's examples, or one piece of a text


class Ingredient(NamedTuple):
    """A `DATA` argument, an argument of `--eval_data` or a validation split.

    Attributes:
        name: As the user gave it.
        size: Its rows, before the check.
        evaluates: Whether it is only for evaluation.
        split: The split that was chosen for evaluation, if it has splits.
        has_validation: Whether it comes with a validation split, and so needs to hold no rows out.
    """

    name: DataName
    size: int
    evaluates: bool = False
    split: str | None = None
    has_validation: bool = False


class Portion(NamedTuple):
    """What a run takes of an ingredient.

    Attributes:
        ingredient: Which one.
        kept: Its rows that have passed the check.
        train: Those of an epoch, with their repeats.
        evaluation: Those that it gives for evaluation.
        shared: How many more are not trained on, since another ingredient gives them for evaluation.
    """

    ingredient: Ingredient
    kept: list[Unit]
    train: list[Unit]
    evaluation: list[Unit]
    shared: int = 0


def units_of(examples: Iterable[ExampleId]) -> list[Unit]:
    """Group examples that are in order by their row, but leave each piece alone."""
    return [tuple(group) for _, group in groupby(examples, lambda example: (example.row, _piece(example)))]


def examples_of(units: Iterable[Unit]) -> list[ExampleId]:
    return [example for unit in units for example in unit]


@dataclass(frozen=True)
class Mixture:
    """The ingredients of a run, and how rows are taken from them.

    Attributes:
        ingredients: In the order of their rows.
        eval_rows: How many rows to hold out, if not the default.
        seed: Of the samples.
    """

    ingredients: Sequence[Ingredient]
    eval_rows: int | None
    seed: int

    def portions(self, rows: Rows, examples: Iterable[ExampleId]) -> list[Portion]:
        """Return each ingredient's portion, given all their rows and the examples that have passed the check."""

        def origin(unit: Unit) -> Hashable:
            return rows.origin(unit[0].row), _piece(unit[0])

        kept = self._by_ingredient(units_of(examples))
        evaluation: list[list[Unit]] = [[] for _ in kept]
        candidates: list[list[Unit]] = [[] for _ in kept]  # for holding out
        seen: set[Hashable] = set()  # so that a row with two names is evaluated on once
        for number, ingredient in sorted(enumerate(self.ingredients), key=lambda pair: not pair[1].evaluates):
            units = self._for_evaluation(number, kept[number]) if ingredient.evaluates else kept[number]
            new = [unit for unit in units if origin(unit) not in seen]
            seen.update(map(origin, new))
            if ingredient.evaluates:
                evaluation[number] = new
            elif not ingredient.has_validation:
                candidates[number] = new
        for number, count in enumerate(self._held_out_counts(list(map(len, candidates)))):
            if count:
                evaluation[number] = candidates[number][-count:]
        evaluated = {origin(unit) for units in evaluation for unit in units}
        portions = []
        for number, (ingredient, units, own) in enumerate(zip(self.ingredients, kept, evaluation, strict=True)):
            if ingredient.evaluates:
                portions.append(Portion(ingredient, units, [], own))
                continue
            left = [unit for unit in units if origin(unit) not in evaluated]
            train = ingredient.name.draw(left, f"{self.seed} {number}")
            portions.append(Portion(ingredient, units, train, own, len(units) - len(left) - len(own)))
        _check_not_empty(portions)
        return portions

    def _by_ingredient(self, units: list[Unit]) -> list[list[Unit]]:
        stops = list(accumulate(ingredient.size for ingredient in self.ingredients))
        parts: list[list[Unit]] = [[] for _ in stops]
        for unit in units:
            parts[bisect_right(stops, unit[0].row)].append(unit)
        return parts

    def _for_evaluation(self, number: int, units: list[Unit]) -> list[Unit]:
        """Return the rows of an ingredient that is for evaluation. They do not depend on the others."""
        name = self.ingredients[number].name
        if units and name.count(len(units)) > len(units):
            raise ValueError(f"`--eval_data {name}` would repeat some of its {len(units):,} rows. Ask for no more.")
        return name.draw(units, f"{self.seed} evaluation")

    def _held_out_counts(self, sizes: list[int]) -> list[int]:
        total = sum(sizes)
        count = min(MAX_DEFAULT_EVAL_ROWS, total // 10) if self.eval_rows is None else self.eval_rows
        if count and count >= total:
            raise ValueError(f"There are {total} rows, so `--eval_rows` must be between 0 and {max(0, total - 1)}.")
        return apportion(count, sizes)


def apportion(count: int, sizes: Sequence[int]) -> list[int]:
    """Divide a count of rows among ingredients in proportion to their sizes.

    Each gives one before any gives two, and none gives its last row while another has more.
    """
    counts = [0] * len(sizes)

    def turn(number: int) -> tuple[bool, bool, float, int]:
        given = counts[number]
        return given + 1 == sizes[number], given > 0, (given + 0.5) / sizes[number], -number

    queue = [turn(number) for number, size in enumerate(sizes) if size]
    heapq.heapify(queue)
    for _ in range(count):
        number = -heapq.heappop(queue)[-1]
        counts[number] += 1
        if counts[number] < sizes[number]:
            heapq.heappush(queue, turn(number))
    return counts


def _piece(example: ExampleId) -> Piece | None:
    return example.cut if isinstance(example.cut, Piece) else None


def _check_not_empty(portions: list[Portion]) -> None:
    if any(portion.shared for portion in portions) and not any(portion.train for portion in portions):
        raise ValueError(
            "Every row of DATA is also evaluated on, so none is left to train on. Give other `--eval_data`."
        )
    remedy = "is over the length limit or is skipped. Raise `--max_length`, or mend the rows."
    if not any(portion.train for portion in portions):
        raise ValueError(f"Every row of DATA {remedy}")
    given = [portion for portion in portions if portion.ingredient.evaluates]
    if given and not any(portion.kept for portion in given):
        raise ValueError(f"Every row that {given[0].ingredient.name} has for evaluation {remedy}")
