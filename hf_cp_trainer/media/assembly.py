"""Putting the ranks' features together as the output that the tower would give for all the items.

That output is lazy if the merge can be, and no feature moves yet. Otherwise every rank gathers it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.media.division import Division
from hf_cp_trainer.media.lazy_embeddings import LazyEmbeddings, version_of
from hf_cp_trainer.media.outputs import (
    Features,
    TowerOutput,
    as_tensor,
    concatenate_features,
    entry_lengths,
    list_features,
    map_features,
)
from hf_cp_trainer.media.placeholders import Repeats
from hf_cp_trainer.media.shares import cost_of
from hf_cp_trainer.media.vectors import ShardedVectors, VectorTable
from hf_cp_trainer.model.families import Items


class Lengths(NamedTuple):
    """The lengths of one field of features, as the ranks have encoded it.

    Args:
        division: The ranks' runs of items.
        entries: For each run, the lengths of its entries. A tensor counts as one entry.
    """

    division: Division
    entries: list[list[int]]

    @property
    def by_run(self) -> list[int]:
        return list(map(sum, self.entries))

    @property
    def by_rank(self) -> list[int]:
        by_run = iter(self.by_run)
        return [sum(islice(by_run, len(runs))) for runs in self.division.runs]

    @property
    def of_all_entries(self) -> list[int]:
        """The entries' lengths for all the items, with each run as often as it repeats."""
        return [length for run in self.division.order for length in self.entries[run]]


@dataclass(frozen=True)
class AssembledTensor:
    """A `[items, tokens, width]` tensor in a shared tower's output, and what it was put together from.

    Args:
        full: The tensor that the model got.
        version: Its version counter at that time.
        local: This rank's items of it.
        lengths: Each rank's number of items.
        items: The tower's input.
    """

    full: Tensor
    version: int | None
    local: Tensor
    lengths: Lengths
    items: Items

    def is_unchanged(self, x: object) -> bool:
        """Whether `x` is this very tensor, and is known not to have been changed in place."""
        return x is self.full and self.version is not None and self.version == version_of(self.full)


@dataclass
class FeatureAssembler:
    """Assembles the towers' outputs in one call of the model. Every rank of the group must call its methods.

    Args:
        table: The call's ids of vectors.
        is_lazy: Whether the model may get lazy tensors.
        assembled: The results so far that a projector could take apart again.
        repeats: Those of each kind of media that had any.
    """

    table: VectorTable
    is_lazy: bool
    assembled: list[AssembledTensor] = field(default_factory=list)
    repeats: dict[str, Repeats] = field(default_factory=dict)

    def assemble_output(
        self, outputs: dict[range, TowerOutput], items: Items, division: Division, kind: str
    ) -> TowerOutput:
        """Return the output for all the items.

        Args:
            outputs: For each of this rank's runs, or for a spare item if it has none.
            items: All the items.
            division: The runs of each rank.
            kind: The kind of media.
        """
        by_field = list(zip(*(list_features(output, items.outputs) for output in outputs.values()), strict=True))
        if items.proportional:
            first_run = next(iter(outputs))
            all_lengths = [_infer_lengths(by_run[0], first_run, items, division) for by_run in by_field]
        else:
            all_lengths = self._exchange_lengths(by_field, division, kind)
        if division.has_repeats and by_field:
            vectors_per_entry = _entries_of(by_field[0][0])[0].shape[1:-1].numel()
            features = division.repeated_indices([length * vectors_per_entry for length in all_lengths[0].by_run])
            self.repeats[kind] = self.repeats[kind]._replace(features=features)
        lengths = iter(all_lengths)

        def assemble(*by_run: Features) -> Features:
            return self.assemble(concatenate_features(*by_run), next(lengths), items)

        return map_features(assemble, list(outputs.values()), items.outputs)

    def assemble(self, features: Features, lengths: Lengths, items: Items) -> Features:
        """Return the features of all the items, from this rank's."""
        cp = self.table.cp
        local = as_tensor(features)
        counts = lengths.by_rank
        full: Tensor
        if self.is_lazy and local.is_floating_point() and local.ndim > 1:
            vector_counts = [count * local.shape[1:-1].numel() for count in counts]
            source = ShardedVectors(cp, local.flatten(0, -2), vector_counts)
            full = LazyEmbeddings.of(self.table, source, (sum(counts), *local.shape[1:]), local.dtype)
        else:
            full = torch.cat(cp.all_gather_uneven(local[: counts[cp.rank]], counts))
        if lengths.division.has_repeats:
            full = full[lengths.division.repeated_indices(lengths.by_run)]

        if not isinstance(features, Tensor):
            return full.split(entry_lengths(items, lengths.of_all_entries))
        if full.ndim == 3:
            self.assembled.append(AssembledTensor(full, version_of(full), features, lengths, items))
        return full

    def _exchange_lengths(self, by_field: Sequence[Sequence[Features]], division: Division, kind: str) -> list[Lengths]:
        """Return the lengths of each field of the output, by an all-gather. Raise if their other axes differ."""
        num_runs = len(division.runs[self.table.cp.rank])  # a spare item is no run
        local_lengths = [[list(map(len, _entries_of(x))) for x in by_run[:num_runs]] for by_run in by_field]
        local_shapes = [_entries_of(by_run[0])[0].shape[1:] for by_run in by_field]
        gathered = self.table.cp.all_gather_object((local_lengths, local_shapes))
        lengths_by_rank, shapes_by_rank = zip(*gathered, strict=True)
        for shapes in shapes_by_rank:
            if shapes != shapes_by_rank[0]:
                raise ValueError(
                    f"The ranks' {kind} features differ in shape beyond their first axis: {shapes_by_rank[0]} and "
                    f"{shapes}. Pad all items alike, or use `register_family` to make the tower's input one item."
                )
        return [
            Lengths(division, [entries for of_rank in of_field for entries in of_rank])
            for of_field in zip(*lengths_by_rank, strict=True)
        ]


def _entries_of(features: Features) -> Sequence[Tensor]:
    return [features] if isinstance(features, Tensor) else features


def _infer_lengths(features: Features, run: range, items: Items, division: Division) -> Lengths:
    """Return all runs' lengths without communication, from the features of one. They are proportional to the cost."""
    length = sum(map(len, _entries_of(features)))
    cost = cost_of(items, run)
    return Lengths(division, [[cost_of(items, x) * length // cost] for runs in division.runs for x in runs])
