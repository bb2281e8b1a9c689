"""Running a model's own indexer on one block of queries at a time, as if their document were being generated alone.

A *block* is a part of a piece of a document. So no scores have the size of shard x length.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.masking_utils import build_selection_mask

from hf_cp_trainer.compat.torch import rng_forked, tree_map_only
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.tiles import tile_size
from hf_cp_trainer.layers.checkpointing import keep_through_checkpoint
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function
from hf_cp_trainer.layers.sparse.head_scores import FusedScores
from hf_cp_trainer.layers.sparse.keys import KeyCache, compute_keys, gather_tokens, running_token_count
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.plan.layout import Layout
from hf_cp_trainer.plan.pieces import Piece
from hf_cp_trainer.tensors import ceil_div

KeyArguments = Callable[[Piece], Inputs]  # returns the arguments through which a block sees the keys up to its end
DEFAULT_INDEX_HEADS = 64
# A dummy block: this rank's first token, as if it began the first document.
FIRST_TOKEN = Piece(document=0, sequence=0, chunk=0, local=slice(0, 1), offset=0)


class SparseMask(NamedTuple):
    """A boolean mask, held as the indices of its true entries along the last axis. They are padded with -1."""

    indices: Tensor
    num_keys: int

    @classmethod
    def of(cls, mask: Tensor) -> "SparseMask":
        is_true, indices = mask.byte().topk(int(mask.sum(-1).max()))
        return cls(indices.int().masked_fill(is_true == 0, -1), mask.shape[-1])


@dataclass(frozen=True)
class Candidates:
    """A mask over groups of keys that an indexer passes on to those of later layers, for each block of queries."""

    blocks: list[SparseMask | None]

    def dense_mask(self, block_number: int) -> Tensor | None:
        mask = self.blocks[block_number]
        return None if mask is None else build_selection_mask(mask.indices, mask.num_keys)


def needs_left_padding(module: nn.Module) -> bool:
    """Whether it is an indexer like Kolibri's, which is given attention's own queries and keys and has no cache."""
    return {"query_states", "key_states", "index_pool"} <= parameters(type(module).forward).keys()


def run_indexer(module: nn.Module, context: ShardContext, original: Function, *args: Any, **kwargs: Any) -> object:
    """Replace an indexer's `forward`.

    An indexer gets no gradient. A recomputed layer reuses its choice, so it must not advance the random generator.

    Returns:
        `[batch, ..., local_length, chosen]` indices that count from each document's start, or -1 for no key.
        If the indexer also returns masks for later layers, they follow as `Candidates`.
    """
    with torch.no_grad(), rng_forked(context.device):
        choose = partial(_choose_keys, module, context, original, named(original, args, kwargs) or {})
        indices, candidates = keep_through_checkpoint(choose, has_room=lambda _: True)
    return (indices, *candidates) if candidates else indices


def _choose_keys(
    module: nn.Module, context: ShardContext, original: Function, arguments: Inputs
) -> tuple[Tensor, list[Candidates | None]]:
    """Run the indexer on each block, and join the results."""
    layout = context.plan.layout
    if needs_left_padding(module):
        key_arguments = _keys_as_states(context, arguments)
    else:
        key_arguments = _keys_as_cache(module, context, original, arguments)
    candidates = {name: x for name, x in arguments.items() if isinstance(x, Candidates)}

    def run_block(block: Piece, scores: FusedScores | None, masks: Mapping[str, Tensor | None]) -> Any:
        inputs = tree_map_only(Tensor, partial(_select_block, layout, block), arguments)
        inputs |= {**masks, **key_arguments(block)}
        inputs["attention_mask"] = running_token_count(context, block.document, block.offset + block.size)
        with _tf32_for_16_bit_inputs(arguments), scores or nullcontext():
            return original(**inputs)

    def try_fusing() -> FusedScores | None:
        """Return the context that fuses the scores, if one token shows that it covers all of this indexer's."""
        scores = _fused_scores(context, arguments)
        if scores is None:
            return None
        run_block(_token_with_most_keys(context), scores, dict.fromkeys(candidates))
        return scores if scores.num_summed and not scores.num_formed else None

    scores = context.once(f"scores of {type(module)}", try_fusing)
    context.kernels["indexers"].add("fused" if scores else "PyTorch")
    chosen = None
    masks_by_block = []
    for number, block in enumerate(_query_blocks(context, 1 if scores else _num_index_heads(module))):
        result = run_block(block, scores, {name: x.dense_mask(number) for name, x in candidates.items()})
        indices, *masks = [result] if isinstance(result, Tensor) else result
        masks_by_block.append([None if mask is None else SparseMask.of(mask) for mask in masks])

        if chosen is None:
            head_axes = indices.shape[1:-2]
            chosen = indices.new_empty(layout.batch_size, *head_axes, layout.local_length, 0, dtype=torch.int32)
        num_chosen = indices.shape[-1]
        if num_chosen > chosen.shape[-1]:  # early blocks have fewer keys to choose from
            chosen = F.pad(chosen, (0, num_chosen - chosen.shape[-1]), value=-1)
        chosen[block.sequence, ..., block.local, :num_chosen] = indices[0]
    assert chosen is not None
    return chosen, [Candidates(list(blocks)) if any(blocks) else None for blocks in zip(*masks_by_block, strict=True)]


