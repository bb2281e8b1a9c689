"""A rank's shard as pieces of documents, for layers that run the model's own code on one document at a time."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from hf_cp_trainer.plan.layout import Layout
from hf_cp_trainer.plan.segments import Segments


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of one document, inside one of this rank's chunks.

    Args:
        document: Its number in the batch.
        sequence: The one that it is in.
        chunk: Its chunk's number among all of this rank's, through the batch.
        local: Its tokens, within this rank's shard of that sequence.
        offset: Of its first token, from the document's start.
    """

    document: int
    sequence: int
    chunk: int
    local: slice
    offset: int

    @property
    def size(self) -> int:
        return int(self.local.stop - self.local.start)

    def part(self, start: int, stop: int) -> "Piece":
        """Return its tokens from `start` up to `stop`."""
        local = slice(self.local.start + start, self.local.start + stop)
        return Piece(self.document, self.sequence, self.chunk, local, self.offset + start)


class Pieces:
    """The documents of a batch, and this rank's pieces of them.

    A document has the padding that it would have if it ran alone on one process.
    So the left padding of a packed sequence is a document of its own.
    In a prefix tree, each branch counts as a document.
    The layout's padding follows a sequence's last document, and does not count in its size.

    Attributes:
        firsts: The flat index of each document's first token.
        sizes: Each document's number of tokens.
        local_documents: The document of each token of this rank's flattened shard.
        local_flat_indices: The flat index of each of those tokens.
        local: This rank's pieces, in the order of its shard.
    """

    def __init__(self, layout: Layout, segments: Segments) -> None:
        is_pack = segments.is_packed and segments.parents is None
        starts = segments.starts | ((segments.offsets == 0) & is_pack)
        starts[:, 0] = True
        documents = starts.flatten().cumsum(0) - 1
        sequence_starts = layout.length * torch.arange(layout.batch_size)[:, None]
        self.firsts: Tensor = starts.flatten().nonzero()[:, 0]
        self.sizes: list[int] = documents.bincount().tolist()
        self.local_documents: Tensor = layout.shard(documents.view_as(starts)).flatten()
        self.local_flat_indices: Tensor = (layout.local_indices + sequence_starts).flatten()

        begins_piece = torch.arange(layout.num_local_tokens) % layout.chunk_length == 0
        begins_piece[1:] |= self.local_documents.diff() != 0
        self.local: list[Piece] = []
        for start, stop in pairwise([*begins_piece.nonzero()[:, 0].tolist(), layout.num_local_tokens]):
            document = int(self.local_documents[start])
            sequence, first = divmod(start, layout.local_length)
            offset = int(self.local_flat_indices[start] - self.firsts[document])
            chunk = start // layout.chunk_length
            self.local.append(Piece(document, sequence, chunk, slice(first, first + stop - start), offset))

    @property
    def local_firsts(self) -> Tensor:
        """For each token of this rank's flattened shard, the flat index of its document's first token."""
        return self.firsts[self.local_documents]
