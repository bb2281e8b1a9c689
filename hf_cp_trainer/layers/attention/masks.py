"""Masks as ranges: each query sees one run of keys, found by a binary search of the model's own mask function."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.masking_utils import causal_mask_function

from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.attention.schedule import KeyRanges, Schedule
from hf_cp_trainer.plan.segments import Segments, left_padding

# transformers' form: takes the indices of sequences, heads, queries and keys, and says whether a query sees a key.
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# Ours: takes `[batch, n]` indices of queries and of keys, each within its full sequence.
Visibility = Callable[[Tensor, Tensor], Tensor]

CHECKED_QUERIES = 24  # are compared with the mask function over all keys
CHECKED_BLOCKS = 512  # consecutive blocks, such as images, whose first tokens are compared with each other


class Mask:
    """What the model passes to attention in place of a length x length tensor.

    Args:
        function: The model's mask function.
        shape: The shape that the tensor would have.
        padding: The 2-D attention mask that the model gave transformers, if any.
        is_local: The mask was made inside the decoder, from tensors that were already sharded.

    Attributes:
        schedule: How attention runs under this mask. It is made once, and all layers share it.
    """

    ndim = 4

    def __init__(self, function: MaskFunction, shape: tuple[int, ...], padding: Tensor | None, is_local: bool) -> None:
        self.function = function
        self.shape = shape
        self.padding = padding
        self.is_local = is_local
        self.schedule: Schedule | None = None

    def name(self) -> str:
        """Return the names of the functions that make up the mask, for messages."""
        functions = [value for value in _closure_values(self.function) if hasattr(value, "__code__")]
        names = [getattr(function, "__qualname__", "").split(".")[0] for function in functions]
        return ", ".join(dict.fromkeys(names))

    def key_ranges(self, segments: Segments, device: torch.device) -> KeyRanges:
        """Return the keys that each token sees within its segment. Raise if they are not one range."""
        batch_size, length = segments.shape
        if self.function is causal_mask_function:
            return KeyRanges(segments.begin, torch.arange(1, length + 1).expand(batch_size, -1))
        token = torch.arange(length, device=device).expand(batch_size, -1)
        begin, end, non_padding = (x.to(device) for x in (segments.begin, segments.end, segments.non_padding))
        sees = self._visibility(segments, device)

        # Padding is never a key, whatever the function says of it. The search tests the next non-padding token instead.
        next_non_padding = token.where(non_padding, length).flip(1).cummin(1).values.flip(1)
        next_non_padding = F.pad(next_non_padding, (0, 1), value=length)

        def sees_earlier(key: Tensor) -> Tensor:
            return sees(token, next_non_padding.gather(1, key).minimum(token))

        def misses_later(key: Tensor) -> Tensor:
            key = next_non_padding.gather(1, key)
            return (key >= end) | ~sees(token, key.clamp(max=length - 1))

        low = _first_true(sees_earlier, begin, token)
        high = _first_true(misses_later, token + 1, end)

        # The search assumes that each query sees itself, and that there are no gaps. Test that on a sample.
        is_exact = sees(token, token).all()
        for query, key in self._pairs_to_check(length, device):
            query = query.expand(batch_size, -1)
            key = key.expand(batch_size, -1)
            in_segment = (key >= begin.gather(1, query)) & (key < end.gather(1, query))
            in_range = (key >= low.gather(1, query)) & (key < high.gather(1, query))
            agrees = (sees(query, key) & in_segment) == in_range
            is_exact &= (agrees | ~non_padding.gather(1, key)).all()
        if not is_exact:
            raise UnsupportedError(
                f"The attention mask ({self.name()}) does not give each token one unbroken range of keys, so context "
                f"parallelism cannot express it. {USE_TRAINER}"
            )
        return KeyRanges(low.cpu(), high.cpu())

    def looks_ahead(self, device: torch.device) -> bool:
        """Whether any token of the first sequence sees a later one. It tries all pairs, so the mask must be small."""
        query, key = torch.triu_indices(self.shape[2], self.shape[3], offset=1, device=device)
        first = torch.zeros_like(query)
        return bool(self.function(first, first, query, key).any())

    def _pairs_to_check(self, length: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield queries and keys: a few queries with all keys, and then the first tokens of blocks with each other.

        A block begins wherever a value changes in a `[batch, length]` tensor that the mask function reads.
        """
        token = torch.arange(length, device=device)
        for query in torch.linspace(0, length - 1, min(length, CHECKED_QUERIES)).long().tolist():
            yield token[query : query + 1], token
        begins_block = token == 0
        for x in _closure_values(self.function):
            if isinstance(x, Tensor) and x.shape[1:] == (length,):
                begins_block[1:] |= (x[:, 1:] != x[:, :-1]).any(0).to(device)
        block_starts = token[begins_block]
        for first in range(0, len(block_starts), CHECKED_BLOCKS // 2):
            starts = block_starts[first : first + CHECKED_BLOCKS]
            yield starts.repeat_interleave(len(starts)), starts.repeat(len(starts))

    def _visibility(self, segments: Segments, device: torch.device) -> Visibility:
        """Return the mask function in terms of the tokens' indices in their full sequences."""
        # A mask that was made for a prefix tree has one sequence, which stands for all.
        sequence = torch.arange(len(segments.non_padding), device=device)[:, None].clamp(max=self.shape[0] - 1)
        origins = self._origins(segments, device)

        def sees(query: Tensor, key: Tensor) -> Tensor:
            origin = origins.gather(1, query)
            head = sequence * 0
            return self.function(sequence, head, (query - origin).expand_as(key), key - origin).expand_as(key)

        return sees

    def _origins(self, segments: Segments, device: torch.device) -> Tensor:
        """Return `[batch, length]`: for each query, the token that the mask function is to count as index 0."""
        reads_tokens = any(isinstance(value, Tensor) and value.ndim > 1 for value in _closure_values(self.function))
        if reads_tokens and self.is_local:
            raise UnsupportedError(
                f"The decoder builds its attention mask ({self.name()}) from its own tokens, of which a rank has "
                f"only a part. {USE_TRAINER}"
            )
        if reads_tokens:  # it looks the indices up in tensors of the full batch
            return torch.zeros_like(segments.begin, device=device)
        # Count from each document's start, as if it ran alone. Chunked masks subtract the left padding that they saw.
        origins = (torch.arange(segments.shape[1]) - segments.offsets).to(device)
        if self.padding is not None:
            origins = origins - left_padding(self.padding)[:, None]
        return origins


def _first_true(predicate: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """Return, for each element, the first value in `[low, high)` from which `predicate` is true, or else `high`."""
    for _ in range(low.shape[1].bit_length()):
        middle = (low + high) // 2
        found = predicate(middle) | (low == high)
        low = low.where(found, middle + 1)
        high = middle.where(found, high)
    return high


def _closure_values(value: object) -> Iterator[object]:
    """Yield a function and, recursively, all that it closes over."""
    yield value
    cells = getattr(value, "__closure__", None) or ()
    children = value if isinstance(value, tuple | list) else [cell.cell_contents for cell in cells]
    for child in children:
        yield from _closure_values(child)
