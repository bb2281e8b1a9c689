"""Putting the ranks' features together as the output that the tower would give for all the items.

That output is lazy if the merge can be, and no feature moves yet. Otherwise every rank gathers it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_cp_trainer.media.lazy_embeddings import LazyEmbeddings, version_of
from hf_cp_trainer.media.outputs import Features, TowerOutput, as_tensor, entry_lengths, list_features, map_features
from hf_cp_trainer.media.shares import cost_of
from hf_cp_trainer.media.vectors import ShardedVectors, VectorTable
from hf_cp_trainer.model.families import Items

# For each rank, the lengths of the entries of its features. A tensor counts as one entry, and a spare item as none.
Lengths = Sequence[list[int]]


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
    """

    table: VectorTable
    is_lazy: bool
    assembled: list[AssembledTensor] = field(default_factory=list)

    def assemble_output(
        self, output: TowerOutput, items: Items, runs: list[range], local: range, kind: str
    ) -> TowerOutput:
        """Return the output for all the items.

        Args:
            output: This rank's.
            items: All the items.
            runs: The items of each rank.
            local: Those that this rank has encoded: its run, or a spare item if that is empty.
            kind: The kind of media, for an error.
        """
        all_features = list_features(output, items.outputs)
        if items.proportional:
            all_lengths = [_infer_lengths(features, items, runs, local) for features in all_features]
        else:
            all_lengths = self._exchange_lengths(all_features, is_spare=not runs[self.table.cp.rank], kind=kind)
        lengths = iter(all_lengths)
        return map_features(lambda features: self.assemble(features, next(lengths), items), [output], items.outputs)

    def assemble(self, features: Features, lengths: Lengths, items: Items) -> Features:
        """Return the features of all the items, from this rank's."""
        cp = self.table.cp
        local = as_tensor(features)
        counts = list(map(sum, lengths))
        full: Tensor
        if self.is_lazy and local.is_floating_point() and local.ndim > 1:
            vector_counts = [count * local.shape[1:-1].numel() for count in counts]
            source = ShardedVectors(cp, local.flatten(0, -2), vector_counts)
            full = LazyEmbeddings.of(self.table, source, (sum(counts), *local.shape[1:]), local.dtype)
        else:
            full = torch.cat(cp.all_gather_uneven(local[: counts[cp.rank]], counts))

        if not isinstance(features, Tensor):
            return full.split(entry_lengths(items, [length for of_rank in lengths for length in of_rank]))
        if full.ndim == 3:
            self.assembled.append(AssembledTensor(full, version_of(full), features, lengths, items))
        return full

    def _exchange_lengths(self, all_features: list[Features], is_spare: bool, kind: str) -> list[Lengths]:
        """Return the lengths of each of an output's features, by an all-gather. Raise if their other axes differ."""
        all_entries = [[x] if isinstance(x, Tensor) else x for x in all_features]
        local_lengths = [[] if is_spare else list(map(len, entries)) for entries in all_entries]
        local_shapes = [entries[0].shape[1:] for entries in all_entries]
        gathered = self.table.cp.all_gather_object((local_lengths, local_shapes))
        lengths_by_rank, shapes_by_rank = zip(*gathered, strict=True)
        for shapes in shapes_by_rank:
            if shapes != shapes_by_rank[0]:
                raise ValueError(
                    f"The ranks' {kind} features differ in shape beyond their first axis: {shapes_by_rank[0]} and "
                    f"{shapes}. Pad all items alike, or use `register_family` to make the tower's input one item."
                )
        return list(zip(*lengths_by_rank, strict=True))


def _infer_lengths(features: Features, items: Items, runs: list[range], local: range) -> Lengths:
    """Return each rank's length without communication, for features whose length is proportional to the cost."""
    local_length = len(as_tensor(features))
    local_cost = cost_of(items, local)
    return [[cost_of(items, run) * local_length // local_cost] for run in runs]
