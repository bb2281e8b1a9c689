"""DeepSeek-V4's attention: one softmax over a window of tokens and over keys that each pool a group of tokens.

The model joins the two by concatenating keys and masks. Here it is given empty ones to concatenate, and the real ones
go to attention in the keyword argument `compressed`.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import PartialAttention
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.attention.near_keys import attend_to_near_keys, max_lookback
from hf_cp_trainer.layers.attention.tiles import Operands, TileKeys, Tiles, tile_size
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function
from hf_cp_trainer.layers.sparse.attention import ChosenKeys, attend_to_chosen_keys
from hf_cp_trainer.layers.sparse.keys import compute_keys
from hf_cp_trainer.model.introspection import named
from hf_cp_trainer.tensors import upload

if TYPE_CHECKING:
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Compressor


@dataclass
class CompressedKeys:
    """The keys of one call of the attention layer. Its compressor fills in all but the window.

    Attributes:
        window: The mask of the sliding window.
        keys: `[groups, dim]`: the pooled keys of all documents.
        key_counts: The number of groups in each document.
        group_size: The number of tokens in a group.
        indices: The groups that an indexer chose. Without them, a query sees every group that is complete.
    """

    window: Mask
    keys: Tensor = field(init=False)
    key_counts: list[int] = field(init=False)
    group_size: int = field(init=False)
    indices: Tensor | None = field(init=False)

    def attend(self, context: ShardContext, scores: Scores, operands: Operands) -> list[PartialAttention]:
        """Return attention to the window, and to the pooled keys. In both, the keys are also the values."""
        window_size = max_lookback(context, self.window)
        window_part = attend_to_near_keys(context, self.window, scores, operands._replace(v=None), window_size)
        pooled = Operands(operands.q, self.keys[:, None].to(operands.k.dtype))
        document_starts = torch.tensor([0, *self.key_counts]).cumsum(0)[context.plan.pieces.local_documents]
        if self.indices is None:
            tiles = self._tiles_of_complete_groups(context, scores, document_starts, num_heads=operands.q.shape[1])
            return [window_part, tiles.attend(pooled)]
        chosen = ChosenKeys(self.indices)
        document_starts = upload(document_starts, context.device)
        return [window_part, attend_to_chosen_keys(context, chosen, scores, pooled, document_starts)]

    def _tiles_of_complete_groups(self, context: ShardContext, scores: Scores, low: Tensor, num_heads: int) -> Tiles:
        """Return tiles in which each query sees its document's groups, from `low` up to the last complete one."""
        plan = context.plan
        device = context.device
        non_padding = plan.segments.non_padding
        running_count = non_padding.flatten().cumsum(0)  # of non-padding tokens, through the batch
        count_before_document = (running_count - non_padding.flatten().long())[plan.pieces.local_firsts]
        local_non_padding = plan.layout.shard(non_padding, fill=0).flatten()
        local_count = plan.layout.shard(running_count.view_as(non_padding), fill=0).flatten()
        high = low + (local_count - count_before_document).where(local_non_padding, 0) // self.group_size
        device_low = upload(low, device)[:, None, None]
        device_high = upload(high, device)[:, None, None]

        def keys_of_tile(queries: slice) -> TileKeys:
            first = int(low[queries].min())
            end = max(first + 1, int(high[queries].max()))
            indices = torch.arange(first, end, device=device)[None, None]
            return TileKeys(indices, (indices >= device_low[queries]) & (indices < device_high[queries]))

        size = tile_size(device, values_per_query=4 * num_heads * max(self.key_counts))
        return Tiles(context, scores, size, keys_of_tile)


def run_with_compressed_keys(context: ShardContext, original: Function, *args: Any, **kwargs: Any) -> object:
    """Replace the attention layer's `forward`: move the window's mask into `compressed`, and leave an empty one."""
    arguments = named(original, args, kwargs) or {}
    masks = arguments["attention_mask"]
    batch_size, local_length = context.plan.layout.local_shape
    arguments["attention_mask"] = masks | {"sliding_attention": torch.empty(batch_size, 1, local_length, 0)}
    arguments["compressed"] = CompressedKeys(masks["sliding_attention"])
    return original(**arguments)


def run_compressor(
    module: "DeepseekV4Compressor",
    context: ShardContext,
    original: Function,
    *args: Any,
    compressed: CompressedKeys,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Replace the compressor's `forward`: put its results into `compressed`, and return an empty key and mask."""
    arguments = named(original, args, kwargs) or {}
    compressed.keys, compressed.key_counts = compute_keys(module, context, original, arguments)
    compressed.group_size = module.compress_rate
    compressed.indices = None if module.indexer is None else module.indexer(**arguments)
    batch_size, local_length = context.plan.layout.local_shape
    empty_keys = compressed.keys.new_empty(batch_size, 1, 0, compressed.keys.shape[-1])
    return empty_keys, torch.empty(batch_size, local_length, 0, dtype=torch.bool)
