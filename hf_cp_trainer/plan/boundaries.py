"""Reading where a batch's documents and padding lie, from any of the keys that can say it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.plan.segments import Segments, left_padding

LENGTH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv")
OFFSET_KEYS = (
    "cu_seqlens_padded", "cu_seqlens_q_padded", "cu_seqlens_kv_padded", "cu_seq_lens_q_padded", "cu_seq_lens_k_padded",
)  # fmt: skip
PACKING_KEYS = (*LENGTH_KEYS, *OFFSET_KEYS, "seq_idx", "max_length_q", "max_length_k", "max_seqlen", "qkv_format")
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
    """Combine the masks, cumulative lengths and positions of a batch, and refuse those that contradict each other."""
    non_padding = non_padding_tokens(batch, shape)
    claims: dict[str, Tensor] = {}  # each source's first tokens
    if found := _read_cumulative(batch, non_padding):
        name, claims[name], non_padding = found
    if batch.get("seq_idx") is not None:
        claims["seq_idx"] = F.pad(_token_mask(batch, "seq_idx", shape).diff(dim=1) != 0, (1, 0))
    follows = non_padding & (
        torch.arange(shape[1]) > left_padding(non_padding)[:, None]
    )  # non_padding, with a real one before them
    claims = {name: _next_non_padding(starts, non_padding) & follows for name, starts in claims.items()}
    if (positions := batch.get("position_ids")) is not None:
        skips_count = batch.get("attention_mask") is None and batch.get("padding_mask") is None and not claims
        claims["position_ids"] = _restarts(positions.cpu(), non_padding, follows, skips_count) & follows
    (name, starts), *others = claims.items() or [("", torch.zeros_like(non_padding))]
    for other, other_starts in others:
        if (wrong := starts != other_starts).any():
            row, column = wrong.nonzero()[0].tolist()
            yes, no = (name, other) if starts[row, column] else (other, name)
            raise ValueError(
                f"The document boundaries contradict each other: `{yes}` starts a document at row {row}, token "
                f"{column}, and `{no}` does not. Make them agree, or leave one of them out."
            )
    return Segments(non_padding, starts)


def non_padding_tokens(batch: Mapping[str, Any], shape: tuple[int, ...]) -> Tensor:
    """Those that neither mask calls padding."""
    non_padding = torch.ones(shape, dtype=torch.bool)
    if batch.get("attention_mask") is not None:
        non_padding &= _token_mask(batch, "attention_mask", shape) != 0
    if batch.get("padding_mask") is not None:
        non_padding &= _token_mask(batch, "padding_mask", shape) == 0
    return non_padding


def _token_mask(batch: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Tensor:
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
    """The column of the last real token before each token, or 0."""
    return F.pad((torch.arange(non_padding.shape[1]) * non_padding).cummax(1).values[:, :-1], (1, 0))


def _next_non_padding(starts: Tensor, non_padding: Tensor) -> Tensor:
    """Move each start that lies on padding to the next real token."""
    seen = starts.cumsum(1)
    return non_padding & (seen > seen.gather(1, _previous_non_padding(non_padding)))


def _restarts(positions: Tensor, non_padding: Tensor, follows: Tensor, skips_count: bool) -> Tensor:
    if positions.ndim == 1:
        positions = positions[None]
    if (
        positions.ndim > 3
        or positions.shape[-1] != non_padding.shape[1]
        or positions.shape[-2] not in (1, len(non_padding))
    ):
        raise ValueError(
            f"`position_ids` has shape {tuple(positions.shape)}, but the tokens have {tuple(non_padding.shape)}. "
            "Give [rows, length], or [3 or 4, rows, length] for mRoPE."
        )
    if not non_padding.any():
        return non_padding
    if positions.ndim == 3 and len(positions) != 4:  # mRoPE goes back inside images, but to zero only at a start
        return (positions == 0).all(0).expand_as(non_padding)
    positions = (positions[0] if positions.ndim == 3 else positions).expand_as(non_padding)
    step = positions - (
        positions.roll(1, 1) if non_padding.all() else positions.gather(1, _previous_non_padding(non_padding))
    )
    step[:, 0] = 0
    rises = step > 0
    pauses = follows & (step == 0) & F.pad(rises[:, 1:], (0, 1))
    if pauses.any() and positions[pauses].max() > positions[non_padding].min():  # neighbours share positions
        return step < 0
    counts_tokens = 2 * (follows & (step == 1)).count_nonzero() > (follows & rises).count_nonzero()
    return step != 1 if skips_count and counts_tokens else step <= 0  # as in transformers, a mask makes skips harmless


def _read_cumulative(batch: Mapping[str, Any], non_padding: Tensor) -> tuple[str, Tensor, Tensor] | None:
    """Return the key that was read, the documents' first tokens and the real tokens."""
    lengths, offsets = _one_of(batch, LENGTH_KEYS), _one_of(batch, OFFSET_KEYS)
    if not (placed := offsets or lengths):
        return None
    (name, edges), total = placed, non_padding.numel()
    sizes = (lengths or placed)[1].diff()
    uncovered = offsets is None and non_padding.flatten()[int(edges[-1]) :].any()
    if edges[-1] > total or uncovered:
        raise ValueError(
            f"The document boundaries contradict the batch: `{name}` ends at {int(edges[-1])}, but there are {total} "
            "tokens. End it at the last token, or give `cu_seqlens_padded` for padded documents."
        )
    if len(sizes) != len(edges) - 1 or (sizes > edges.diff()).any():
        raise ValueError(
            f"The document boundaries contradict each other: the lengths {sizes.tolist()} do not fit the slots "
            f"{edges.diff().tolist()} of `{name}`. Give each document one slot, at least as long as it is."
        )
    token = torch.arange(total)
    document = (torch.bucketize(token, edges, right=True) - 1).clamp(max=len(sizes) - 1)
    place = (token - edges[document]).view_as(non_padding)
    return name, place == 0, non_padding & (place < sizes[document].view_as(non_padding))


def _one_of(batch: Mapping[str, Any], names: tuple[str, ...]) -> tuple[str, Tensor] | None:
    """Read cumulative lengths that may be given under several names."""
    found = [
        (name, torch.as_tensor(batch[name]).cpu().long().flatten()) for name in names if batch.get(name) is not None
    ]
    found = [(name, edges[edges >= 0]) for name, edges in found]  # NeMo pads them with negative numbers
    for name, edges in found:
        if len(edges) < 2 or edges[0] != 0 or (edges.diff() < 0).any():
            raise ValueError(f"`{name}` is {edges.tolist()}. Give one list of boundaries that rises from 0.")
        if not edges.equal(found[0][1]):
            raise ValueError(
                f"The document boundaries contradict each other: `{found[0][0]}` and `{name}` differ. Make them equal."
            )
    return found[0] if found else None
