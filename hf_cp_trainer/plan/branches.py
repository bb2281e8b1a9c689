"""Finding the prefixes that documents have in common, and cutting the documents into the branches of a tree.

    documents     a b c d e        branches     a b ── c ── d e
                  a b c x                        │     └─── x
                  a b y z                        └──── y z

A document is given as bytes, with equally many for each token. Two tokens are the same if their bytes are.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hf_cp_trainer.plan.segments import NONE

MIN_SAVED_FRACTION = 0.1  # of a batch's tokens. A batch that would save less runs as it is.
# A fork costs each layer a few kernel launches. So it must save this many tokens, or this fraction of a small batch.
FORK_TOKENS = 256
FORK_FRACTION = 0.01


class Branch(NamedTuple):
    """A run of tokens that some documents have in common. A document's own end is a branch too.

    Args:
        documents: Their places in the sorted order.
        start: The offset in each of them of the branch's first token.
        stop: The offset after its last.
        parent: The number of the branch that holds the token before `start`, or `NONE`.
    """

    documents: range
    start: int
    stop: int
    parent: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def sort_by_prefix(documents: Sequence[bytes], token_bytes: int) -> tuple[list[int], list[int]]:
    """Sort the documents, which makes those with a common prefix neighbours.

    Returns:
        The documents' numbers in sorted order, and how many first tokens each has in common with the next.
    """
    order = sorted(range(len(documents)), key=documents.__getitem__)
    common = [count_common_bytes(documents[a], documents[b]) // token_bytes for a, b in pairwise(order)]
    return order, common


def count_common_bytes(first: bytes, second: bytes) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)
    return int(differs.argmax()) if differs.any() else length


def min_fork_saving(num_tokens: int) -> float:
    """Return the tokens that a fork must save, in a batch of this size."""
    return min(FORK_TOKENS, FORK_FRACTION * num_tokens)


def cut_into_branches(lengths: Sequence[int], common: Sequence[int], min_saving: float) -> list[Branch]:
    """Return the branches of sorted documents, depth first: each is followed by all that descend from it.

    Args:
        lengths: Each document's tokens, in sorted order.
        common: How many first tokens each has in common with the next.
        min_saving: A common run that saves fewer tokens than this is repeated in each of its children instead.
    """
    branches: list[Branch] = []
    pending = [(range(len(lengths)), 0, NONE)]  # documents, the offset up to which they have branches, and the last one
    while pending:
        documents, start, parent = pending.pop()
        if len(documents) == 1:
            if start < lengths[documents.start]:
                branches.append(Branch(documents, start, lengths[documents.start], parent))
            continue
        fork = min(common[documents.start : documents.stop - 1])
        saving = (fork - start) * (len(documents) - 1)
        if saving > 0 and saving >= min_saving:
            branches.append(Branch(documents, start, fork, parent))
            start = fork
            parent = len(branches) - 1
        cuts = [place for place in documents[1:] if common[place - 1] == fork]
        children = [range(first, stop) for first, stop in pairwise([documents.start, *cuts, documents.stop])]
        pending += [(child, start, parent) for child in reversed(children)]
    return branches
