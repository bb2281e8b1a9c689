"""Finds a batch's documents and padding.

Collators mark documents in three ways: by `cu_seqlens`, by `seq_idx`, or by `position_ids` that restart.
A batch may use several, which must then agree.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.plan.segments import Segments, left_padding

# The names of `cu_seqlens`: of the documents' own lengths, and of the slots that they are padded to.
LENGTH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv")
SLOT_KEYS = (
    "cu_seqlens_padded", "cu_seqlens_q_padded", "cu_seqlens_kv_padded", "cu_seq_lens_q_padded", "cu_seq_lens_k_padded",
)  # fmt: skip
PACKING_KEYS = (*LENGTH_KEYS, *SLOT_KEYS, "seq_idx", "max_length_q", "max_length_k", "max_seqlen", "qkv_format")
BOUNDARY_KEYS = ("attention_mask", "padding_mask", "position_ids", *PACKING_KEYS)


class SegmentCache:
    """The segments of one optimizer step's batches, so that each batch's boundaries are read once.

    A trainer reads them to count the step's targets, and each call of a model needs them again.
    They are found by the content of the keys that they come from, since the user's code may have changed those.
    """

    def __init__(self) -> None:
        self._known: list[tuple[tuple[int, int], dict[str, Any], Segments]] = []
        self._is_filling = False

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Forget the earlier batches, and remember those that are read inside the block."""
        self._known.clear()
        with patched(self, "_is_filling", True):
            yield

    def read(self, batch: Mapping[str, Any], shape: tuple[int, int]) -> Segments:
        """Return what `read_segments` would."""
        if not (self._known or self._is_filling):
            return read_segments(batch, shape)
        keys = {name: batch[name] for name in BOUNDARY_KEYS if batch.get(name) is not None}
        values = {name: x.detach().cpu() if isinstance(x, Tensor) else x for name, x in keys.items()}
        for known_shape, known_values, segments in self._known:
            if known_shape == shape and _are_equal(known_values, values):
                return segments
        segments = read_segments(values, shape)
        if self._is_filling:
            self._known.append((shape, copy.deepcopy(values), segments))
        return segments


def _are_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    def is_equal(x: Any, y: Any) -> bool:
        return type(x) is type(y) and (x.equal(y) if isinstance(x, Tensor) else np.array_equal(x, y))

    return first.keys() == second.keys() and all(is_equal(first[key], second[key]) for key in first)


def read_segments(batch: Mapping[str, Any], shape: tuple[int, int]) -> Segments:
    """Combine the masks, `cu_seqlens` and positions of a batch. Raise `ValueError` if they contradict each other."""
    non_padding = non_padding_tokens(batch, shape)
    starts_by_key: dict[str, Tensor] = {}  # `[batch, length]`: true at each document's first token
    slots = _read_cu_seqlens(batch, non_padding)
    if slots is not None:
        starts_by_key[slots.key] = slots.starts
        non_padding = slots.non_padding
    if batch.get("seq_idx") is not None:
        changes = _per_token(batch, "seq_idx", shape).diff(dim=1) != 0
        starts_by_key["seq_idx"] = F.pad(changes, (1, 0))

    # A sequence's first real token begins its first document, and is not marked as a start.
    can_start = non_padding & (torch.arange(shape[1]) > left_padding(non_padding)[:, None])
    starts_by_key = {key: _next_non_padding(starts, non_padding) & can_start for key, starts in starts_by_key.items()}
    if batch.get("position_ids") is not None:
        has_mask = batch.get("attention_mask") is not None or batch.get("padding_mask") is not None
        jumps_start_documents = not has_mask and not starts_by_key  # as in transformers
        restarts = _position_restarts(batch["position_ids"].cpu(), non_padding, can_start, jumps_start_documents)
        starts_by_key["position_ids"] = restarts & can_start

    if not starts_by_key:
        return Segments(non_padding, torch.zeros_like(non_padding))
    return Segments(non_padding, _agreed_starts(starts_by_key))


def _agreed_starts(starts_by_key: Mapping[str, Tensor]) -> Tensor:
    """Return the starts that all keys give, or raise at the first token where two differ."""
    (key, starts), *others = starts_by_key.items()
    for other_key, other_starts in others:
        differs = starts != other_starts
        if differs.any():
            sequence, token = differs.nonzero()[0].tolist()
            starting, not_starting = (key, other_key) if starts[sequence, token] else (other_key, key)
            raise ValueError(
                f"The document boundaries contradict each other: `{starting}` starts a document at token {token} of "
                f"sequence {sequence}, and `{not_starting}` does not. Make them agree, or leave one of them out."
            )
    return starts


def non_padding_tokens(batch: Mapping[str, Any], shape: tuple[int, ...]) -> Tensor:
    """Return `[batch, length]`: true where neither `attention_mask` nor `padding_mask` marks padding."""
    non_padding = torch.ones(shape, dtype=torch.bool)
    if batch.get("attention_mask") is not None:
        non_padding &= _per_token(batch, "attention_mask", shape) != 0
    if batch.get("padding_mask") is not None:
        non_padding &= _per_token(batch, "padding_mask", shape) == 0
    return non_padding


def _per_token(batch: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Tensor:
    """Return an entry of the batch on the host, and check that it has one value for each token."""
    mask = batch[name]
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        kind = f"a {mask.ndim}-D tensor" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"`{name}` is {kind}, and context parallelism takes no dense or 4-D mask. Give a 2-D padding mask, and "
            "mark packed documents with restarting `position_ids` or with `cu_seq_lens_q`."
        )
    if mask.shape != shape:
        raise ValueError(f"`{name}` has shape {tuple(mask.shape)}, but the tokens have {tuple(shape)}. Pad them alike.")
    return mask.cpu()


