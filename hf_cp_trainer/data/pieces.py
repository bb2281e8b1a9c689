"""Cutting a long text's tokens into pieces, and getting a piece again without tokenizing the text again.

The tokens of a text with many pieces are kept in a file of the cache, which all ranks and loader workers read.
"""

import hashlib
import zlib
from contextlib import suppress
from itertools import pairwise

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.data import cache
from hf_cp_trainer.data.conversation import Piece
from hf_cp_trainer.plan.batch import Inputs

MIN_PIECE_TOKENS = 2  # a lone token has no target
MIN_LIMIT = MIN_PIECE_TOKENS + 1  # so that a full piece can spare a token
MAX_UNKEPT_PIECES = 4  # a text with no more is tokenized for each, so that many short texts make no files
_TOKEN = np.dtype("<i4")


def piece_bounds(length: int, limit: int) -> list[int]:
    """Return where each piece starts, and then `length`. A last piece of one token takes one from the piece before."""
    starts = list(range(0, length, limit))
    starts[-1] = min(starts[-1], length - MIN_PIECE_TOKENS)
    return [*starts, length]


class PieceStore:
    """Cuts the texts of one tokenizer, and keeps their tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer_key = cache.digest(tokenizer.name_or_path, len(tokenizer))[:16]
        self._in_memory: dict[str, bytes] = {}  # the texts that the cache could not take

    def cut(self, input_ids: torch.Tensor, limit: int) -> dict[Piece, Inputs]:
        """Return the pieces of a text's tokens, in order, with their examples."""
        tokens = input_ids.numpy().astype(_TOKEN)
        document = hashlib.sha256(tokens.tobytes()).hexdigest()[:32]
        pieces = {}
        for start, stop in pairwise(piece_bounds(len(tokens), limit)):
            data = tokens[start:stop].tobytes()
            pieces[Piece(start, stop, document, zlib.crc32(data))] = _example(data)
        if len(pieces) > MAX_UNKEPT_PIECES:
            try:
                cache.write(cache.tokens_file(self._tokenizer_key, document), tokens.tobytes())
            except (OSError, ValueError):
                self._in_memory[document] = tokens.tobytes()
        return pieces

    def load(self, piece: Piece) -> Inputs | None:
        """Return a piece's example, or `None` if its tokens were not kept, or have been deleted or damaged."""
        start = piece.start * _TOKEN.itemsize
        stop = piece.stop * _TOKEN.itemsize
        data = self._in_memory.get(piece.document, b"")[start:stop]
        if not data:
            with (
                suppress(OSError, ValueError),
                cache.tokens_file(self._tokenizer_key, piece.document).open("rb") as file,
            ):
                file.seek(start)
                data = file.read(stop - start)
        return _example(data) if len(data) == stop - start and zlib.crc32(data) == piece.checksum else None


def _example(data: bytes) -> Inputs:
    input_ids = torch.from_numpy(np.frombuffer(data, _TOKEN).astype(np.int64))
    return {"input_ids": input_ids, "labels": input_ids.clone()}
