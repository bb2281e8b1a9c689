"""The keys that an indexer or a compressor makes of each document, made once on every rank.

Such a module hands its finished keys to the cache of generation, and goes on with all that the cache holds. A
stand-in for the cache first takes the keys, and later shows them to each block of queries.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.model.introspection import named
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.tensors import upload

# The functions that pack or pool a row's tokens into keys, and how many of their first outputs have a value for each.
POOLERS = {"prepare_indexer_keys": 1, "prepare_compression_groups": 1, "compress_kv": 2}


class _Made(Exception):
    """Ends the module's call before it forms any scores."""


@dataclass
class KeyCache:
    keys: Tensor | None = None  # to show; without them, it takes the module's own
    sizes: list[int] = field(default_factory=list)  # each document's keys, if a pooler made them of the whole rows

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> None:
        return None

    def update_compressed_states(self, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.keys is None:
            self.keys = keys
            raise _Made
        return self.keys


def keys_of(
    module: nn.Module, context: ShardContext, forward: Callable[..., Any], given: Inputs
) -> tuple[Tensor, list[int]]:
    """Return all documents' keys, `[keys, dim]`, and how many each has."""
    cache = KeyCache()
    with suppress(_Made):
        forward(**given | {"cache": cache, "pool_for": cache})
    if cache.keys is not None and cache.sizes:
        return cache.keys[0], cache.sizes
    if cache.keys is None or cache.keys.shape[:-1] != context.plan.layout.local_shape:
        raise UnsupportedError(
            f"{type(module).__name__} makes its keys in a way that context parallelism does not know. {USE_TRAINER}"
        )
    return whole_rows(context, cache.keys), context.plan.pieces.sizes


def whole_rows(context: ShardContext, x: Tensor) -> Tensor:
    """`[rows, local tokens, ...]` to all the tokens of the rows, laid end to end."""
    if context.probing and x.isnan().flatten(2).any(2).sum() > 1:
        raise UnsupportedError(
            f"An indexer's keys mix tokens in a way that context parallelism does not exchange. {USE_TRAINER}"
        )
    return context.plan.all_gather(x).flatten(0, 1)


def counts(context: ShardContext, document: int, stop: int) -> Tensor:
    """What these modules take for a mask: the running count of a document's real tokens, from 0 up to column `stop`."""

    def running() -> Tensor:
        return upload(F.pad(context.plan.segments.non_padding.flatten().cumsum(0), (1, 0)), context.device)

    total = context.once("counts", running)[int(context.plan.pieces.firsts[document]) :]
    return (total[: stop + 1] - total[0])[None]


def pool(
    outputs: int, context: ShardContext, original: Callable[..., Any], *args: Any, pool_for: Any = None, **kwargs: Any
) -> Any:
    """Call a pooler on each whole document, and return the results as one row."""
    if pool_for is None:
        return original(*args, **kwargs)
    given, sizes = named(original, args, kwargs) or {}, context.plan.pieces.sizes
    shape = context.plan.layout.local_shape
    tokens = {key: x for key, x in given.items() if isinstance(x, Tensor) and x.shape[:-1] == shape}
    apart = {key: whole_rows(context, x)[None].split(sizes, 1) for key, x in tokens.items()}
    results: list[Sequence[Any]] = []
    for document, size in enumerate(sizes):
        own = {key: x[document] for key, x in apart.items()} | {"attention_mask": counts(context, document, size)}
        result = original(**given | own)
        results.append([result] if isinstance(result, Tensor) else result[:outputs])
    pool_for.sizes = [first.shape[1] for first, *_ in results]
    joined = [torch.cat(parts, 1) for parts in zip(*results, strict=True)]
    return joined[0] if isinstance(result, Tensor) else (*joined, *[None] * (len(result) - outputs))