def _previous_non_padding(non_padding: Tensor) -> Tensor:
    """Return for each token the index of the last non-padding token before it, or 0."""
    indices = torch.arange(non_padding.shape[1]) * non_padding
    return F.pad(indices.cummax(1).values[:, :-1], (1, 0))


def _next_non_padding(starts: Tensor, non_padding: Tensor) -> Tensor:
    """Move each start that falls on padding to the next non-padding token."""
    starts_so_far = starts.cumsum(1)
    return non_padding & (starts_so_far > starts_so_far.gather(1, _previous_non_padding(non_padding)))


# From `position_ids`


def _position_restarts(
    positions: Tensor, non_padding: Tensor, can_start: Tensor, jumps_start_documents: bool
) -> Tensor:
    """Return `[batch, length]`: true where the positions begin a new document.

    Args:
        positions: `[length]`, `[batch, length]`, or `[3 or 4, batch, length]` for mRoPE.
        non_padding: `[batch, length]`.
        can_start: The non-padding tokens that have another before them. The result holds only for these.
        jumps_start_documents: Whether a jump forward starts a document too, in positions that mostly rise by one.
    """
    positions = torch.atleast_2d(positions)
    _check_positions_shape(positions, non_padding)
    if not non_padding.any():
        return non_padding
    if positions.ndim == 3 and len(positions) != 4:  # mRoPE goes back inside images, but to zero only at a start
        return (positions == 0).all(0).expand_as(non_padding)
    if positions.ndim == 3:  # the first of four axes holds the text's positions
        positions = positions[0]

    positions = positions.expand_as(non_padding)
    previous = positions.roll(1, 1) if non_padding.all() else positions.gather(1, _previous_non_padding(non_padding))
    step = positions - previous
    step[:, 0] = 0
    rises = step > 0

    # A repeated position is a document of one token, unless it is above the lowest: then neighbours share positions.
    repeats = can_start & (step == 0) & F.pad(rises[:, 1:], (0, 1))
    if repeats.any() and positions[repeats].max() > positions[non_padding].min():
        return step < 0
    mostly_rise_by_one = 2 * (can_start & (step == 1)).count_nonzero() > (can_start & rises).count_nonzero()
    if jumps_start_documents and mostly_rise_by_one:
        return step != 1
    return step <= 0


def _check_positions_shape(positions: Tensor, non_padding: Tensor) -> None:
    batch_size, length = non_padding.shape
    if positions.ndim > 3 or positions.shape[-1] != length or positions.shape[-2] not in (1, batch_size):
        raise ValueError(
            f"`position_ids` has shape {tuple(positions.shape)}, but the tokens have {(batch_size, length)}. "
            "Give [batch, length], or [3 or 4, batch, length] for mRoPE."
        )


# From `cu_seqlens`


class _CuSeqlens(NamedTuple):
    key: str
    values: Tensor


class _Slots(NamedTuple):
    """What a batch's `cu_seqlens` say. Both tensors are `[batch, length]`."""

    key: str
    starts: Tensor
    non_padding: Tensor  # without the padding at the end of each document's slot


def _read_cu_seqlens(batch: Mapping[str, Any], non_padding: Tensor) -> _Slots | None:
    """Read the documents' lengths and slots. If only one of the two is given, the documents fill their slots."""
    given_lengths = _find_cu_seqlens(batch, LENGTH_KEYS)
    given_slots = _find_cu_seqlens(batch, SLOT_KEYS)
    slots = given_slots or given_lengths
    if slots is None:
        return None
    lengths = (given_lengths or slots).values.diff()
    slot_sizes = slots.values.diff()

    end = int(slots.values[-1])
    num_tokens = non_padding.numel()
    leaves_tokens_out = given_slots is None and non_padding.flatten()[end:].any()
    if end > num_tokens or leaves_tokens_out:
        raise ValueError(
            f"The document boundaries contradict the batch: `{slots.key}` ends at {end}, but there are {num_tokens} "
            "tokens. End it at the last token, or give `cu_seqlens_padded` for padded documents."
        )
    if len(lengths) != len(slot_sizes) or (lengths > slot_sizes).any():
        raise ValueError(
            f"The document boundaries contradict each other: the lengths {lengths.tolist()} do not fit the slots "
            f"{slot_sizes.tolist()} of `{slots.key}`. Give each document one slot, at least as long as it is."
        )

    tokens = torch.arange(num_tokens).view_as(non_padding)
    documents = (torch.bucketize(tokens, slots.values, right=True) - 1).clamp(max=len(lengths) - 1)
    offsets = tokens - slots.values[documents]
    return _Slots(slots.key, starts=offsets == 0, non_padding=non_padding & (offsets < lengths[documents]))


def _find_cu_seqlens(batch: Mapping[str, Any], keys: tuple[str, ...]) -> _CuSeqlens | None:
    """Return the first of these keys that the batch has. Any others must have the same values."""
    first = None
    for key in keys:
        if batch.get(key) is None:
            continue
        values = torch.as_tensor(batch[key]).cpu().long().flatten()
        values = values[values >= 0]  # NeMo pads them with negative numbers
        if len(values) < 2 or values[0] != 0 or (values.diff() < 0).any():
            raise ValueError(f"`{key}` is {values.tolist()}. Give one list of boundaries that rises from 0.")
        if first is None:
            first = _CuSeqlens(key, values)
        elif not values.equal(first.values):
            raise ValueError(
                f"The document boundaries contradict each other: `{first.key}` and `{key}` differ. Make them equal."
            )
    return first
