"""Where a batch's documents and padding lie, however the batch says it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

LENGTH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv")
OFFSET_KEYS = (
    "cu_seqlens_padded", "cu_seqlens_q_padded", "cu_seqlens_kv_padded", "cu_seq_lens_q_padded", "cu_seq_lens_k_padded",
)  # fmt: skip
PACKING_KEYS = (*LENGTH_KEYS, *OFFSET_KEYS, "seq_idx", "max_length_q", "max_length_k", "max_seqlen", "qkv_format")


@dataclass(frozen=True)
class Documents:
    """Two `[rows, length]` boolean tensors on the host. Padding belongs to the document before it."""

    real: Tensor  # False on padding
    starts: Tensor  # True on the first token of each document but a row's first

    @cached_property
    def packed(self) -> bool:
        return bool(self.starts.any())

    @cached_property
    def first(self) -> Tensor:
        """The column at which each token's document begins, with a row's left padding."""
        return (torch.arange(self.real.shape[1]) * self.starts).cummax(1).values

    @cached_property
    def end(self) -> Tensor:
        """The column after each token's document."""
        length = self.real.shape[1]
        following = F.pad(torch.arange(length).where(self.starts, length)[:, 1:], (0, 1), value=length)
        return following.flip(1).cummin(1).values.flip(1)

    @cached_property
    def offsets(self) -> Tensor:
        """Each token's distance from its document's first real token; negative on left padding."""
        return torch.arange(self.real.shape[1]) - self.first.maximum(left_padding(self.real)[:, None])

    @cached_property
    def ids(self) -> Tensor:
        """Each token's document, numbered through the batch."""
        return (self.first == torch.arange(self.real.shape[1])).flatten().cumsum(0).view_as(self.real) - 1


def left_padding(real: Tensor) -> Tensor:
    if real[:, 0].all():
        return real.new_zeros(len(real), dtype=torch.long)
    return (real.cumsum(1) == 0).sum(1)


def read_documents(batch: Mapping[str, Any], shape: tuple[int, int]) -> Documents:
    """Combine the masks, cumulative lengths and positions of a batch, and refuse those that contradict each other."""
    real = real_tokens(batch, shape)
    claims: dict[str, Tensor] = {}  # each source's first tokens
    if found := _read_cumulative(batch, real):
        name, claims[name], real = found
    if batch.get("seq_idx") is not None:
        claims["seq_idx"] = F.pad(_token_mask(batch, "seq_idx", shape).diff(dim=1) != 0, (1, 0))
    follows = real & (torch.arange(shape[1]) > left_padding(real)[:, None])  # real, with a real one before them
    claims = {name: _next_real(starts, real) & follows for name, starts in claims.items()}
    if (positions := batch.get("position_ids")) is not None:
        skips_count = batch.get("attention_mask") is None and batch.get("padding_mask") is None and not claims
        claims["position_ids"] = _restarts(positions.cpu(), real, follows, skips_count) & follows
    (name, starts), *others = claims.items() or [("", torch.zeros_like(real))]
    for other, other_starts in others:
        if (wrong := starts != other_starts).any():
            row, column = wrong.nonzero()[0].tolist()
            yes, no = (name, other) if starts[row, column] else (other, name)
            raise ValueError(
                f"The document boundaries contradict each other: `{yes}` starts a document at row {row}, token "
                f"{column}, and `{no}` does not. Make them agree, or leave one of them out."
            )
    return Documents(real, starts)


def real_tokens(batch: Mapping[str, Any], shape: tuple[int, ...]) -> Tensor:
    """Those that neither mask calls padding."""
    real = torch.ones(shape, dtype=torch.bool)
    if batch.get("attention_mask") is not None:
        real &= _token_mask(batch, "attention_mask", shape) != 0
    if batch.get("padding_mask") is not None:
        real &= _token_mask(batch, "padding_mask", shape) == 0
    return real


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


def _previous_real(real: Tensor) -> Tensor:
    """The column of the last real token before each token, or 0."""
    return F.pad((torch.arange(real.shape[1]) * real).cummax(1).values[:, :-1], (1, 0))


def _next_real(starts: Tensor, real: Tensor) -> Tensor:
    """Move each start that lies on padding to the next real token."""
    seen = starts.cumsum(1)
    return real & (seen > seen.gather(1, _previous_real(real)))


def _restarts(positions: Tensor, real: Tensor, follows: Tensor, skips_count: bool) -> Tensor:
    if positions.ndim == 1:
        positions = positions[None]
    if positions.ndim > 3 or positions.shape[-1] != real.shape[1] or positions.shape[-2] not in (1, len(real)):
        raise ValueError(
            f"`position_ids` has shape {tuple(positions.shape)}, but the tokens have {tuple(real.shape)}. "
            "Give [rows, length], or [3 or 4, rows, length] for mRoPE."
        )
    if not real.any():
        return real
    if positions.ndim == 3 and len(positions) != 4:  # mRoPE goes back inside images, but to zero only at a start
        return (positions == 0).all(0).expand_as(real)
    positions = (positions[0] if positions.ndim == 3 else positions).expand_as(real)
    step = positions - (positions.roll(1, 1) if real.all() else positions.gather(1, _previous_real(real)))
    step[:, 0] = 0
    rises = step > 0
    pauses = follows & (step == 0) & F.pad(rises[:, 1:], (0, 1))
    if pauses.any() and positions[pauses].max() > positions[real].min():  # neighbours share positions
        return step < 0
    counts_tokens = 2 * (follows & (step == 1)).count_nonzero() > (follows & rises).count_nonzero()
    return step != 1 if skips_count and counts_tokens else step <= 0  # as in transformers, a mask makes skips harmless


def _read_cumulative(batch: Mapping[str, Any], real: Tensor) -> tuple[str, Tensor, Tensor] | None:
    """Return the key that was read, the documents' first tokens and the real tokens."""
    lengths, offsets = _one_of(batch, LENGTH_KEYS), _one_of(batch, OFFSET_KEYS)
    if not (placed := offsets or lengths):
        return None
    (name, edges), total = placed, real.numel()
    sizes = (lengths or placed)[1].diff()
    uncovered = offsets is None and real.flatten()[int(edges[-1]) :].any()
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
    place = (token - edges[document]).view_as(real)
    return name, place == 0, real & (place < sizes[document].view_as(real))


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
