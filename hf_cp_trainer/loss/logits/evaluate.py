"""Running a graph: on each rank's share of the tokens in chunks, or, as a last resort, whole on every rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import tree_flatten
from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.attendance import expect_every_rank
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.randomness import digest
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.loss.logits.chunks import ChunkedProgram, InChunks, run_instructions
from hf_cp_trainer.loss.logits.graph import Constant, Instruction, Lazy, Map, Rows, Shard, Values, linearize
from hf_cp_trainer.loss.logits.head import Head
from hf_cp_trainer.tensors import free_bytes, inverse, pad_first_axis, upload

_ANNOUNCED: set[str] = set()  # the operations that have been warned of


class Share:
    """This rank's part of the tokens of some rows."""

    def __init__(self, *results: Rows) -> None:
        self.program, self.results = linearize(results)
        for rows in results:
            rows.node.has_readers = True
        self.shards = [(x.node, x.tokens) for x in self.program if isinstance(x.node, Shard)]
        shard, tokens = self.shards[0]
        self.context, self.cp = shard.context, shard.context.cp
        self.ranks = evened(shard.holders(tokens), self.cp.size, self.context.config.thresholds)
        self.mine = (self.ranks == self.cp.rank).nonzero()[:, 0]

    def meet(self) -> None:
        """Before any use by the user's code, which might run on one rank only, or differ between them."""
        for shard, _ in self.shards:
            shard.on_read()
        if self.cp.size == 1:
            return
        expect_every_rank(
            self.cp,
            "The logits and hidden states are sharded, so every rank of a CP group must make each use of them",
            "Or set `shard_logits=False`.",
        )
        if not self.cp.all_equal(digest((len(self.program), [tokens.numpy().tobytes() for _, tokens in self.shards]))):
            raise UnsupportedError(
                "The ranks of a CP group chose different tokens of the logits. Draw only from the global generators "
                "of torch, NumPy or `random`, or set `shard_logits=False`."
            )

    def leaves(self) -> dict[int, Tensor]:
        """The values of the instructions that have no inputs, for this rank's tokens."""
        found = {}
        for number, instruction in enumerate(self.program):
            node, tokens = instruction.node, instruction.tokens
            if isinstance(node, Shard):
                found[number] = self._hidden_states(node, tokens)
            elif isinstance(node, Values):
                found[number] = _take(self.cp.mark_replicated(node.matrix()), tokens[self.mine])
            elif isinstance(node, Constant):
                found[number] = self.cp.mark_replicated(node.tensor)
        return found

    def own(self, x: Tensor) -> Tensor:
        return _take(x, self.mine)

    def gather(self, x: Tensor) -> Tensor:
        """From this rank's tokens to all, in their order."""
        return _in_order(self.cp, x, self.ranks)

    def with_heads(self, run: Callable[[dict[int, Tensor], list[Tensor]], Any], leaves: dict[int, Tensor]) -> Any:
        """Return `run(leaves, the heads' parameters)`, while the heads' weights are gathered."""
        return _with_heads(self.program, run, leaves)

    def _hidden_states(self, shard: Shard, tokens: Tensor) -> Tensor:
        """Return those of this rank's share of the tokens.

        They lie on other ranks once the shares are evened, and for a teacher whose batch has another shape.
        """
        if shard.holders(tokens).equal(self.ranks):
            return _take_local(shard, tokens[self.mine])
        by_rank = shard.slots(tokens)[self.ranks.argsort(stable=True)]
        wanted = by_rank.split(self.ranks.bincount(minlength=self.cp.size).tolist())
        return shard.context.plan.fetch(list(wanted))(shard.local.flatten(0, 1))


def evened(holders: Tensor, size: int, thresholds: Thresholds) -> Tensor:
    """Return the rank that runs the head on each token: its holder, unless the others would wait long for one of them.

    An answer at the end of a long prompt lies on the first rank alone.
    """
    tolerated = thresholds.head_imbalance * len(holders) / size + thresholds.head_imbalance_tokens
    if holders.bincount(minlength=size).max() <= tolerated:
        return holders
    return inverse(holders.argsort(stable=True)) * size // len(holders)


