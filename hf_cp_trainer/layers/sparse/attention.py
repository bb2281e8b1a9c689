"""Attention to the keys that an indexer chose."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.cudnn import top_k_kernels
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import PartialAttention
from hf_cp_trainer.layers.attention.tiles import Operands, TileKeys, Tiles, tile_size
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.sparse.cudnn import TILE_QUERIES, CudnnTiles, suits_cudnn
from hf_cp_trainer.tensors import upload

KEYS_MULTIPLE = 16  # fast matrix products need a multiple of this many keys


@dataclass(frozen=True)
class ChosenKeys:
    """What the model passes to attention in place of a length x length mask.

    Args:
        indices: `[batch, local_length, chosen]` or `[batch, key/value heads, local_length, chosen]`.
            They count from the start of each query's document. -1 stands for no key.
        block_size: The number of consecutive keys that an index stands for.
    """

    indices: Tensor
    block_size: int = 1


def attend_to_chosen_tokens(
    context: ShardContext, chosen: ChosenKeys, scores: Scores, operands: Operands
) -> PartialAttention:
    """Gather all ranks' keys and values, and attend to the chosen ones. `operands` holds this rank's tokens.

    An indexer may also choose later tokens and padding, which stay masked.
    """
    plan = context.plan

    def gather(local: Tensor) -> Tensor:
        return plan.all_gather(local.unflatten(0, (plan.layout.batch_size, -1))).flatten(0, 1)

    def upload_indices() -> list[Tensor]:
        on_host = (plan.pieces.local_firsts, plan.pieces.local_flat_indices, plan.segments.non_padding.flatten())
        return [upload(x, context.device) for x in on_host]

    document_starts, query_indices, non_padding = context.once("chosen tokens", upload_indices)

    def is_allowed(queries: slice, key_indices: Tensor) -> Tensor:
        return non_padding[key_indices] & (key_indices <= query_indices[queries, None, None])

    operands = operands._replace(k=gather(operands.k), v=None if operands.v is None else gather(operands.v))
    return attend_to_chosen_keys(context, chosen, scores, operands, document_starts, is_allowed)


def attend_to_chosen_keys(
    context: ShardContext,
    chosen: ChosenKeys,
    scores: Scores,
    operands: Operands,
    document_starts: Tensor,
    is_allowed: Callable[[slice, Tensor], Tensor] | None = None,
) -> PartialAttention:
    """Attend to the chosen keys in a table of all documents' keys.

    Args:
        context: The call of the decoder.
        chosen: The indexer's choice.
        scores: The scale, the soft cap and the dropout.
        operands: This rank's queries, and the table.
        document_starts: `[local tokens]`: where in the table each query's document begins.
        is_allowed: Takes a span of queries and the indices of their keys in the table, and returns a further mask.
    """
    device = context.device
    block_size = chosen.block_size
    indices = chosen.indices[:, :, None] if chosen.indices.ndim == 3 else chosen.indices.transpose(1, 2)
    indices = indices.flatten(0, 1)  # [local tokens, key/value heads or 1, chosen]
    # `keys_of_tile` lives until backward, so it must not refer to the operands, which a checkpoint would free.
    table_size = len(operands.k)
    num_chosen = indices.shape[-1] * block_size
    padding = -num_chosen % KEYS_MULTIPLE
    keys_per_query = num_chosen + padding
    # Entries that hold no key point at different keys, so that the atomic adds of their zero gradients do not collide.
    placeholders = torch.arange(keys_per_query, device=device) % table_size

    def keys_of_tile(queries: slice) -> TileKeys:
        offsets = (indices[queries, ..., None] * block_size + torch.arange(block_size, device=device)).flatten(2)
        offsets = F.pad(offsets, (0, padding), value=-1)
        in_table = offsets + document_starts[queries, None, None]
        visible = (offsets >= 0) & (in_table < table_size)
        in_table = in_table.where(visible, placeholders)
        if is_allowed is not None:
            visible = visible & is_allowed(queries, in_table)
        return TileKeys(in_table, visible)

    if suits_cudnn(scores, operands):
        if top_k_kernels():
            return CudnnTiles(context, scores, TILE_QUERIES, keys_of_tile).attend(operands)
        warn_once("cuDNN's top-k attention is faster for this model. In the checkout, run: pip install '.[fast]'")
    tables = [table for table in (operands.k, operands.v) if table is not None]
    values_per_key = sum(table[0].numel() for table in tables) + operands.q.shape[1]  # its copy, and its scores
    return Tiles(context, scores, tile_size(device, keys_per_query * values_per_key), keys_of_tile).attend(operands)
