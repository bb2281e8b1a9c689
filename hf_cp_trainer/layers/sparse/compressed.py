"""DeepSeek-V4's attention: one softmax over a window of tokens and over keys that each pool a group of tokens.

The model joins the two by concatenating keys and masks. It is given empty ones to concatenate, and the real ones pass
it by in a keyword argument.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.band import attend_near, lookback
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.attention.tiles import Operands, Part, Seen, Tiles, tile_size
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.sparse.attention import Chosen, attend_to_rows
from hf_cp_trainer.layers.sparse.keys import keys_of
from hf_cp_trainer.model.introspection import named
from hf_cp_trainer.tensors import upload


@dataclass
class Compressed:
    """One call of the attention layer. Its compressor fills in all but the window."""

    window: Mask
    keys: Tensor = field(init=False)  # [all documents' groups, dim]
    sizes: list[int] = field(init=False)  # each document's groups
    rate: int = field(init=False)  # the tokens of a group
    indices: Tensor | None = field(init=False)  # without them, a query sees every finished group

    def attend(self, context: ShardContext, scores: Scores, x: Operands) -> list[Part]:
        near = attend_near(context, self.window, scores, x._replace(v=None), lookback(context, self.window))
        pooled = Operands(x.q, self.keys[:, None].to(x.k.dtype))
        firsts = torch.tensor([0, *self.sizes]).cumsum(0)[context.plan.pieces.local_documents]
        if self.indices is None:
            return [near, self._finished_groups(context, scores, firsts, x.q.shape[1]).attend(pooled)]
        return [near, attend_to_rows(context, Chosen(self.indices), scores, pooled, upload(firsts, context.device))]

    def _finished_groups(self, context: ShardContext, scores: Scores, low: Tensor, heads: int) -> Tiles:
        real, pieces, device = context.plan.segments.non_padding, context.plan.pieces, context.device
        running = real.flatten().cumsum(0)
        before = (running - real.flatten().long())[pieces.local_firsts]
        own_real, own_running = (context.plan.layout.shard(y.view_as(real), fill=0).flatten() for y in (real, running))
        high = low + (own_running - before) * own_real // self.rate
        lows, highs = (upload(y, device)[:, None, None] for y in (low, high))

        def seen(span: slice) -> Seen:
            first = int(low[span].min())
            rows = torch.arange(first, max(first + 1, int(high[span].max())), device=device)[None, None]
            return Seen(rows, (rows >= lows[span]) & (rows < highs[span]))

        return Tiles(context, scores, tile_size(device, 4 * heads * max(self.sizes)), seen)


def run_with_compressed_keys(context: ShardContext, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for the attention layer's `forward`."""
    given = named(forward, args, kwargs) or {}
    masks, empty = (
        given["attention_mask"],
        torch.empty(context.plan.layout.batch_size, 1, context.plan.layout.local_length, 0),
    )
    changes = {
        "attention_mask": masks | {"sliding_attention": empty},
        "compressed": Compressed(masks["sliding_attention"]),
    }
    return forward(**given | changes)


def run_compressor(
    module: Any, context: ShardContext, forward: Callable[..., Any], *args: Any, compressed: Compressed, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    given, layout = named(forward, args, kwargs) or {}, context.plan.layout
    (compressed.keys, compressed.sizes), compressed.rate = (
        keys_of(module, context, forward, given),
        module.compress_rate,
    )
    compressed.indices = None if module.indexer is None else module.indexer(**given)
    no_keys = compressed.keys.new_empty(layout.batch_size, 1, 0, compressed.keys.shape[-1])
    return no_keys, torch.empty(layout.batch_size, layout.local_length, 0, dtype=torch.bool)
