"""Masks as ranges: each query sees one run of keys, found by searching the model's own mask function."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.masking_utils import causal_mask_function

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.schedule import KeyRanges, Schedule
from hf_cp_trainer.layers.context import active_context
from hf_cp_trainer.plan.segments import Segments, left_padding

MaskFunction = Callable[[Any, Any, Any, Any], Any]  # (row, head, query, key) -> whether the query sees the key
CHECKED_QUERIES, CHECKED_BLOCKS = 24, 512


class Mask:
    """What the model passes to attention in place of a length x length tensor."""

    ndim = 4

    def __init__(self, function: MaskFunction, shape: tuple[int, ...], padding: Tensor | None, is_local: bool) -> None:
        self.function, self.shape, self.padding = function, shape, padding
        self.is_local = is_local  # made inside the decoder, from tensors that were already sharded
        self.schedule: Schedule | None = None

    def key_ranges(self, segments: Segments, device: torch.device) -> KeyRanges:
        """Return the keys that each token sees, or refuse a mask that is no single range of them."""
        rows, length = segments.shape
        if self.function is causal_mask_function:
            return KeyRanges(segments.begin, torch.arange(1, length + 1).expand(rows, -1))
        column = torch.arange(length, device=device).expand(rows, -1)
        first, end, real = (x.to(device) for x in (segments.begin, segments.end, segments.non_padding))
        sees = self._in_columns(segments, device)

        # Padding is never a key, whatever the function says of it. In the search, the next real token stands in.
        following = F.pad(column.where(real, length).flip(1).cummin(1).values.flip(1), (0, 1), value=length)
        low = _search(lambda key: sees(column, following.gather(1, key).minimum(column)), first, column)

        def hidden(key: Tensor) -> Tensor:
            key = following.gather(1, key)
            return (key >= end) | ~sees(column, key.clamp(max=length - 1))

        high = _search(hidden, column + 1, end)
        exact = sees(column, column).all()
        for query, key in self._checked_pairs(length, device):
            query, key = query.expand(rows, -1), key.expand(rows, -1)
            inside = [(key >= x.gather(1, query)) & (key < y.gather(1, query)) for x, y in ((first, end), (low, high))]
            exact &= (((sees(query, key) & inside[0]) == inside[1]) | ~real.gather(1, key)).all()
        if not exact:
            raise UnsupportedError(
                f"The attention mask ({self.name()}) does not give each token one unbroken range of keys, so context "
                "parallelism cannot express it. Train this model with `transformers.Trainer`."
            )
        return KeyRanges(low.cpu(), high.cpu())

    def _checked_pairs(self, length: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield queries and keys: a few queries with all keys, and the first tokens of all blocks with each other."""
        column = torch.arange(length, device=device)
        for place in torch.linspace(0, length - 1, min(length, CHECKED_QUERIES)).long().tolist():
            yield column[place : place + 1], column
        begins = column == 0
        for x in _captured(self.function):
            if isinstance(x, Tensor) and x.shape[1:] == (length,):
                begins[1:] |= (x[:, 1:] != x[:, :-1]).any(0).to(device)
        firsts = column[begins]
        for start in range(0, len(firsts), CHECKED_BLOCKS // 2):
            near = firsts[start : start + CHECKED_BLOCKS]
            yield near.repeat_interleave(len(near)), near.repeat(len(near))

    def _in_columns(self, segments: Segments, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the mask function over `[rows, n]` columns of the whole rows."""
        row = torch.arange(len(segments.non_padding), device=device)[:, None]
        origin = torch.zeros_like(segments.begin, device=device)
        if any(isinstance(value, Tensor) and value.ndim > 1 for value in _captured(self.function)):
            if self.is_local:
                raise UnsupportedError(
                    f"The decoder builds its attention mask ({self.name()}) from its own tokens, of which a rank has "
                    "only a part. Train this model with `transformers.Trainer`."
                )
        else:
            # Count from each document's start, as if it ran alone. Chunked masks subtract the left padding they saw.
            origin = (torch.arange(origin.shape[1]) - segments.offsets).to(device)
            if self.padding is not None:
                origin = origin - left_padding(self.padding)[:, None]

        def sees(query: Tensor, key: Tensor) -> Tensor:
            start = origin.gather(1, query)
            return self.function(row, row * 0, (query - start).expand_as(key), key - start).expand_as(key)

        return sees

    def name(self) -> str:
        names = (value.__qualname__.split(".")[0] for value in _captured(self.function) if hasattr(value, "__code__"))
        return ", ".join(dict.fromkeys(names))


def make_mask(
    *, batch_size: int, q_length: int, kv_length: int, mask_function: MaskFunction, attention_mask: Any = None, **_: Any
) -> Mask:
    """The function that transformers calls to build a mask."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    return Mask(mask_function, (batch_size, 1, q_length, kv_length), attention_mask, active_context() is not None)


def _search(holds: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """Return, for each element, the first value below `high` from which `holds` is true, or else `high`."""
    for _ in range(low.shape[1].bit_length()):
        middle = (low + high) // 2
        found = holds(middle) | (low == high)
        low, high = low.where(found, middle + 1), middle.where(found, high)
    return high


def _captured(value: Any) -> Iterator[Any]:
    """Yield a function and all that it closes over."""
    yield value
    cells = getattr(value, "__closure__", None) or ()
    inner = value if isinstance(value, tuple | list) else [cell.cell_contents for cell in cells]
    for item in inner:
        yield from _captured(item)
