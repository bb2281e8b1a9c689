"""Expert parallelism: each rank of an EP group holds some of a layer's experts, and tokens travel to theirs.

A rank runs the model's own experts module on what has arrived, as if each assignment were a token with one expert.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
from hf_cp_trainer.layers.context import ShardContext, active_context, in_unbound_checkpoint
from hf_cp_trainer.layers.fast.experts import stacked_experts
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.route import Route
from hf_cp_trainer.tensors import ceil_div

ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes tokens, their top-k experts and those weights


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
        arguments = signature(type(self.experts.base).forward).bind(self.experts.base, *args, **kwargs).args[1:]
        shares = [x.tensor_split(self.same_tokens.size) for x in arguments]
        out = self._run(*(of_ranks[self.same_tokens.rank] for of_ranks in shares))
        if self.same_tokens.size == 1:
            return out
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
        context = active_context()
        num_chunks = self._count_chunks(context, len(x))

        def route() -> tuple[Tensor, list[_Counts]]:
            return top_k_experts, self._exchange_counts(top_k_experts.tensor_split(num_chunks))

        # A recomputed router might break a tie otherwise. The ranks would then exchange other sizes than they expect.
        top_k_experts, counts = keep_through_checkpoint(route, has_room=lambda _: True)
        if num_chunks == 1:
            return self._run_chunk(counts[0], x, top_k_experts, top_k_weights)
        assert context is not None
        chunks = zip(
            counts, *(each.tensor_split(num_chunks) for each in (x, top_k_experts, top_k_weights)), strict=True
        )
        return torch.cat([checkpoint(context.bind(self._run_chunk), *chunk, use_reentrant=False) for chunk in chunks])

    def _count_chunks(self, context: ShardContext | None, num_tokens: int) -> int:
        """Return the number of chunks that the rank with the most tokens needs."""
        if context is None or in_unbound_checkpoint():  # the recomputation of that would find no context
            return 1
        needed = max(1, ceil_div(num_tokens, context.config.mlp_chunk_tokens))
        return context.once("chunks of experts", lambda: max(self.ep.all_gather_int(needed)))

    def _exchange_counts(self, chunks: tuple[Tensor, ...]) -> list[_Counts]:
        """Tell each rank what it will get of each chunk of the router's choices. The host waits for this."""
        num_experts = self.experts.num_experts
        sent = chunks[0].new_zeros(len(chunks), num_experts, dtype=torch.long)
        for counts, chunk in zip(sent, chunks, strict=True):
            choices = chunk.flatten().long()
            counts.scatter_add_(0, choices, torch.ones_like(choices))
        sent = sent.view(len(chunks), self.ep.size, -1).transpose(0, 1)
        received = self.ep.all_to_all_async(sent)()
        sent_on_host, received_on_host = torch.stack([sent, received]).cpu()
        return [_Counts(sent_on_host[:, i], received_on_host[:, i], received[:, i]) for i in range(len(chunks))]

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
        with patched(self.experts.base, "num_experts", self.num_local_experts):
            return self.local_forward(x, experts[:, None], weights[:, None])
