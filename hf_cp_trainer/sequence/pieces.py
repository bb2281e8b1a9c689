"""The documents of a batch as runs of columns, and the pieces of them that one rank holds."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from hf_cp_trainer.sequence.documents import Documents
from hf_cp_trainer.sequence.zigzag import Zigzag


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of one document, inside one of this rank's chunks."""

    document: int
    row: int
    local: slice  # among this rank's tokens of the row
    offset: int  # of its first token in the document

    @property
    def size(self) -> int:
        return self.local.stop - self.local.start

    def part(self, start: int, stop: int) -> "Piece":
        local = slice(self.local.start + start, self.local.start + stop)
        return Piece(self.document, self.row, local, self.offset + start)


class Pieces:
    """A document has the padding that it would have on one process. The layout's own follows a row's last one."""

    def __init__(self, layout: Zigzag, documents: Documents) -> None:
        starts = documents.starts | ((documents.offsets == 0) & documents.packed)
        starts[:, 0] = True
        numbers = starts.flatten().cumsum(0) - 1
        self.firsts: Tensor = starts.flatten().nonzero()[:, 0]  # each document's place in the rows, laid end to end
        self.sizes: list[int] = numbers.bincount().tolist()
        self.documents: Tensor = layout.shard(numbers.view_as(starts)).flatten()  # of this rank's tokens
        self.places: Tensor = (
            layout.columns[layout.rank] + layout.length * torch.arange(layout.rows)[:, None]
        ).flatten()

        begins = torch.arange(len(self.places)) % layout.chunk == 0
        begins[1:] |= self.documents.diff() != 0
        self.own: list[Piece] = []
        for start, stop in pairwise([*begins.nonzero()[:, 0].tolist(), len(begins)]):
            document, (row, first) = int(self.documents[start]), divmod(start, layout.local)
            offset = int(self.places[start] - self.firsts[document])
            self.own.append(Piece(document, row, slice(first, first + stop - start), offset))
