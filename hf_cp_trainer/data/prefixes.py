"""Finding the examples of a data set that begin alike, so that the packer can put them together.

The tokens of all examples would not fit in memory. So each example has a *prefix key*: a short running checksum after
each block of its tokens. Two examples have a common prefix for as long as their keys agree.
"""

import hashlib
import math
import pickle
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.data.conversation import Part
from hf_cp_trainer.data.decoding import media_files
from hf_cp_trainer.data.inventory import file_digest
from hf_cp_trainer.plan.branches import MIN_SAVED_FRACTION, cut_into_branches, min_fork_saving, sort_by_prefix

CHECKSUM_BYTES = 2
MIN_BLOCK_TOKENS = 16
BLOCK_GROWTH = 128  # a later block has this fraction of the tokens before it, so a key grows with their logarithm
MIN_PREFIX_TOKENS = 64  # a shorter one, such as a chat template's opening, brings no examples together
MAX_EXPANSION = 16  # a group's examples have at most this many times the budget, since the host holds each in full


class PrefixGroup(NamedTuple):
    """Examples that go into one pack.

    Args:
        examples: Their indices.
        shared: For each, the tokens that it has in common with the one before it.
        tokens: The most tokens that are computed for them.
    """

    examples: list[int]
    shared: list[int]
    tokens: int


def media_key(parts: Sequence[Part]) -> bytes:
    """Return a hash that is equal for media parts with the same files or contents, and the same options."""
    content = hashlib.sha256()

    def add(value: object) -> None:
        if isinstance(value, dict):
            add(sorted(value.items()))
        elif isinstance(value, list | tuple):
            content.update(f"[{len(value)}".encode())
            for item in value:
                add(item)
        elif isinstance(value, bytes | str | int | float | None):
            content.update(hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).digest())
        else:  # an image or an array in memory, whose `repr` leaves values out
            content.update(hashlib.sha256(pickle.dumps(value)).digest())

    add(list(parts))
    return content.digest()


def prefix_key(input_ids: Tensor, media_ids: Tensor, parts: Sequence[Part]) -> bytes:
    """Return an example's key.

    Args:
        input_ids: Its tokens.
        media_ids: The tokens that stand for media.
        parts: All its media, which count from the first of those tokens on. Files count by their content, so that the
            packs stay the same when the data are moved.
    """
    media = media_key([_with_file_digests(part) for part in parts])
    tokens = input_ids.masked_fill(torch.isin(input_ids, media_ids), -1 - int.from_bytes(media[:7])).long().numpy()
    stops = _block_stops()
    checksum = 0
    key = bytearray()
    for block in range(1, bisect_right(stops, len(tokens))):
        checksum = zlib.crc32(tokens[stops[block - 1] : stops[block]].tobytes(), checksum)
        key += checksum.to_bytes(4)[:CHECKSUM_BYTES]
    return bytes(key)


def _with_file_digests(part: Part) -> Part:
    files = media_files(part)
    return part | {part["type"]: list(map(file_digest, files))} if files else part


@cache
def _block_stops() -> list[int]:
    """Return 0, and then the number of tokens up to the end of each block."""
    stops = [0]
    while stops[-1] < 2**32:
        stops.append(stops[-1] + max(MIN_BLOCK_TOKENS, stops[-1] // BLOCK_GROWTH))
    return stops


def group_by_prefix(lengths: Sequence[int], keys: Sequence[bytes], budget: int) -> list[PrefixGroup]:
    """Return the groups of examples that each save a tenth of their tokens, and need at most `budget`."""
    candidates = [group for group in _neighbours_that_fit(lengths, keys, budget) if len(group.examples) > 1]
    # The engine leaves out the forks that are small for their batch. No pack of these groups is larger than this.
    expansion = max((sum(lengths[x] for x in group.examples) / group.tokens for group in candidates), default=1)
    min_saving = min_fork_saving(math.ceil(expansion * budget))
    groups: list[PrefixGroup] = []
    for group in candidates:
        groups += _recount(group.examples, group.shared, lengths, budget, min_saving)
    return groups


def _neighbours_that_fit(lengths: Sequence[int], keys: Sequence[bytes], budget: int) -> Iterator[PrefixGroup]:
    """Sort the examples by prefix, and cut them into groups that would fit if every common token were shared."""
    order, common_blocks = sort_by_prefix(keys, CHECKSUM_BYTES)
    examples: list[int] = []
    shared: list[int] = []
    distinct_tokens = all_tokens = 0
    for example, blocks in zip(order, [0, *common_blocks], strict=False):
        length = lengths[example]
        common = _block_stops()[blocks]
        saves_enough = common >= max(MIN_PREFIX_TOKENS, MIN_SAVED_FRACTION * length)
        fits = distinct_tokens + length - common <= budget and all_tokens + length <= MAX_EXPANSION * budget
        if not (saves_enough and fits):
            yield PrefixGroup(examples, shared, distinct_tokens)
            examples = []
            shared = []
            common = distinct_tokens = all_tokens = 0
        examples.append(example)
        shared.append(common)
        distinct_tokens += length - common
        all_tokens += length
    yield PrefixGroup(examples, shared, distinct_tokens)


def _recount(
    examples: list[int], shared: list[int], lengths: Sequence[int], budget: int, min_saving: float
) -> Iterator[PrefixGroup]:
    """Count sorted examples' tokens as the engine does. Yield them as one group, or as several if they need more."""
    if len(examples) < 2:
        return
    own_lengths = [lengths[example] for example in examples]
    tokens = sum(branch.size for branch in cut_into_branches(own_lengths, shared[1:], min_saving))
    if tokens > budget:
        half = len(examples) // 2
        yield from _recount(examples[:half], shared[:half], lengths, budget, min_saving)
        yield from _recount(examples[half:], [0, *shared[half + 1 :]], lengths, budget, min_saving)
    elif tokens <= (1 - MIN_SAVED_FRACTION) * sum(own_lengths):
        yield PrefixGroup(examples, shared, tokens)
