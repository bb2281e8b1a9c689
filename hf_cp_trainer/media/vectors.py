"""Giving each vector of embeddings and features an id, by which any rank can fetch it.

A *vector* is one token's embedding or one media feature: one entry along all of a tensor's axes but the last. Each
tensor that enters the merge is a *source*, and gets the next ids of the call's table:

    ids  0 to  99    the vocabulary's tokens  `ReplicatedVectors`: any rank can compute any of them
    ids 100 to 163   the images' features     `ShardedVectors`: each is on the rank that encoded it
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.plan.route import Route
from hf_cp_trainer.tensors import upload

ZERO_ID = -1  # stands for a vector of zeros


class VectorSource(Protocol):
    """A list of vectors, of which each rank can fetch any."""

    def fetch(self, wanted: Sequence[Tensor]) -> Tensor:
        """Return this rank's `[vectors, width]`, given the indices that each rank wants, on the host."""


@dataclass
class ReplicatedVectors:
    """Vectors that every rank has or can compute, such as an ordinary tensor's, or the tokens' embeddings.

    Args:
        cp: The ranks.
        take: Returns the vectors at some indices, which are on the device.
    """

    cp: Group
    take: Callable[[Tensor], Tensor]

    def fetch(self, wanted: Sequence[Tensor]) -> Tensor:
        return self.take(upload(wanted[self.cp.rank], self.cp.device))


@dataclass
class ShardedVectors:
    """Features of which each rank has encoded a consecutive part.

    Args:
        cp: The ranks.
        local: This rank's `[vectors, width]`.
        counts: How many vectors each rank contributes.
    """

    cp: Group
    local: Tensor
    counts: Sequence[int]

    def fetch(self, wanted: Sequence[Tensor]) -> Tensor:
        features = self.local[: self.counts[self.cp.rank]]  # a rank that got no item has encoded a spare one
        route = Route.fetch(self.cp, self.counts, wanted)
        return route(features)


@dataclass
class VectorTable:
    """All the sources of vectors in one call of the model.

    Args:
        cp: The ranks.
        on_gather: Called with an operation's name, before every rank gathers a full tensor for it.
        sources: Each source, with the ids of its vectors.
    """

    cp: Group
    on_gather: Callable[[str], None]
    sources: list[tuple[range, VectorSource]] = field(default_factory=list)

    def add(self, source: VectorSource, shape: Sequence[int]) -> Tensor:
        """Give a source the next ids, and return them as a host tensor of this shape."""
        start = self.sources[-1][0].stop if self.sources else 0
        stop = start + torch.Size(shape).numel()
        self.sources.append((range(start, stop), source))
        return torch.arange(start, stop, device="cpu").view(shape)

    def fetch(self, wanted: Sequence[Tensor], width: int, dtype: torch.dtype) -> Tensor:
        """Return the `[vectors, width]` that this rank wants. Every rank must call it, with the same arguments.

        Args:
            wanted: For each rank, the ids that it wants, on the host.
            width: The length of a vector.
            dtype: The result's.
        """
        fetched = []  # for each source in use: the places in the result that it fills, and its vectors
        for id_range, source in self.sources:
            places = [_places_in_range(ids, id_range) for ids in wanted]
            if any(map(len, places)):
                indices = [ids.take(at) - id_range.start for ids, at in zip(wanted, places, strict=True)]
                vectors = source.fetch(indices)
                fetched.append((places[self.cp.rank], vectors.to(dtype)))

        count = len(wanted[self.cp.rank])
        if len(fetched) == 1:
            at, vectors = fetched[0]
            if len(at) == count:
                return vectors
        result = torch.zeros(count, width, dtype=dtype, device=self.cp.device)
        for at, vectors in fetched:
            result.index_put_((upload(at, result.device),), vectors)
        return result


def _places_in_range(ids: Tensor, id_range: range) -> Tensor:
    """Return where `ids` has a value in the range. The device waits for this, and NumPy is several times as fast."""
    array = ids.numpy()
    return torch.from_numpy(np.flatnonzero((array >= id_range.start) & (array < id_range.stop)))
