"""Attention to the nearest keys, which a halo brings, with or without a bias for each distance.

A model spreads such a bias over length x length by gathering from its band. Asked for the distances 0, 1, 2... in
place of the real ones, it returns the band itself.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.attention.tiles import Operands, Part, Seen, Tiles, tile_size
from hf_cp_trainer.layers.context import ShardContext, in_shard
from hf_cp_trainer.layers.halo import chunks_of, halo_of
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.model.parts import ModelParts, decoder_files
from hf_cp_trainer.sequence.documents import Documents
from hf_cp_trainer.tensors import upload

ALL_DISTANCES = "get_relative_distance"  # a function that makes length x length integers


def is_band(module: nn.Module) -> bool:
    asks = {"relative_distance", "key_positions"}
    return (
        "rel_extent" in vars(module)
        and "is_causal" not in vars(module)
        and bool(asks & parameters(type(module).forward).keys())
    )


def bands(parts: ModelParts) -> list[nn.Module]:
    return list(filter(is_band, parts.layers.modules()))


@contextmanager
def biases_as_bands(parts: ModelParts) -> Iterator[None]:
    with ExitStack() as stack:
        for module in parts.find(bands):
            stack.enter_context(patched(module, "forward", in_shard(module.forward, partial(_band, module))))
        for file in parts.find(decoder_files):
            if stock := vars(file).get(ALL_DISTANCES):
                stack.enter_context(patched(file, ALL_DISTANCES, in_shard(stock, lambda *_, **__: None)))
        yield


def _band(module: Any, context: ShardContext, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    distances, tokens = torch.arange(module.rel_extent, device=context.cp.device), context.layout.local
    asked = {
        "relative_distance": distances.expand(tokens, -1),
        "query_positions": distances.new_zeros(tokens),
        "key_positions": -distances,
    }
    return forward(**{key: asked.get(key, x) for key, x in (named(forward, args, kwargs) or {}).items()})


class Beyond(Mask):
    """The keys of a mask that lie at least `reach` tokens back."""

    def __init__(self, mask: Mask, reach: int) -> None:
        super().__init__(mask.function, mask.shape, mask.padding, mask.is_local)
        self.reach = reach

    def spans(self, documents: Documents, device: torch.device) -> tuple[Tensor, Tensor]:
        low, high = super().spans(documents, device)
        return low, low.maximum(torch.arange(1, high.shape[1] + 1) - self.reach)


def lookback(context: ShardContext, mask: Mask) -> int:
    """The most keys that any query sees, itself included."""
    return _ranges(context, mask)[1]


def attend_near(context: ShardContext, mask: Mask, scores: Scores, x: Operands, reach: int) -> Part:
    """Attend to the keys of a causal mask that lie less than `reach` tokens back. `x` holds this rank's tokens."""
    layout, device = context.layout, context.cp.device
    back, reach = _ranges(context, mask)[0], min(reach, lookback(context, mask))

    def line(table: Tensor) -> Tensor:
        """Each chunk, behind its halo."""
        chunks = chunks_of(context, table.unflatten(0, (layout.rows, -1)))
        return torch.cat([halo_of(context, chunks, reach), chunks], 1).flatten(0, 1)

    def real_keys() -> Tensor:
        real = F.pad(context.documents.real, (reach, layout.padded - layout.length))
        columns = layout.columns[layout.rank, :: layout.chunk, None] + torch.arange(reach + layout.chunk)
        return upload(real[:, columns].flatten(), device)

    real = context.once(("real keys", reach), real_keys)

    def seen(span: slice) -> Seen:
        first = span.start + (span.start // layout.chunk + 1) * reach  # the first query's own row in the table
        rows = torch.arange(first - reach, first + span.stop - span.start, device=device)
        distances = rows[reach:, None] - rows
        visible = (distances >= 0) & (distances < back[span, None].clamp(max=reach)) & real[rows]
        return Seen(rows[None, None], visible[:, None], distances.clamp(0, reach - 1))

    tiles = Tiles(context, scores, tile_size(device, 8 * x.q.shape[1] * reach), seen)
    return tiles.attend(x._replace(k=line(x.k), v=None if x.v is None else line(x.v)))


def _ranges(context: ShardContext, mask: Mask) -> tuple[Tensor, int]:
    """How many columns each of this rank's queries sees, and the most of any rank."""

    def make() -> tuple[Tensor, int]:
        low, high = mask.spans(context.documents, context.cp.device)
        ends = torch.arange(1, context.layout.length + 1)
        if (high > ends)[context.documents.real].any():
            raise UnsupportedError(f"A position bias or compressed keys need a causal mask. {USE_TRAINER}")
        return upload(context.layout.shard(ends - low, fill=0).flatten(), context.cp.device), int((ends - low).max())

    return context.once(("lookback", mask), make)
