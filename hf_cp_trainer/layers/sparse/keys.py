"""Computing the keys that an indexer or a compressor makes of each document. Every rank gets all of them.

Such a module adds its new keys to the generation cache, and continues with all the keys that the cache returns.
A stand-in for the cache first captures the keys, and later returns them to each block of queries.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function
from hf_cp_trainer.model.introspection import named
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.tensors import upload

# The functions of modeling files that pack or pool a sequence's tokens into keys.
# For each, the number of its first outputs that have an entry for every key.
POOLERS = {"prepare_indexer_keys": 1, "prepare_compression_groups": 1, "compress_kv": 2}


class _KeysCaptured(Exception):
    """Ends the module's call before it computes any scores."""


@dataclass
class KeyCache:
    """A stand-in for the generation cache, with the two methods that these modules call.

    Args:
        keys: What the module gets in place of its own keys. Without them, its keys are captured here.
        key_counts: The number of keys in each document, if a pooler has made them from the gathered sequences.
    """

    keys: Tensor | None = None
    key_counts: list[int] = field(default_factory=list)

    def get_compression_tail(self, *args: object, **kwargs: object) -> None:
        return None

    def update_compressed_states(self, keys: Tensor, *args: object, **kwargs: object) -> Tensor:
        if self.keys is None:
            self.keys = keys
            raise _KeysCaptured
        return self.keys


def compute_keys(
    module: nn.Module, context: ShardContext, original: Function, arguments: Inputs
) -> tuple[Tensor, list[int]]:
    """Run the module's `forward` until it has its keys. Return all documents' `[keys, dim]`, and how many each has."""
    cache = KeyCache()
    with suppress(_KeysCaptured):
        original(**arguments | {"cache": cache, "capturing_cache": cache})  # the latter is passed on to `run_pooler`
    if cache.keys is not None and cache.key_counts:
        return cache.keys[0], cache.key_counts
    # No pooler has run, so there must be one key for each of this rank's tokens.
    if cache.keys is None or cache.keys.shape[:-1] != context.plan.layout.local_shape:
        raise UnsupportedError(
            f"{type(module).__name__} makes its keys in a way that context parallelism does not know. {USE_TRAINER}"
        )
    return gather_tokens(context, cache.keys), context.plan.pieces.sizes


def gather_tokens(context: ShardContext, x: Tensor) -> Tensor:
    """All-gather `[batch, local_length, ...]` into `[batch * length, ...]`."""
    if context.probing and x.isnan().flatten(2).any(2).sum() > 1:  # the probe's NaN has spread from its one token
        raise UnsupportedError(
            f"An indexer's keys mix tokens in a way that context parallelism does not exchange. {USE_TRAINER}"
        )
    return context.plan.all_gather(x).flatten(0, 1)


def running_token_count(context: ShardContext, document: int, stop: int) -> Tensor:
    """Return `[1, stop + 1]`: how many of a document's first 0, 1, ..., `stop` tokens are not padding.

    These modules take that as their `attention_mask`.
    """

    def count_through_batch() -> Tensor:
        return upload(F.pad(context.plan.segments.non_padding.flatten().cumsum(0), (1, 0)), context.device)

    first_token = int(context.plan.pieces.firsts[document])
    counts = context.once("running token count", count_through_batch)[first_token:]
    return (counts[: stop + 1] - counts[0])[None]


def run_pooler(
    num_outputs: int,
    context: ShardContext,
    original: Function,
    *args: Any,
    capturing_cache: KeyCache | None = None,
    **kwargs: Any,
) -> object:
    """Replace one of `POOLERS`. Within `compute_keys`, pool each gathered document, and join the results.

    Args:
        num_outputs: How many of its outputs are joined, as one sequence. The others are returned as `None`.
        context: The call of the decoder.
        original: The pooler.
        capturing_cache: Is told how many keys each document has. Without it, the pooler runs unchanged.
    """
    if capturing_cache is None:
        return original(*args, **kwargs)
    arguments = named(original, args, kwargs) or {}
    lengths = context.plan.pieces.sizes
    by_document = {
        name: gather_tokens(context, x)[None].split(lengths, 1)
        for name, x in arguments.items()
        if isinstance(x, Tensor) and x.shape[:-1] == context.plan.layout.local_shape
    }
    outputs: list[Sequence[Tensor]] = []
    for document, length in enumerate(lengths):
        inputs = {name: parts[document] for name, parts in by_document.items()}
        inputs["attention_mask"] = running_token_count(context, document, length)
        result = original(**arguments | inputs)
        outputs.append([result] if isinstance(result, Tensor) else result[:num_outputs])
    capturing_cache.key_counts = [keys.shape[1] for keys, *_ in outputs]
    joined = [torch.cat(parts, 1) for parts in zip(*outputs, strict=True)]
    if isinstance(result, Tensor):
        return joined[0]
    return *joined, *[None] * (len(result) - num_outputs)
