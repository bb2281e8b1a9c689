"""The segments of a batch: which tokens belong together, and which come before each one."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

NONE = -1  # in place of the index of a token or a segment


@dataclass(frozen=True, eq=False)
class Segments:
    """Divides each sequence of a batch into runs of consecutive tokens. All tensors are on the host.

    A segment without a parent is a document: its tokens see nothing before it.
    A segment with a parent is a branch, which continues from the parent's last token.
    Padding belongs to the segment before it, and left padding to the sequence's first.

    Segments are numbered through the full batch. A token's *flat index* is `sequence * length + index`.

    Args:
        non_padding: `[batch, length]`, False on padding.
        starts: `[batch, length]`, True on the first token of each segment but a sequence's first.
        parents: For each segment, the number of its parent, which comes before it, or `NONE`.
            By default all are documents.
    """

    non_padding: Tensor
    starts: Tensor
    parents: Tensor | None = None

    @classmethod
    def unpacked(cls, non_padding: Tensor) -> "Segments":
        """Return one document for each sequence."""
        return cls(non_padding, torch.zeros_like(non_padding))

    @property
    def shape(self) -> tuple[int, int]:
        """The batch size and the sequences' length."""
        batch_size, length = self.non_padding.shape
        return batch_size, length

    @cached_property
    def is_packed(self) -> bool:
        """Whether any sequence has more than one segment."""
        return bool(self.starts.any())

    @cached_property
    def begin(self) -> Tensor:
        """`[batch, length]`: the index in its sequence at which each token's segment begins."""
        return (self._indices * self.starts).cummax(1).values

    @cached_property
    def end(self) -> Tensor:
        """`[batch, length]`: the index in its sequence after each token's segment."""
        length = self.shape[1]
        next_starts = F.pad(self._indices.where(self.starts, length)[:, 1:], (0, 1), value=length)
        return next_starts.flip(1).cummin(1).values.flip(1)

    @cached_property
    def offsets(self) -> Tensor:
        """`[batch, length]`: each token's distance from its segment's first non-padding token.

        It is negative on left padding.
        """
        return self._indices - self.begin.maximum(left_padding(self.non_padding)[:, None])

    @cached_property
    def ids(self) -> Tensor:
        """`[batch, length]`: the number of each token's segment."""
        return self._is_first.flatten().cumsum(0).view(self.shape) - 1

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """`[segments + 1]`: the flat index of each segment's first token, and then the number of tokens."""
        firsts = self._is_first.flatten().nonzero()[:, 0]
        return F.pad(firsts, (0, 1), value=self.non_padding.numel())

    @cached_property
    def depths(self) -> Tensor:
        """`[segments]`: how many ancestors each segment has."""
        depths = [0] * (len(self.cu_seqlens) - 1)
        for segment, parent in enumerate([] if self.parents is None else self.parents.tolist()):
            if parent != NONE:
                depths[segment] = depths[parent] + 1
        return torch.tensor(depths)

    def predecessors(self, tokens: Tensor, count: int) -> Tensor:
        """Return the `count` tokens that come before each of `tokens`, following branches to their parents.

        Args:
            tokens: `[n]` flat indices.
            count: How far to look back.

        Returns:
            `[n, count]` flat indices, the earliest first. Those before the start of a document are `NONE`.
        """
        found = tokens[:, None] + torch.arange(-count, 0)
        segment = self.ids.flatten()[tokens, None].expand_as(found)
        while True:
            overshoot = self.cu_seqlens[segment] - found
            if self.parents is None:
                break
            parent = self.parents[segment]
            goes_to_parent = (overshoot > 0) & (parent != NONE)
            if not goes_to_parent.any():
                break
            found = torch.where(goes_to_parent, self.cu_seqlens[parent + 1] - overshoot, found)
            segment = torch.where(goes_to_parent, parent, segment)
        return found.masked_fill(overshoot > 0, NONE)

    @property
    def _indices(self) -> Tensor:
        return torch.arange(self.shape[1])

    @property
    def _is_first(self) -> Tensor:
        return self.starts | (self._indices == 0)


def left_padding(non_padding: Tensor) -> Tensor:
    """Return how many padding tokens each sequence begins with."""
    if non_padding[:, 0].all():
        return non_padding.new_zeros(len(non_padding), dtype=torch.long)
    return (non_padding.cumsum(1) == 0).sum(1)
