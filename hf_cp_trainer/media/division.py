"""Dividing a tower's items between the ranks, so that each distinct image, video or clip is encoded once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hf_cp_trainer.distributed.batches import fingerprint
from hf_cp_trainer.distributed.on_host import stored_values
from hf_cp_trainer.media.shares import split_evenly
from hf_cp_trainer.model.families.registry import Arguments, Items
from hf_cp_trainer.tensors import on_threads

COMPARING_THREADS = 8  # the device waits while pixels on the host are compared


@dataclass(frozen=True)
class Division:
    """Which rank encodes which items. A *run* is a range of consecutive items, for one call of the tower.

    Without repeated items, each rank has at most one run. With the items `a b c a b` on two ranks:

        runs     [[0 to 1], [2]]
        order    [0, 1, 0]

    Args:
        runs: Those of each rank. They are numbered through all ranks.
        order: The numbers of the runs that make up all the items, one after the other.
    """

    runs: list[list[range]]
    order: list[int]

    @classmethod
    def of(cls, costs: Sequence[int], originals: Sequence[int], num_ranks: int) -> "Division":
        """Give each rank about the same cost. `originals` has for each item the first one that equals it."""
        distinct = [item for item, original in enumerate(originals) if item == original]
        shares = [distinct[x.start : x.stop] for x in split_evenly([costs[item] for item in distinct], num_ranks)]
        # A run must end wherever the items, in any of their repetitions, do not continue with the next one.
        starts = {share[0] for share in shares if share} | {originals[-1] + 1}
        for previous, item in pairwise(originals):
            if item != previous + 1:
                starts |= {previous + 1, item}

        runs = []
        for share in shares:
            cuts = [place for place, item in enumerate(share) if item in starts]
            runs.append([range(share[first], share[stop - 1] + 1) for first, stop in pairwise([*cuts, len(share)])])
        numbers = {run.start: number for number, run in enumerate(run for of_rank in runs for run in of_rank)}
        return cls(runs, [numbers[item] for item in originals if item in numbers])

    @property
    def has_repeats(self) -> bool:
        return len(self.order) > sum(map(len, self.runs))

    def repeated_indices(self, run_lengths: Sequence[int]) -> Tensor:
        """Return the index that takes the features of all the items from those of the runs, laid end to end."""
        bounds = list(accumulate(run_lengths, initial=0))
        return torch.cat([torch.arange(bounds[run], bounds[run + 1]) for run in self.order])


def find_originals(items: Items) -> list[int]:
    """Return for each item the first one that has exactly the same arguments. Videos are compared in full."""
    bounds = accumulate(items.entries or [1] * len(items.costs), initial=0)
    originals: list[int] = []
    seen: dict[int, tuple[int, Arguments]] = {}  # by a hash of the arguments: the first item, and the arguments
    with on_threads(COMPARING_THREADS):
        for start, stop in pairwise(bounds):
            taken = items.take(start, stop)
            arguments = {name: stored_values(x) if isinstance(x, Tensor) else x for name, x in taken.items()}
            key = fingerprint([stop - start, arguments], samples=True)
            first, first_arguments = seen.setdefault(key, (start, arguments))
            if first != start and not all(_is_same(x, first_arguments[name]) for name, x in arguments.items()):
                first = start
            originals += range(first, first + stop - start)
    return originals


def _is_same(x: object, other: object) -> bool:
    """Whether an argument can stand in for another. One that needs its own gradient cannot."""
    if isinstance(x, Tensor) and isinstance(other, Tensor):
        return not x.requires_grad and (x.is_set_to(other) or x.equal(other))
    if isinstance(x, list | tuple) and isinstance(other, list | tuple):
        return len(x) == len(other) and all(map(_is_same, x, other))
    return x is other or (isinstance(x, int | float | str) and x == other)
