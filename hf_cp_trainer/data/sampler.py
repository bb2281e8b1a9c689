"""Packing examples to a budget of tokens, and ordering the packs so that the replicas of a step finish together."""

import heapq
import random
import zlib
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_cp_trainer.data.prefixes import MAX_EXPANSION, PrefixGroup, group_by_prefix
from hf_cp_trainer.tensors import ceil_div

ATTENTION_BREAK_EVEN = 53_000  # the document length at which attention costs as much as the rest of an 8B model

Pack = list[int]  # the indices of its examples


@dataclass
class PackingSampler:
    """A batch sampler that uses each example once in an epoch. Each batch is a pack, for a collator that flattens it.

    The packs are the same in every epoch, and their order follows from the seed and the epoch. Each group of `replicas`
    consecutive packs has about equal costs. A pack is empty only if there are fewer examples than packs.

    Args:
        lengths: Each example's number of tokens, including those of its media.
        budget: The most tokens in a pack. A prefix that its examples share counts once.
        replicas: How many packs are trained together. `ContextParallelTrainer` sets it to those of an optimizer step.
        seed: The seed of the order.
        prefixes: Each example's key from `ChatCollator.prefixes`. Examples that begin alike then go into one pack.
    """

    lengths: Sequence[int]
    budget: int
    replicas: int = 1
    seed: int = 0
    prefixes: Sequence[bytes] | None = None

    def __post_init__(self) -> None:
        self.epoch = 0
        self._lengths = np.asarray(self.lengths, dtype=np.int64)
        longest = self._lengths.max(initial=0)
        if not 0 < longest <= self.budget:
            raise ValueError(f"The longest row has {longest:,} tokens. Give rows, and a budget that holds each.")
        if self.prefixes is not None and len(self.prefixes) != len(self.lengths):
            raise ValueError("`prefixes` and `lengths` are of different rows. Give one of each for every row.")

    @property
    def sampler(self) -> "PackingSampler":
        """This object, under the name at which Accelerate looks for `set_epoch`."""
        return self

    @property
    def shares_prefixes(self) -> bool:
        """Whether any examples are in one pack for their common prefix."""
        return bool(self._groups)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def describe(self) -> str:
        """Return what decides the packs and their order, besides `replicas`."""
        checksum = zlib.crc32(self._lengths.astype("<i8").tobytes())
        description = f"budget {self.budget}, seed {self.seed}, lengths {checksum:08x}"
        if self._groups:
            description += f", groups {zlib.crc32(repr([x.examples for x in self._groups]).encode()):08x}"
        return description

    def cost(self, pack: Sequence[int]) -> float:
        """Estimate a pack's compute, in tokens: a linear part, and attention's quadratic part for each document."""
        lengths = self._lengths[list(pack)]
        shared = self._shared[list(pack)]
        return float(lengths.sum() - shared.sum() + (lengths @ lengths - shared @ shared) / ATTENTION_BREAK_EVEN)

    def __len__(self) -> int:
        return len(self._packs)

    def __iter__(self) -> Iterator[Pack]:
        group_starts = list(range(0, len(self), self.replicas))
        random.Random(f"{self.seed} {self.epoch}").shuffle(group_starts)
        return (list(pack) for start in group_starts for pack in self._packs[start : start + self.replicas])

    @cached_property
    def _packs(self) -> list[Pack]:
        """The packs, from the costliest to the cheapest. Their number is a multiple of `replicas`."""
        # A pack of groups alone saves enough for the engine to share. With other examples in it, it might not.
        is_alone = self._shared == 0
        is_alone[[group.examples[0] for group in self._groups]] = False
        alone = np.flatnonzero(is_alone)
        packs = [alone[pack].tolist() for pack in self._pack_best_fit(self._lengths[alone])]
        for pack in self._pack_best_fit(np.array([self._room_for(group) for group in self._groups], dtype=np.int64)):
            packs.append([example for group in pack for example in self._groups[group].examples])
        self._split_to_fill_last_group(packs)
        return sorted(packs, key=self.cost, reverse=True)

    @cached_property
    def _groups(self) -> list[PrefixGroup]:
        return [] if self.prefixes is None else group_by_prefix(self._lengths.tolist(), self.prefixes, self.budget)

    @cached_property
    def _shared(self) -> np.ndarray:
        """For each example, the tokens that an earlier one of its group has already."""
        shared = np.zeros_like(self._lengths)
        for group in self._groups:
            shared[group.examples] = group.shared
        return shared

    def _room_for(self, group: PrefixGroup) -> int:
        """Return a group's part of the budget. It is large enough to also keep a pack within `MAX_EXPANSION`."""
        return max(group.tokens, ceil_div(int(self._lengths[group.examples].sum()), MAX_EXPANSION))

    def _pack_best_fit(self, lengths: np.ndarray) -> list[Pack]:
        """Pack by best-fit decreasing: from the longest item down, each goes into the fullest pack that has room."""
        shuffled = np.random.RandomState(self.seed % 2**32).permutation(len(lengths))  # orders equal lengths
        longest_first = shuffled[np.argsort(-lengths[shuffled], kind="stable")]
        packs: list[Pack] = []
        packs_by_room: defaultdict[int, list[Pack]] = defaultdict(list)  # the room is the number of free tokens
        rooms: list[int] = []  # the keys of `packs_by_room`, sorted
        for item, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
            position = bisect_left(rooms, length)
            if position == len(rooms):
                room = self.budget
                pack: Pack = []
                packs.append(pack)
            else:
                room = rooms[position]
                pack = packs_by_room[room].pop()
                if not packs_by_room[room]:
                    del rooms[position]
                    del packs_by_room[room]
            pack.append(item)
            room -= length
            if not packs_by_room[room]:
                insort(rooms, room)
            packs_by_room[room].append(pack)
        return packs

    def _split_to_fill_last_group(self, packs: list[Pack]) -> None:
        """Halve the packs that have the most examples, until the number of packs is a multiple of `replicas`."""
        most_examples_first = [(-len(pack), index) for index, pack in enumerate(packs)]
        heapq.heapify(most_examples_first)
        while len(packs) % self.replicas:
            _, index = heapq.heappop(most_examples_first)
            packs.append(packs[index][1::2])
            del packs[index][1::2]
            for half in (index, len(packs) - 1):
                heapq.heappush(most_examples_first, (-len(packs[half]), half))
