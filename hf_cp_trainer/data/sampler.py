"""Packing rows to a budget of tokens, and dealing the packs so that the replicas of a step finish together."""

import heapq
import random
import zlib
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

ATTENTION_EQUALS_THE_REST = 53_000  # the length of a document at which it does, in an 8B model


@dataclass
class PackingSampler:
    """A batch sampler that uses each row once in an epoch. Each batch is a pack, for a collator that flattens it.

    The packs are the same in every epoch, and their order follows from the seed and the epoch. Each run of `replicas`
    packs has about equal costs. A pack is empty only if the rows are too few to give every replica one.

    Args:
        lengths: Each row's count of tokens, its media's included.
        budget: The most tokens in a pack.
        replicas: How many packs are trained together. `ContextParallelTrainer` sets it to those of an optimizer step.
        seed: For the order.
    """

    lengths: Sequence[int]
    budget: int
    replicas: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        self.epoch, self._lengths = 0, np.asarray(self.lengths, dtype=np.int64)
        if (longest := self._lengths.max(initial=0)) > self.budget or not longest:
            raise ValueError(f"The longest row has {longest:,} tokens. Give rows, and a budget that holds each.")

    @property
    def sampler(self) -> "PackingSampler":
        """Where Accelerate looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def describe(self) -> str:
        """Return what decides the packs and their order, besides `replicas`."""
        checksum = zlib.crc32(self._lengths.astype("<i8").tobytes())
        return f"budget {self.budget}, seed {self.seed}, lengths {checksum:08x}"

    def cost(self, pack: Sequence[int]) -> float:
        lengths = self._lengths[list(pack)]
        return float(lengths.sum() + lengths @ lengths / ATTENTION_EQUALS_THE_REST)

    def __len__(self) -> int:
        return len(self._packs)

    def __iter__(self) -> Iterator[list[int]]:
        firsts = list(range(0, len(self), self.replicas))
        random.Random(f"{self.seed} {self.epoch}").shuffle(firsts)
        return (list(pack) for first in firsts for pack in self._packs[first : first + self.replicas])

    @cached_property
    def _packs(self) -> list[list[int]]:
        """From the costliest to the cheapest, and as many as the replicas share out."""
        packs = self._best_fit()
        by_rows = [(-len(pack), number) for number, pack in enumerate(packs)]
        heapq.heapify(by_rows)
        while len(packs) % self.replicas:
            number = heapq.heappop(by_rows)[1]
            packs.append(packs[number][1::2])
            del packs[number][1::2]
            for half in (number, len(packs) - 1):
                heapq.heappush(by_rows, (-len(packs[half]), half))
        return sorted(packs, key=self.cost, reverse=True)

    def _best_fit(self) -> list[list[int]]:
        """From the longest row down, each goes into the fullest pack that has room."""
        rows = np.random.RandomState(self.seed % 2**32).permutation(len(self.lengths))  # for rows of equal length
        rows = rows[np.argsort(-self._lengths[rows], kind="stable")]
        packs: list[list[int]] = []
        rooms: list[int] = []  # each amount of room that some pack has, in order
        with_room: defaultdict[int, list[list[int]]] = defaultdict(list)
        for row, length in zip(rows.tolist(), self._lengths[rows].tolist(), strict=True):
            if (place := bisect_left(rooms, length)) == len(rooms):
                room = self.budget
                packs.append(pack := [])
            else:
                room = rooms[place]
                pack = with_room[room].pop()
                if not with_room[room]:
                    del rooms[place], with_room[room]
            pack.append(row)
            if not with_room[room - length]:
                insort(rooms, room - length)
            with_room[room - length].append(pack)
        return packs