def _fused_scores(context: ShardContext, arguments: Inputs) -> FusedScores | None:
    """Return the context in which an indexer's scores are fused, if the kernel can run on these inputs."""
    dtype = _16_bit_dtype(arguments)
    if dtype is None or not context.runs_triton:
        return None
    from hf_cp_trainer.layers.sparse.score_kernel import sum_rectified_products

    return FusedScores(sum_rectified_products, dtype)


def _16_bit_dtype(arguments: Inputs) -> torch.dtype | None:
    """Return the type of the indexer's activations, if it has 16 bits."""
    dtypes = (x.dtype for x in arguments.values() if isinstance(x, Tensor))
    return next((dtype for dtype in dtypes if dtype in (torch.bfloat16, torch.float16)), None)


def _num_index_heads(indexer: nn.Module) -> int:
    """Return the indexer's number of heads, whatever it calls that. It only sets the size of a block."""
    counts = [value for name, value in vars(indexer).items() if name.endswith("heads") and type(value) is int]
    return max(counts, default=DEFAULT_INDEX_HEADS)


@contextmanager
def _tf32_for_16_bit_inputs(arguments: Inputs) -> Iterator[None]:
    """Run fp32 products on tensor cores. An indexer casts 16-bit values to fp32 for them, which TF32 holds exactly."""
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision
    if _16_bit_dtype(arguments):
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def _query_blocks(context: ShardContext, scores_per_pair: int) -> Iterator[Piece]:
    """Yield blocks that cover this rank's tokens, without the layout's padding.

    They are small enough to hold `scores_per_pair` values for each of their queries and keys.
    A rank that holds only that padding gets one dummy block, from which the result takes its shape.
    """
    pieces = context.plan.pieces
    has_tokens = False
    for piece in pieces.local:
        num_tokens = min(piece.size, pieces.sizes[piece.document] - piece.offset)
        block_size = tile_size(context.device, values_per_query=scores_per_pair * (piece.offset + num_tokens))
        for start in range(0, num_tokens, block_size):
            has_tokens = True
            yield piece.part(start, min(start + block_size, num_tokens))
    if not has_tokens:
        yield FIRST_TOKEN


def _token_with_most_keys(context: ShardContext) -> Piece:
    """Return this rank's token that lies deepest in its document. An indexer may score nothing for an early one."""
    block = max(_query_blocks(context, scores_per_pair=1), key=lambda block: block.offset + block.size)
    return block.part(block.size - 1, block.size)


def _select_block(layout: Layout, block: Piece, x: Tensor) -> Tensor:
    """Return a block's part of a `[batch or 1, local_length, ...]` tensor, and any other tensor as it is."""
    if x.ndim < 2 or x.shape[1] != layout.local_length:
        return x
    return x.expand(layout.batch_size, *x.shape[1:])[block.sequence, None, block.local]


def _keys_as_cache(module: nn.Module, context: ShardContext, original: Function, arguments: Inputs) -> KeyArguments:
    """Give each block its keys in a stand-in for the generation cache."""
    keys, key_counts = compute_keys(module, context, original, arguments)
    keys_by_document = keys[None].split(key_counts, 1)

    def key_arguments(block: Piece) -> Inputs:
        # A key may pool several tokens.
        end = block.offset + block.size
        num_keys = ceil_div(end * key_counts[block.document], context.plan.pieces.sizes[block.document])
        return {"cache": KeyCache(keys_by_document[block.document][:, :num_keys])}

    return key_arguments


def _keys_as_states(context: ShardContext, arguments: Inputs) -> KeyArguments:
    """Give each block its keys as `key_states`, and its own `query_states`. Both are `[batch, heads, tokens, dim]`."""
    non_padding = context.plan.segments.non_padding
    starts = context.plan.segments.starts
    has_right_padding = (non_padding[:, :-1] & ~non_padding[:, 1:] & ~starts[:, 1:]).any()
    if has_right_padding:
        raise UnsupportedError(
            "This model's indexer takes all padding to lie on the left, and chooses the wrong keys even on one process "
            "if it does not. Set the tokenizer's `padding_side` to 'left', or pack the examples without padding."
        )
    keys_by_document = gather_tokens(context, arguments["key_states"].transpose(1, 2)).split(context.plan.pieces.sizes)

    def key_arguments(block: Piece) -> Inputs:
        return {
            "query_states": arguments["query_states"][block.sequence, None, :, block.local],
            "key_states": keys_by_document[block.document][None, : block.offset + block.size].transpose(1, 2),
        }

    return key_arguments
