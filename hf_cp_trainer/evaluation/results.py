"""What an evaluation has measured, and its JSON."""

import math
import sys
from dataclasses import dataclass

from hf_cp_trainer.evaluation.needle import Cell
from hf_cp_trainer.evaluation.positions import Bin, PositionLosses, bin_width


@dataclass(frozen=True)
class Result:
    """One model's results.

    Args:
        model: Its name, as the user gave it.
        limit: The most tokens that it is made for, if its config says.
        extension: Describes how its context was extended, if it was.
        losses: Of `DATA`, if they were measured.
        cells: Of the needle test, by length and then by depth. Without the test there are none.
    """

    model: str
    limit: int | None
    extension: str | None
    losses: PositionLosses | None
    cells: list[Cell]

    @property
    def tokens(self) -> int:
        """The labelled tokens: those of `DATA`, or else those of the needles' answers."""
        return self.losses.tokens if self.losses else sum(cell.tokens for cell in self.cells)

    @property
    def loss(self) -> float:
        """The mean over those tokens."""
        return self.losses.loss if self.losses else self.needle_loss

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, math.log(sys.float_info.max)))

    @property
    def needle_loss(self) -> float:
        return sum(cell.loss * cell.tokens for cell in self.cells) / sum(cell.tokens for cell in self.cells)

    @property
    def needle_accuracy(self) -> float:
        return sum(cell.found for cell in self.cells) / sum(cell.trials for cell in self.cells)

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, (self.loss, *(cell.loss for cell in self.cells))))


@dataclass(frozen=True)
class Report:
    """The results of `MODEL`, and then those of the model of `--compare` if there is one."""

    results: list[Result]
    max_bins: int

    def bins(self, result: Result) -> list[Bin]:
        """Return a model's loss by position. All the models' bins have the same edges."""
        if result.losses is None:
            return []
        length = max(each.losses.length for each in self.results if each.losses)
        bins = result.losses.bins(bin_width(length, self.max_bins))
        return [each._replace(stop=min(each.stop, length)) for each in bins]

    def to_json(self) -> dict[str, object]:
        first, *others = map(self._json_of, self.results)
        return first | ({"compare": others[0]} if others else {})

    def _json_of(self, result: Result) -> dict[str, object]:
        values: dict[str, object] = {
            name: getattr(result, name) for name in ("model", "limit", "extension", "loss", "perplexity", "tokens")
        }
        if result.losses:
            values["bins"] = [each._asdict() for each in self.bins(result)]
        if result.cells:
            cells = [cell._asdict() | {"accuracy": cell.found / cell.trials} for cell in result.cells]
            values["needle"] = {"accuracy": result.needle_accuracy, "loss": result.needle_loss, "cells": cells}
        return values
