"""Running a model's own indexer on a block of queries at a time, as if their document were being generated alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.masking_utils import build_selection_mask

from hf_cp_trainer.compat.torch import rng_forked, tree_map_only
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.tiles import tile_size
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.keeping import kept_through_checkpoint
from hf_cp_trainer.layers.sparse.keys import KeyCache, counts, keys_of, whole_rows
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.plan.pieces import Piece

Shown = Callable[[Piece], Inputs]  # the arguments through which a block sees the keys before its end


@dataclass(frozen=True)
class Candidates:
    """A mask over groups of keys that an indexer hands to later layers. It is held as indices, for each block."""

    blocks: list[tuple[Tensor, int] | None]

    @staticmethod
    def listed(mask: Tensor | None) -> tuple[Tensor, int] | None:
        if mask is None:
            return None
        is_chosen, indices = mask.byte().topk(int(mask.sum(-1).max()))
        return indices.int().masked_fill(is_chosen == 0, -1), mask.shape[-1]

    def mask(self, block: int) -> Tensor | None:
        listed = self.blocks[block]
        return listed and build_selection_mask(*listed)  # type: ignore[return-value]


def needs_left_padding(module: nn.Module) -> bool:
    """Whether it is an indexer that is given attention's own queries and keys, as Kolibri's is."""
    return {"query_states", "key_states", "index_pool"} <= parameters(type(module).forward).keys()


def index_heads(indexer: nn.Module) -> int:
    return max((x for name, x in vars(indexer).items() if name.endswith("heads") and type(x) is int), default=64)


def run_indexer(
    module: nn.Module, context: ShardContext, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Return `[rows, ..., local tokens, chosen]` indices that count from each document's start, or -1.

    No gradient reaches an indexer. A recomputed layer reuses the choice, so the indexer must leave the generator alone.
    """
    with torch.no_grad(), rng_forked(context.device):
        choose = partial(_choose, module, context, forward, named(forward, args, kwargs) or {})
        indices, others = kept_through_checkpoint(choose, lambda _: True)
    return (indices, *others) if others else indices


def _choose(
    module: nn.Module, context: ShardContext, forward: Callable[..., Any], given: Inputs
) -> tuple[Tensor, list]:
    layout, chosen, handed_on = context.plan.layout, None, []
    shown = _as_arguments(context, given) if needs_left_padding(module) else _as_cache(module, context, forward, given)
    for number, block in enumerate(_blocks(context, index_heads(module))):
        own = tree_map_only(Tensor, partial(_of_block, context, block), given)
        own |= {key: x.mask(number) for key, x in given.items() if isinstance(x, Candidates)}
        own |= shown(block) | {"attention_mask": counts(context, block.document, block.offset + block.size)}
        with _on_tensor_cores(given):
            result = forward(**own)
        indices, *others = [result] if isinstance(result, Tensor) else result
        handed_on.append(list(map(Candidates.listed, others)))
        if chosen is None:
            chosen = indices.new_empty(
                layout.batch_size, *indices.shape[1:-2], layout.local_length, 0, dtype=torch.int32
            )
        if (more := indices.shape[-1] - chosen.shape[-1]) > 0:  # early blocks have fewer keys to choose from
            chosen = F.pad(chosen, (0, more), value=-1)
        chosen[block.sequence, ..., block.local, : indices.shape[-1]] = indices[0]
    assert chosen is not None
    return chosen, [Candidates(list(blocks)) if any(blocks) else None for blocks in zip(*handed_on, strict=True)]


@contextmanager
def _on_tensor_cores(given: Inputs) -> Iterator[None]:
    """An indexer casts its 16-bit queries and keys to fp32 for their product. TF32 holds those values exactly."""
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    if any(isinstance(x, Tensor) and x.dtype in (torch.bfloat16, torch.float16) for x in given.values()):
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _blocks(context: ShardContext, heads: int) -> Iterator[Piece]:
    """Cover this rank's tokens, without the layout's padding. A rank that holds nothing else gets one idle block."""
    is_idle = True
    for piece in context.plan.pieces.local:
        tokens = min(piece.size, context.plan.pieces.sizes[piece.document] - piece.offset)
        size = tile_size(context.device, heads * (piece.offset + tokens))
        for start in range(0, tokens, size):
            is_idle = False
            yield piece.part(start, min(start + size, tokens))
    if is_idle:
        yield Piece(document=0, sequence=0, chunk=0, local=slice(0, 1), offset=0)


def _of_block(context: ShardContext, block: Piece, x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[1] != context.plan.layout.local_length:
        return x
    return x.expand(context.plan.layout.batch_size, *x.shape[1:])[block.sequence, None, block.local]


def _as_cache(module: nn.Module, context: ShardContext, forward: Callable[..., Any], given: Inputs) -> Shown:
    keys, sizes = keys_of(module, context, forward, given)
    documents = keys[None].split(sizes, 1)

    def shown(block: Piece) -> Inputs:
        count = -(-(block.offset + block.size) * sizes[block.document] // context.plan.pieces.sizes[block.document])
        return {"cache": KeyCache(documents[block.document][:, :count])}

    return shown


def _as_arguments(context: ShardContext, given: Inputs) -> Shown:
    """Its queries and keys are `[rows, heads, tokens, dim]`."""
    real, starts = context.plan.segments.non_padding, context.plan.segments.starts
    if (real[:, :-1] & ~real[:, 1:] & ~starts[:, 1:]).any():
        raise UnsupportedError(
            "This model's indexer takes all padding to lie on the left, and chooses the wrong keys even on one process "
            "if it does not. Set the tokenizer's `padding_side` to 'left', or pack the rows without padding."
        )
    documents = whole_rows(context, given["key_states"].transpose(1, 2)).split(context.plan.pieces.sizes)
    return lambda block: {
        "query_states": given["query_states"][block.sequence, None, :, block.local],
        "key_states": documents[block.document][None, : block.offset + block.size].transpose(1, 2),
    }
