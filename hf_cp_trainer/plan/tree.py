"""A batch as a prefix tree: one sequence that holds each shared prefix once, followed by its branches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.plan.branches import MIN_SAVED_FRACTION, Branch, cut_into_branches, min_fork_saving, sort_by_prefix
from hf_cp_trainer.plan.segments import Segments


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """The distinct tokens of a batch, and the way to them and back. All tensors are on the host.

        batch    a b c d      tree    a b c d x y      indices    0 1 2 3      sources    0 1 2 3 6 7
                 a b x y                                          0 1 4 5

    Args:
        batch: The caller's documents and padding.
        segments: The tree's. They are one sequence, in depth-first order.
        indices: For each token of the flattened batch, its index in the tree.
        sources: For each token of the tree, the flat index of one of the batch's tokens that it stands for.
    """

    batch: Segments
    segments: Segments
    indices: Tensor
    sources: Tensor

    @classmethod
    def find(
        cls, batch: Segments, identities: Sequence[Tensor], lookahead: Tensor | None = None
    ) -> "PrefixTree | None":
        """Return the tree of a batch's documents, or `None` if it would save too few tokens.

        Args:
            batch: The documents and padding.
            identities: `[batch, length]` integers. Two tokens are the same if they agree in all of these.
            lookahead: `[batch, length]`: how far beyond itself each token attends, if any does. No document forks
                between a token and one that it sees.
        """
        firsts = batch.cu_seqlens.tolist()
        values = torch.stack([x.long() for x in (batch.non_padding, *identities)], -1).flatten(0, 1).numpy()
        documents = [values[start:stop].tobytes() for start, stop in pairwise(firsts)]
        order, common = sort_by_prefix(documents, token_bytes=values[0].nbytes)
        min_saved = MIN_SAVED_FRACTION * len(values)
        if sum(common) < min_saved:
            return None

        last_forks = _last_possible_forks(batch, lookahead)
        starts = [firsts[document] for document in order]
        shareable = [
            int(last_forks[start + count - 1]) if count else 0 for start, count in zip(starts[:-1], common, strict=True)
        ]
        lengths = [firsts[document + 1] - firsts[document] for document in order]
        branches = cut_into_branches(lengths, shareable, min_fork_saving(len(values)))
        if len(values) - sum(branch.size for branch in branches) < min_saved:
            return None
        return cls._of_branches(batch, starts, branches)

    @classmethod
    def _of_branches(cls, batch: Segments, document_starts: list[int], branches: list[Branch]) -> "PrefixTree":
        """Lay the branches end to end. `document_starts` has each sorted document's first flat index."""
        bounds = np.cumsum([0, *(branch.size for branch in branches)])
        indices = np.empty(batch.non_padding.numel(), np.int64)
        sources = np.empty(bounds[-1], np.int64)
        for branch, (start, stop) in zip(branches, pairwise(bounds), strict=True):
            in_tree = np.arange(start, stop)
            for document in branch.documents:
                first = document_starts[document] + branch.start
                indices[first : first + branch.size] = in_tree
            source_start = document_starts[branch.documents[0]] + branch.start
            sources[start:stop] = source_start + np.arange(branch.size)
        starts = torch.zeros(1, len(sources), dtype=torch.bool)
        starts[0, bounds[1:-1]] = True
        non_padding = batch.non_padding.flatten()[None, sources]
        segments = Segments(non_padding, starts, torch.tensor([branch.parent for branch in branches]))
        return cls(batch, segments, torch.from_numpy(indices), torch.from_numpy(sources))

    @property
    def saved_fraction(self) -> float:
        """The fraction of the batch's tokens that are not computed, because they repeat others."""
        return 1 - len(self.sources) / len(self.indices)

    @property
    def repeats_every_token(self) -> bool:
        """Whether the batch has each of the tree's tokens at least twice, as if it were joined with itself."""
        return bool(self.indices.bincount().min() > 1)

    @cached_property
    def offsets(self) -> Tensor:
        """`[tokens]`: how many tokens come before each of the tree's, in its documents."""
        return _offsets_in_documents(self.batch)[self.sources]

    def split_key_ranges(self, low: Tensor, high: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Translate a mask of the batch into ranges of the tree's tokens.

        In the batch a query sees one range of keys. In the tree that range is cut at each fork on the way to the root.

        Args:
            low: `[batch, length]`: the index in its sequence of the first key that each query sees.
            high: `[batch, length]`: the index after the last.

        Yields:
            `low` and `high` for each token of the tree: first within its own segment, and then within its ancestor at
            each depth. The range is empty if it has no ancestor there.
        """
        low_offsets = self._shared_offsets(low)
        high_offsets = self._shared_offsets(high)
        own = self.segments.ids[0]
        starts = self.segments.cu_seqlens[:-1]
        sizes = self.segments.cu_seqlens.diff()
        start_offsets = self.offsets[starts]
        if (high_offsets > (start_offsets + sizes)[own]).any():
            raise _mask_error()

        def range_within(segment: Tensor) -> tuple[Tensor, Tensor]:
            first = (low_offsets - start_offsets[segment]).clamp(min=0).minimum(sizes[segment])
            stop = (high_offsets - start_offsets[segment]).clamp(min=0).minimum(sizes[segment])
            return starts[segment] + first, starts[segment] + stop

        yield range_within(own)
        depths = self.segments.depths
        numbers = torch.arange(len(depths))
        for depth in range(int(depths.max())):
            ancestors = (numbers * (depths == depth)).cummax(0).values  # the last segment so far at that depth
            first, stop = range_within(ancestors[own])
            yield first, stop.where(depths[own] > depth, first)

    def _shared_offsets(self, keys: Tensor) -> Tensor:
        """Return a key's offset in its document for each token of the tree. All the token's copies must agree."""
        offsets = (keys - self.batch.begin).flatten()
        shared = offsets[self.sources]
        if not shared[self.indices].equal(offsets):
            raise _mask_error()
        return shared


def _offsets_in_documents(batch: Segments) -> Tensor:
    """Return for each token of the flattened batch how many come before it in its document, padding included."""
    return (torch.arange(batch.shape[1]) - batch.begin).flatten()


def _last_possible_forks(batch: Segments, lookahead: Tensor | None) -> Tensor:
    """Return for each token of the flattened batch the longest prefix of its document, up to it, that can be shared.

    A prefix must end with a token that is no padding, and none of its tokens may attend beyond it.
    """
    tokens = torch.arange(batch.non_padding.numel())
    can_end_prefix = batch.non_padding.flatten()
    if lookahead is not None:
        can_end_prefix = can_end_prefix & ((tokens + lookahead.flatten()).cummax(0).values == tokens)
    stops = ((tokens + 1) * can_end_prefix).cummax(0).values
    document_starts = tokens - _offsets_in_documents(batch)
    return (stops - document_starts).clamp(min=0)


def _mask_error() -> UnsupportedError:
    return UnsupportedError(
        "The attention mask treats a common prefix differently in the sequences that share it. Set "
        "`share_prefixes=False`."
    )
