"""Dividing a program's tokens between the ranks: which rank computes each, and how its inputs and results travel."""

import torch
from torch import Tensor

from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.distributed.attendance import expect_every_rank
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.randomness import digest
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.loss.logits.graph import Map, Replicated, Selection, Shard, whole_value
from hf_cp_trainer.loss.logits.program import Instruction, Values, linearize
from hf_cp_trainer.tensors import inverse, pad_first_axis, upload


class TokenRanks:
    """The rank that computes each of some tokens.

    Args:
        cp: The ranks.
        ranks: One for each token, on the host.
    """

    def __init__(self, cp: Group, ranks: Tensor) -> None:
        self.cp = cp
        self._ranks = ranks
        self._local_indices = (ranks == cp.rank).nonzero()[:, 0]

    @property
    def num_local_tokens(self) -> int:
        return len(self._local_indices)

    def local_leaf(self, leaf: Instruction, whole: Tensor) -> Tensor:
        """Return a leaf's values for this rank's tokens, from its `whole_value`. Every rank must call it."""
        if isinstance(leaf.node, Shard):
            return self._fetch_hidden_states(leaf.node, whole, leaf.tokens)
        whole = self.cp.mark_replicated(whole)
        return take_tokens(whole, leaf.tokens[self._local_indices]) if isinstance(leaf.node, Replicated) else whole

    def take_local(self, x: Tensor) -> Tensor:
        """Return this rank's part of a `[tokens, ...]` tensor."""
        return take_tokens(x, self._local_indices)

    def all_gather(self, local: Tensor) -> Tensor:
        """Return `[tokens, ...]` on every rank, from each rank's results for its own tokens. It is differentiable."""
        return _all_gather_in_order(self.cp, local, self._ranks)

    def _fetch_hidden_states(self, shard: Shard, local: Tensor, tokens: Tensor) -> Tensor:
        """Return a shard's hidden states for this rank's part of `tokens`.

        They are on other ranks if the tokens were rebalanced, or for a teacher whose batch has another shape.
        """
        if shard.ranks_of(tokens).equal(self._ranks):
            return _take_from_local_shard(shard, local, tokens[self._local_indices])
        slots_by_rank = shard.slots(tokens)[self._ranks.argsort(stable=True)]
        counts = self._ranks.bincount(minlength=self.cp.size).tolist()
        route = shard.context.plan.fetch(list(slots_by_rank.split(counts)))
        return route(local.flatten(0, 1))


class TokenAssignment(TokenRanks):
    """A program, and the rank that runs it for each of its tokens. Building it takes no communication.

    Args:
        results: What the program computes. They have equally many tokens, and depend on a `Shard`.

    Attributes:
        program: The instructions.
        result_indices: The index in it of each result.
        context: That of the program's first shard.
    """

    def __init__(self, *results: Selection) -> None:
        self.program, self.result_indices = linearize(results)
        for result in results:
            result.node.has_readers = True
        self._shards = [(x.node, x.tokens) for x in self.program if isinstance(x.node, Shard)]
        shard, tokens = self._shards[0]
        self.context = shard.context
        cp = shard.context.plan.cp
        super().__init__(cp, assign_ranks(shard.ranks_of(tokens), cp.size, self.context.config.thresholds))

    def begin_custom_use(self) -> None:
        """Note a use other than the model's own loss, and raise unless every rank makes the same one.

        The user's code might run on one rank only, or choose different tokens on each. Either would hang.
        """
        for shard, _ in self._shards:
            shard.on_read()
        if self.cp.size == 1:
            return
        expect_every_rank(
            self.cp,
            "The logits and hidden states are sharded, so every rank of a CP group must make each use of them",
            "Or set `shard_logits=False`.",
        )
        chosen_tokens = [tokens.numpy().tobytes() for _, tokens in self._shards]
        if not self.cp.all_equal(digest((len(self.program), chosen_tokens))):
            raise UnsupportedError(
                "The ranks of a CP group chose different tokens of the logits. Draw only from the global generators "
                "of torch, NumPy or `random`, or set `shard_logits=False`."
            )

    def local_leaves(self) -> Values:
        """Return the values of the program's leaves for this rank's tokens. Every rank must call it."""
        leaves = {index: x for index, x in enumerate(self.program) if not isinstance(x.node, Map)}
        return {index: self.local_leaf(x, whole_value(x.node)) for index, x in leaves.items()}


def assign_ranks(holders: Tensor, cp_size: int, thresholds: Thresholds) -> Tensor:
    """Return the rank that runs the head on each token, given the rank that holds its hidden state.

    That is the holder, unless one rank holds so many that the others would wait long. An answer at the end of a long
    prompt, for example, is all on the first rank. The tokens are then sorted by holder, and dealt out in equal parts.
    """
    tolerated_count = thresholds.head_imbalance * len(holders) / cp_size + thresholds.head_imbalance_tokens
    if holders.bincount(minlength=cp_size).max() <= tolerated_count:
        return holders
    places_when_sorted = inverse(holders.argsort(stable=True))
    return places_when_sorted * cp_size // len(holders)


def gather_hidden_states(shard: Shard, tokens: Tensor) -> Tensor:
    """Return the `[tokens, hidden]` states of these tokens on every rank. It is differentiable."""
    cp = shard.context.plan.cp
    holders = shard.ranks_of(tokens)
    return _all_gather_in_order(cp, _take_from_local_shard(shard, shard.local, tokens[holders == cp.rank]), holders)


def take_tokens(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[indices]` for indices on the host. It copies nothing if they are all of `x` in order."""
    takes_all = len(indices) == len(x) and indices.equal(torch.arange(len(x)))
    return x if takes_all else x.index_select(0, upload(indices, x.device))


def _take_from_local_shard(shard: Shard, local: Tensor, tokens: Tensor) -> Tensor:
    """Return the hidden states of tokens that this rank holds, from all of its own."""
    indices = shard.context.plan.layout.index_in_shard(shard.slots(tokens))
    return take_tokens(local.flatten(0, 1), indices)


def _all_gather_in_order(cp: Group, local: Tensor, ranks: Tensor) -> Tensor:
    """All-gather tokens of which token i is on rank `ranks[i]`. Each rank gives its own in their order."""
    counts = ranks.bincount(minlength=cp.size)
    padded_count = max(1, int(counts.max()))
    is_token = torch.arange(padded_count) < counts[:, None]  # [cp_size, padded_count], as the all-gather returns them
    places_by_rank = is_token.flatten().nonzero()[:, 0]
    places = places_by_rank[inverse(ranks.argsort(stable=True))]
    return (
        cp.all_gather(pad_first_axis(local, padded_count)).flatten(0, 1).index_select(0, upload(places, local.device))
    )
