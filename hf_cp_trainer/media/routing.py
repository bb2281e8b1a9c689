"""Where the rows of embeddings and features lie, and how a rank gets those that it wants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.plan.route import Route
from hf_cp_trainer.tensors import upload

ZERO = -1  # the number of a row of zeros


class Source(Protocol):
    def __call__(self, wanted: Sequence[Tensor]) -> Tensor:
        """Return `[rows, width]` for this rank, given the rows that each rank wants, as host tensors."""


@dataclass
class Replicated:
    """Rows that every rank can make: a tensor's, or tokens' embeddings."""

    cp: Group
    take: Callable[[Tensor], Tensor]

    def __call__(self, wanted: Sequence[Tensor]) -> Tensor:
        return self.take(upload(wanted[self.cp.rank], self.cp.device))


@dataclass
class Encoded:
    """Features of which rank r has made the next `counts[r]` rows."""

    cp: Group
    local: Tensor
    counts: Sequence[int]

    def __call__(self, wanted: Sequence[Tensor]) -> Tensor:
        features = self.local[: self.counts[self.cp.rank]]  # a rank that got no item has encoded a spare one
        return Route.fetch(self.cp, self.counts, wanted)(features)


@dataclass
class RowTable:
    """Numbers the rows of all the sources of one call of the model."""

    cp: Group
    on_gather: Callable[[str], None]  # given the operation that needs all the rows on every rank
    sources: list[tuple[range, Source]] = field(default_factory=list)

    def add(self, source: Source, shape: Sequence[int]) -> Tensor:
        """Return the numbers of its rows, in this shape."""
        start = self.sources[-1][0].stop if self.sources else 0
        self.sources.append((range(start, start + torch.Size(shape).numel()), source))
        return torch.arange(start, self.sources[-1][0].stop, device="cpu").view(shape)

    def fetch(self, wanted: Sequence[Tensor], width: int, dtype: torch.dtype) -> Tensor:
        """Return the rows `wanted[rank]`. Every rank of the group must call it, with the same numbers."""
        own, parts = wanted[self.cp.rank], []
        for span, source in self.sources:
            places = [_places_within(rows, span) for rows in wanted]
            if any(map(len, places)):
                rows = source([rows.take(at) - span.start for rows, at in zip(wanted, places, strict=True)])
                parts.append((places[self.cp.rank], rows.to(dtype)))
        if len(parts) == 1 and len(parts[0][0]) == len(own):
            return parts[0][1]
        out = torch.zeros(len(own), width, dtype=dtype, device=self.cp.device)
        for at, rows in parts:
            out.index_put_((upload(at, out.device),), rows)
        return out


def _places_within(rows: Tensor, span: range) -> Tensor:
    """The device waits for this, and NumPy is several times as fast as torch on the host."""
    numbers = rows.numpy()
    return torch.from_numpy(np.flatnonzero((numbers >= span.start) & (numbers < span.stop)))
