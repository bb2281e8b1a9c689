"""Expert parallelism: each rank of an EP group holds some of a layer's experts, and tokens travel to theirs.

A rank runs the model's own experts module on what has arrived, as if each assignment were a token with one expert.

How many of these *rows* arrive depends on the routing, and two rules keep that from deciding a rank's memory:

- If a rank would get over `MAX_LOAD` times the most that any rank sends at once, all cut their tokens into more chunks.
- If a rank has no room to save its rows for backward, all recompute that layer's experts.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.layers.assignments import Assignments
from hf_cp_trainer.layers.checkpointing import keep_through_checkpoint
from hf_cp_trainer.layers.context import ShardContext, active_checkpoint, active_context, in_unbound_checkpoint
from hf_cp_trainer.layers.fast.experts import stacked_experts
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.route import Route
from hf_cp_trainer.tensors import ceil_div

ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes tokens, their top-k experts and those weights
MAX_LOAD = 2  # a rank receives at once at most this many times the rows that any rank sends in a full chunk


class Experts(NamedTuple):
    """One layer's experts.

    Args:
        name: That of `module` in the model.
        module: What the layer calls: `base`, or PEFT's wrappers around it.
        base: It has the weights, each with the experts as its first axis.
        num_experts: All of them.
    """

    name: str
    module: nn.Module
    base: nn.Module
    num_experts: int


def splittable_experts(parts: ModelParts) -> list[Experts]:
    """Return the experts that use transformers' interface, have nothing but stacked weights, and run on every rank."""
    found: dict[nn.Module, Experts] = {}
    optional = {module for layer in filter(may_skip_experts, parts.layers.children()) for module in layer.modules()}
    bases = set(filter(_has_only_stacked_weights, stacked_experts(parts))) - optional
    for name, module in parts.model.named_modules():  # a wrapper comes before its base
        base = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module
        if base in bases:
            found.setdefault(base, Experts(name, module, base, vars(base)["num_experts"]))
    return list(found.values())


def may_skip_experts(layer: nn.Module) -> bool:
    """Whether a layer has several sets of stacked experts. ERNIE-VL calls its second only for image tokens."""
    return sum("has_gate" in vars(module) for module in layer.modules()) > 1


