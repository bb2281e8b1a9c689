"""Finding the tokens for which a program would repeat its work, because they belong to a shared prefix."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.loss.logits.graph import Replicated, Shard
from hf_cp_trainer.loss.logits.program import Program

MAX_COMPARED_WIDTH = 4  # of a tensor with values for each token. Labels, masks and weights have one.


class DistinctTokens(NamedTuple):
    """A program's tokens, without repetitions. Both tensors are on the host.

    Args:
        tokens: The places in the program's lists of the tokens that must be computed.
        copies: For each place, which of those has the same result.
    """

    tokens: Tensor
    copies: Tensor


def find_distinct_tokens(program: Program, *others: Tensor) -> DistinctTokens | None:
    """Return the tokens that differ in any of the program's inputs, or `None` if all must be computed.

    Args:
        program: Every rank gets the same answer for it.
        others: `[tokens, ...]` tensors that the result also depends on, such as the targets.
    """
    shards = [(x.node, x.tokens) for x in program if isinstance(x.node, Shard)]
    if any(shard.context.plan.tree is None for shard, _ in shards):
        return None
    columns = [shard.slots(tokens) for shard, tokens in shards]
    if len(columns[0]) == 0 or columns[0].bincount().max() == 1:
        return None
    inputs = [(x.node.matrix(), x.tokens) for x in program if isinstance(x.node, Replicated)]
    inputs += [(x.reshape(len(x), -1), torch.arange(len(x))) for x in others]
    for values, tokens in inputs:
        if values.requires_grad or values.shape[1] > MAX_COMPARED_WIDTH:
            return None
        exact = values.cpu().double().view(torch.long) if values.is_floating_point() else values.cpu().long()
        columns += exact[tokens].unbind(1)

    keys = np.stack([x.numpy() for x in columns])
    order = np.lexsort(keys)
    is_new = np.concatenate([[True], np.diff(keys[:, order]).any(0)])
    copies = np.empty_like(order)
    copies[order] = is_new.cumsum() - 1
    return DistinctTokens(torch.from_numpy(order[is_new]), torch.from_numpy(copies))
