"""Attention to the nearest keys, which a halo brings, with or without a bias for each distance.

A model spreads such a bias over length x length by gathering from its band. Asked for the distances 0, 1, 2... in
place of the real ones, it returns the band itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.attention.schedule import KeyRanges
from hf_cp_trainer.layers.attention.tiles import Operands, Part, Seen, Tiles, tile_size
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Replacement
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.model.parts import ModelParts, decoder_files
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.tensors import upload

ALL_DISTANCES = "get_relative_distance"  # a function that makes length x length integers


def is_band(module: nn.Module) -> bool:
    asks = {"relative_distance", "key_positions"}
    return (
        "rel_extent" in vars(module)
        and "is_causal" not in vars(module)
        and bool(asks & parameters(type(module).forward).keys())
    )


def position_biases(parts: ModelParts) -> list[Replacement]:
    """Return the modules that make such a bias, and the function that would give them all the distances."""
    modules = filter(is_band, parts.layers.modules())
    found = [Replacement(module, "forward", partial(_band, module)) for module in modules]
    files = [file for file in parts.find(decoder_files) if found and vars(file).get(ALL_DISTANCES)]
    return found + [Replacement(file, ALL_DISTANCES, lambda *_, **__: None) for file in files]


def _band(module: Any, context: ShardContext, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    distances, tokens = torch.arange(module.rel_extent, device=context.device), context.plan.layout.local_length
    asked = {
        "relative_distance": distances.expand(tokens, -1),
        "query_positions": distances.new_zeros(tokens),
        "key_positions": -distances,
    }
    return forward(**{key: asked.get(key, x) for key, x in (named(forward, args, kwargs) or {}).items()})


class Beyond(Mask):
    """The keys of a mask that lie at least `distance` tokens back."""

    def __init__(self, mask: Mask, distance: int) -> None:
        super().__init__(mask.function, mask.shape, mask.padding, mask.is_local)
        self.distance = distance

    def key_ranges(self, segments: Segments, device: torch.device) -> KeyRanges:
        low, high = super().key_ranges(segments, device)
        return KeyRanges(low, low.maximum(torch.arange(1, high.shape[1] + 1) - self.distance))


def lookback(context: ShardContext, mask: Mask) -> int:
    """Return the most keys that any query sees, itself included."""
    return _lookbacks(context, mask)[1]


def attend_near(context: ShardContext, mask: Mask, scores: Scores, x: Operands, distance: int) -> Part:
    """Attend to the keys of a causal mask that lie less than `distance` tokens back. `x` holds this rank's tokens."""
    plan, device = context.plan, context.device
    chunk_length = plan.layout.chunk_length
    local_lookbacks, longest = _lookbacks(context, mask)
    halo_size = min(distance, longest)

    def behind_halos(local: Tensor) -> Tensor:
        """Return the table of keys or values: each chunk behind its halo."""
        halos = plan.halo(halo_size)(local).unflatten(0, (-1, halo_size))
        return torch.cat([halos, local.unflatten(0, (-1, chunk_length))], 1).flatten(0, 1)

    def keys_that_are_no_padding() -> Tensor:
        return upload(plan.layout.chunks_with_halos(plan.segments.non_padding, halo_size).flatten(), device)

    non_padding = context.once(("non-padding keys", halo_size), keys_that_are_no_padding)

    def seen(span: slice) -> Seen:
        halos_before = span.start // chunk_length + 1
        first = span.start + halos_before * halo_size  # where the first query's own key is in the table
        keys = torch.arange(first - halo_size, first + span.stop - span.start, device=device)
        distances = keys[halo_size:, None] - keys
        visible = (distances >= 0) & (distances < local_lookbacks[span, None].clamp(max=halo_size)) & non_padding[keys]
        return Seen(keys[None, None], visible[:, None], distances.clamp(0, halo_size - 1))

    tiles = Tiles(context, scores, tile_size(device, 8 * x.q.shape[1] * halo_size), seen)
    return tiles.attend(x._replace(k=behind_halos(x.k), v=None if x.v is None else behind_halos(x.v)))


def _lookbacks(context: ShardContext, mask: Mask) -> tuple[Tensor, int]:
    """Return how many tokens each of this rank's queries sees, and the most that any rank's does."""

    def find() -> tuple[Tensor, int]:
        plan = context.plan
        low, high = mask.key_ranges(plan.segments, context.device)
        ends = torch.arange(1, plan.layout.length + 1)
        if (high > ends)[plan.segments.non_padding].any():
            raise UnsupportedError(f"A position bias or compressed keys need a causal mask. {USE_TRAINER}")
        return plan.local(ends - low, fill=0).flatten(), int((ends - low).max())

    return context.once(("lookback", mask), find)