def _has_only_stacked_weights(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    are_stacked = all(x.ndim > 1 and len(x) == vars(module).get("num_experts") for x in own)
    return bool(own) and are_stacked and len(own) == len([*module.parameters(), *module.buffers()])


@contextmanager
def dispatch_to_experts(experts: Experts, mesh: Mesh) -> Iterator[None]:
    """Make a module whose weights are split send each token to the ranks of its experts."""
    assert mesh.ep is not None
    ep = mesh.ep.group
    same_tokens = mesh.tp.group if mesh.tp and not mesh.is_sequence_parallel else Group(mesh.device)
    dispatch = _Dispatch(experts, experts.module.forward, ep, same_tokens)
    with ExitStack() as stack:
        stack.enter_context(patched(experts.module, "forward", torch.compiler.disable(dispatch.forward)))
        for wrapper in experts.module.modules():
            for method in ("get_delta_factors", "get_delta_weight"):  # PEFT's LoRA on stacked weights
                if hasattr(type(wrapper), method):
                    stack.enter_context(patched(wrapper, method, partial(dispatch.own_delta, getattr(wrapper, method))))
        yield


class _Counts(NamedTuple):
    """How many of a chunk's assignments go between this rank and each expert. Both are `[ranks, experts of a rank]`.

    Args:
        sent: On the host: from this rank to each rank's experts.
        received: On the host: from each rank to this rank's experts.
        received_on_device: The same.
    """

    sent: Tensor
    received: Tensor
    received_on_device: Tensor


class _Traffic(NamedTuple):
    """What the ranks of an EP group know of one layer's routing. But for `chunks`, it is the same on all.

    Args:
        chunks: This rank's counts for each chunk of the tokens.
        most_rows: The most that any rank receives in one chunk.
        can_save: Every rank has room to save all its rows for backward.
    """

    chunks: list[_Counts]
    most_rows: int
    can_save: bool

    @property
    def is_recomputed(self) -> bool:
        """Whether each chunk runs in a checkpoint, which saves only the rank's own tokens."""
        return len(self.chunks) > 1 or not self.can_save

    @property
    def num_saved_rows(self) -> int:
        """How many rows this rank's experts save for backward."""
        return 0 if self.is_recomputed else int(self.chunks[0].received.sum())


@dataclass(frozen=True)
class _Dispatch:
    """The `forward` of one layer's experts. Every rank of the EP group must call it together.

    Args:
        experts: The layer's.
        local_forward: Their own `forward`.
        ep: The ranks that share them.
        same_tokens: The ranks that call it with the same tokens. Each sends a share of those.
    """

    experts: Experts
    local_forward: ExpertsForward
    ep: Group
    same_tokens: Group

    @property
    def num_local_experts(self) -> int:
        return self.experts.num_experts // self.ep.size

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts."""
        if kwargs:
            args = signature(type(self.experts.base).forward).bind(self.experts.base, *args, **kwargs).args[1:]
        if self.same_tokens.size == 1:
            return self._run(*args)
        shares = [x.tensor_split(self.same_tokens.size) for x in args]
        out = self._run(*(of_ranks[self.same_tokens.rank] for of_ranks in shares))
        return torch.cat(self.same_tokens.all_gather_uneven(out, [len(share) for share in shares[0]]))

    def own_delta(self, all_experts_delta: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        """Return the part of an adapter's change, or of its factors, that belongs to this rank's experts."""
        delta = all_experts_delta(*args, **kwargs)
        if len(next(self.experts.base.parameters())) == self.experts.num_experts:  # it is being merged into all
            return delta
        own = slice(self.ep.rank * self.num_local_experts, (self.ep.rank + 1) * self.num_local_experts)
        if isinstance(delta, Tensor):
            return delta[own]
        left, right, scaling = delta
        return left[own], right[own], scaling

    def _run(self, x: Tensor, top_k_experts: Tensor, top_k_weights: Tensor) -> Tensor:
        """Run this rank's tokens, a chunk at a time."""
        context = _recomputable_context()

        def route() -> tuple[Tensor, _Traffic]:
            if context is None:
                return top_k_experts, self._exchange_counts(top_k_experts, num_chunks=1, room=None)
            return top_k_experts, self._plan_traffic(context, top_k_experts)

        # A recomputed router might break a tie otherwise. The ranks would then exchange other sizes than they expect.
        top_k_experts, traffic = keep_through_checkpoint(route, has_room=lambda _: True)
        if not traffic.is_recomputed:
            return self._run_chunk(traffic.chunks[0], x, top_k_experts, top_k_weights)
        assert context is not None
        tensors = (each.tensor_split(len(traffic.chunks)) for each in (x, top_k_experts, top_k_weights))
        chunks = zip(traffic.chunks, *tensors, strict=True)
        return torch.cat([checkpoint(context.bind(self._run_chunk), *chunk, use_reentrant=False) for chunk in chunks])

    def _plan_traffic(self, context: ShardContext, top_k_experts: Tensor) -> _Traffic:
        """Agree on the chunks and on whether they are recomputed, and charge the budget for the rows that are saved."""
        rows = context.budget.expert_rows
        num_sent = top_k_experts.numel()
        if rows.allowed_load is None or active_checkpoint() is not None:
            traffic = self._cut_into_chunks(context, top_k_experts, room=None)
        else:
            rows.credit += rows.allowed_load * num_sent
            traffic = self._cut_into_chunks(context, top_k_experts, room=round(rows.credit))
            rows.credit -= traffic.num_saved_rows
        rows.last_load = traffic.num_saved_rows / max(1, num_sent)
        return traffic

    def _cut_into_chunks(self, context: ShardContext, top_k_experts: Tensor, room: int | None) -> _Traffic:
        """Return the traffic of chunks in which no rank sends more than `mlp_chunk_tokens`, or is overloaded."""
        num_tokens, top_k = top_k_experts.shape
        most_tokens = context.once("most tokens for experts", lambda: max(1, *self.ep.all_gather_int(num_tokens)))
        chunk_tokens = min(most_tokens, context.config.mlp_chunk_tokens)
        max_rows = MAX_LOAD * top_k * chunk_tokens
        num_chunks = ceil_div(most_tokens, chunk_tokens)
        while True:
            traffic = self._exchange_counts(top_k_experts, num_chunks, room)
            if traffic.most_rows <= max_rows or num_chunks == most_tokens:
                return traffic
            num_chunks = min(most_tokens, ceil_div(num_chunks * traffic.most_rows, max_rows))

    def _exchange_counts(self, top_k_experts: Tensor, num_chunks: int, room: int | None) -> _Traffic:
        """Tell all ranks how often each chunk of the tokens has chosen each expert. The host waits for this.

        `room` is the number of rows that this rank may save for backward, if that is limited.
        """
        own = top_k_experts.new_zeros(num_chunks * self.experts.num_experts + 1, dtype=torch.long)
        for counts, chunk in zip(own[:-1].view(num_chunks, -1), top_k_experts.tensor_split(num_chunks), strict=True):
            choices = chunk.flatten().long()
            counts.scatter_add_(0, choices, torch.ones_like(choices))
        own[-1:].fill_(sys.maxsize if room is None else room)
        on_device = self.ep.all_gather(own)
        on_host = on_device.cpu()

        shape = (num_chunks, self.ep.size, self.num_local_experts)
        counts, counts_on_device = (x[:, :-1].unflatten(1, shape) for x in (on_host, on_device))  # by sender first
        rank = self.ep.rank
        chunks = [
            _Counts(counts[rank, chunk], counts[:, chunk, rank], counts_on_device[:, chunk, rank])
            for chunk in range(num_chunks)
        ]
        rows = counts.sum((0, 3))  # [chunks, receivers]
        return _Traffic(chunks, int(rows.max()), can_save=bool((rows.sum(0) <= on_host[:, -1]).all()))

    def _run_chunk(self, counts: _Counts, x: Tensor, top_k_experts: Tensor, top_k_weights: Tensor) -> Tensor:
        context = active_context()
        assignments = Assignments.of(top_k_experts, fuses=context is not None and context.fuses)
        route = Route.all_to_all(self.ep, counts.sent.sum(1).tolist(), counts.received.sum(1).tolist())
        arrived = route(assignments.select(x))
        weights = route(assignments.weights(top_k_weights))
        local_experts = torch.arange(self.num_local_experts, device=x.device).repeat(self.ep.size)
        experts = local_experts.repeat_interleave(counts.received_on_device.flatten(), output_size=len(arrived))
        return assignments.sum(route.adjoint(self._run_local_experts(arrived, experts, weights).to(x.dtype)))

    def _run_local_experts(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Run each token through its one expert, and scale it by its weight."""
        if len(x) == 0:  # the experts must run all the same, or this rank would miss the collectives of their backward
            return self._run_local_experts(F.pad(x, (0, 0, 0, 1)), F.pad(experts, (0, 1)), F.pad(weights, (0, 1)))[:0]
        with patched(self.experts.base, "num_experts", self.num_local_experts), _without_further_chunks():
            return self.local_forward(x, experts[:, None], weights[:, None])


def _recomputable_context() -> ShardContext | None:
    """Return the active context, except in a checkpoint of the model's own, whose recomputation would find none."""
    return None if in_unbound_checkpoint() else active_context()


def _without_further_chunks() -> AbstractContextManager[None]:
    """Return a context in which the fused experts take all rows at once. Those are one chunk of tokens already."""
    context = _recomputable_context()
    if context is None:
        return nullcontext()

    def unchunked() -> ShardContext:
        return replace(context, config=replace(context.config, mlp_chunk_tokens=sys.maxsize))

    return context.once("context of the local experts", unchunked).active(active_checkpoint())