def evaluate(node: Map, count: int) -> Any:
    """Return the node's results for its `count` tokens, on every rank. They should be narrow."""
    share = Share(Rows(node, torch.arange(count, device="cpu")))
    share.meet()
    leaves, (samples, structure) = share.leaves(), tree_flatten(node.sample)
    chunks = ChunkedProgram(share.program, len(share.mine), share.context.config.loss_chunk_tokens)

    def run(leaves: dict[int, Tensor], parameters: list[Tensor]) -> Any:
        values = [x.clone() if x.is_inference() else x for x in leaves.values()]  # a teacher's could not be saved
        return InChunks.apply(chunks, list(leaves), *values, *parameters)

    with torch.set_grad_enabled(any(sample.requires_grad for sample in samples)):
        with together(share.cp):
            outputs = share.with_heads(run, leaves)
        return structure.unflatten([share.gather(x) for x in outputs])


def compute_whole(lazy: Lazy, operation: str) -> Tensor:
    """Return the tensor itself. Every rank gathers the hidden states, and does all the work."""
    node = lazy.node
    if isinstance(node, Values) and lazy.owns_storage:
        return node.tensor
    program, (result,) = linearize([lazy.rows])
    if node.context is not None:
        Share(lazy.rows).meet()
        if not isinstance(node, Shard):
            _announce(operation, lazy.shape.numel() * node.sample.element_size(), node.context.cp)

    def run(values: dict[int, Tensor], _: list[Tensor]) -> Tensor:
        return run_instructions(program, range(len(program)), values)[result]

    with torch.set_grad_enabled(node.sample.requires_grad):
        leaves = {number: _whole_leaf(x) for number, x in enumerate(program) if not isinstance(x.node, Map)}
        return lazy.shaped(_with_heads(program, run, leaves)).contiguous()


def _announce(operation: str, size: int, cp: Group) -> None:
    cause = f"`{operation}` needs the whole logits, which take {size:,} bytes ({size / 2**30:.1f} GiB) on every rank"
    remedy = "Reduce them over the vocabulary first, with operations that stay sharded, such as `gather` or `argmax`."
    free = free_bytes(cp.device)
    if not cp.all_true(2 * size <= free):
        raise UnsupportedError(
            f"{cause}, and as much again for its result or gradient. Only {free / 2**30:.1f} GiB is free. {remedy}"
        )
    if operation not in _ANNOUNCED:
        _ANNOUNCED.add(operation)
        warn_once(f"{cause}. {remedy}")


def _whole_leaf(instruction: Instruction) -> Tensor:
    node = instruction.node
    if isinstance(node, Shard):
        return _whole_rows(node, instruction.tokens)
    return _take(node.matrix(), instruction.tokens) if isinstance(node, Values) else node.sample


def _whole_rows(shard: Shard, tokens: Tensor) -> Tensor:
    holders = shard.holders(tokens)
    return _in_order(shard.context.cp, _take_local(shard, tokens[holders == shard.context.cp.rank]), holders)


def _take_local(shard: Shard, tokens: Tensor) -> Tensor:
    """Return the hidden states of tokens that this rank holds."""
    return _take(shard.local.flatten(0, 1), shard.context.plan.layout.index_in_shard(shard.slots(tokens)))


def _in_order(cp: Group, x: Tensor, ranks: Tensor) -> Tensor:
    """Gather rows that lie on `ranks`. Each rank gives its own, in order."""
    counts = ranks.bincount(minlength=cp.size)
    most, by_rank = max(1, int(counts.max())), ranks.argsort(stable=True)
    places = inverse(by_rank) + (most * torch.arange(cp.size) - (counts.cumsum(0) - counts))[ranks]
    return cp.all_gather(pad_first_axis(x, most)).flatten(0, 1).index_select(0, upload(places, x.device))


def _take(x: Tensor, rows: Tensor) -> Tensor:
    is_all = len(rows) == len(x) and rows.equal(torch.arange(len(x)))
    return x if is_all else x.index_select(0, upload(rows, x.device))


def _with_heads(program: list[Instruction], run: Callable[..., Any], leaves: dict[int, Tensor], depth: int = 0) -> Any:
    """Enter the heads one inside the other. The first `depth` have been entered."""
    projections = [x for x in program if isinstance(x.node, Map) and isinstance(x.node.function, Head)]
    heads: list[Any] = [x.node.function for x in projections]  # type: ignore[attr-defined]
    if depth == len(heads):
        return run(leaves, list(dict.fromkeys(x for head in heads for x in head.parameters())))
    number = projections[depth].inputs[0]  # FSDP2 learns from its gradient that the head's backward has ended
    return heads[depth].gathered(lambda x: _with_heads(program, run, leaves | {number: x}, depth + 1), leaves[number])
