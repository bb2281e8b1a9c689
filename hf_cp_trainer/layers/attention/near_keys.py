"""Causal attention to each query's nearest keys, which a halo brings, with or without a bias for each distance."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import PartialAttention
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.attention.schedule import KeyRanges
from hf_cp_trainer.layers.attention.tiles import Operands, TileKeys, Tiles, tile_size
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.tensors import upload


class FarKeysMask(Mask):
    """The part of a causal mask that `attend_to_near_keys` leaves out: the keys at least `distance` tokens back."""

    def __init__(self, mask: Mask, distance: int) -> None:
        super().__init__(mask.function, mask.shape, mask.padding, mask.is_local)
        self.distance = distance

    def key_ranges(self, segments: Segments, device: torch.device) -> KeyRanges:
        low, high = super().key_ranges(segments, device)
        causal_high = torch.arange(1, high.shape[1] + 1)
        return KeyRanges(low, low.maximum(causal_high - self.distance))


def attend_to_near_keys(
    context: ShardContext, mask: Mask, scores: Scores, operands: Operands, distance: int
) -> PartialAttention:
    """Attend to the keys of a causal mask that are less than `distance` tokens back.

    `operands` holds this rank's tokens. The table of keys is made of its chunks, each preceded by its halo.
    """
    plan = context.plan
    device = context.device
    chunk_length = plan.layout.chunk_length
    lookbacks = _lookbacks(context, mask)
    halo_size = min(distance, lookbacks.maximum)

    def make_table(local: Tensor) -> Tensor:
        halos = plan.halo(halo_size)(local).unflatten(0, (-1, halo_size))
        return torch.cat([halos, local.unflatten(0, (-1, chunk_length))], 1).flatten(0, 1)

    def find_non_padding_keys() -> Tensor:
        return upload(plan.layout.chunks_with_halos(plan.segments.non_padding, halo_size).flatten(), device)

    non_padding = context.once(("non-padding keys", halo_size), find_non_padding_keys)

    def keys_of_tile(queries: slice) -> TileKeys:
        num_halos_before = queries.start // chunk_length + 1
        first = queries.start + num_halos_before * halo_size  # where the first query's own key is in the table
        keys = torch.arange(first - halo_size, first + queries.stop - queries.start, device=device)
        distances = keys[halo_size:, None] - keys
        visible = (distances >= 0) & (distances < lookbacks.local[queries, None].clamp(max=halo_size))
        visible = visible & non_padding[keys]
        return TileKeys(keys[None, None], visible[:, None], distances.clamp(0, halo_size - 1))

    num_heads = operands.q.shape[1]
    tiles = Tiles(context, scores, tile_size(device, values_per_query=8 * num_heads * halo_size), keys_of_tile)
    k = make_table(operands.k)
    v = None if operands.v is None else make_table(operands.v)
    return tiles.attend(operands._replace(k=k, v=v))


def max_lookback(context: ShardContext, mask: Mask) -> int:
    """Return the most keys that any query of a causal mask sees, its own included."""
    return _lookbacks(context, mask).maximum


class _Lookbacks(NamedTuple):
    """How many keys the queries see."""

    local: Tensor  # for each token of this rank's flattened shard
    maximum: int  # over all ranks' tokens


def _lookbacks(context: ShardContext, mask: Mask) -> _Lookbacks:
    def compute() -> _Lookbacks:
        plan = context.plan
        low, high = mask.key_ranges(plan.segments, context.device)
        causal_high = torch.arange(1, plan.layout.length + 1)
        if (high > causal_high)[plan.segments.non_padding].any():
            raise UnsupportedError(f"A position bias or compressed keys need a causal mask. {USE_TRAINER}")
        lookbacks = causal_high - low
        return _Lookbacks(plan.local(lookbacks, fill=0).flatten(), int(lookbacks.max()))

    return context.once(("lookback", mask), compute)
