"""What the layers need to know about one call of the decoder, and how they find it."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import saving_hook
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.plan.shard_plan import ShardPlan

T = TypeVar("T")
P = ParamSpec("P")


@dataclass
class Budget:
    """The bytes that are left for outputs that are kept through activation checkpointing."""

    left: int = 0
    covers_mlps: bool = False  # after every attention's output, there is room for those of `normed_mlps`

    def spend(self, size: int) -> bool:
        """Take `size` bytes if they are left, and return whether they were."""
        fits = size <= self.left
        if fits:
            self.left -= size
        return fits


@dataclass(frozen=True, eq=False)
class ShardContext:
    """One call of the decoder as its layers see it: the plan, and how attention is to run.

    Args:
        plan: Where the tokens lie.
        ulysses: The part of the CP group that exchanges tokens for attention heads.
        ring: The part of the CP group that passes keys and values around.
        config: The user's options.
        positions: The `position_ids` of the whole batch.
        input_ids: Those of the whole batch, if the decoder is given any.
        query_scale: The family's factor on the queries, for a layer that scales them by their place.
        passed_keys: The decoder's own keyword arguments, which reach attention unused.
        padding_matters: Whether anything reads the outputs at padding tokens.
        gather_keys: The ring all-gathers keys and values, instead of passing them from rank to rank.
        probing: Attention and recurrent layers act on each token alone, for the probe.
        budget: For outputs that are kept through checkpointing.
        kernels: Collects which kernels each kind of layer has run.
    """

    plan: ShardPlan
    ulysses: Group
    ring: Group
    config: ContextParallelConfig
    positions: Tensor | None = None
    input_ids: Tensor | None = None
    query_scale: Callable[[nn.Module, Tensor], Tensor | None] | None = None
    passed_keys: frozenset[str] = frozenset()
    padding_matters: bool = True
    gather_keys: bool = False
    probing: bool = False
    budget: Budget = field(default_factory=Budget)
    kernels: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def cp(self) -> Group:
        return self.plan.cp

    @property
    def device(self) -> torch.device:
        return self.plan.cp.device

    @property
    def fuses(self) -> bool:
        """Whether small operations are compiled into fused kernels."""
        threshold = self.config.thresholds.fused_tokens
        return self.config.fuses(self.device.type, self.plan.layout.num_local_tokens, threshold)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something for the first layer that needs it, and share it with the others."""
        if key not in self._cache:
            self._cache[key] = make()
        value: T = self._cache[key]
        return value

    @contextmanager
    def active(self, checkpoint: "Checkpoint | None" = None) -> Iterator[None]:
        """Show this context to the layers that this thread runs."""
        token = _ACTIVE.set(_Active(self, checkpoint, saving_hook()))
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def bind(self, function: Callable[P, T]) -> Callable[P, T]:
        """Return `function` for a checkpoint: it runs in this context, now and on whichever thread recomputes it."""
        checkpoint = Checkpoint()

        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                with self.active(checkpoint):
                    return function(*args, **kwargs)
            finally:
                if checkpoint.is_recomputing:  # it may have stopped early
                    checkpoint.kept.clear()
                checkpoint.is_recomputing = True

        return run


@dataclass
class Checkpoint:
    """One checkpointed call of a layer, and what its first run has left for the recomputation."""

    is_recomputing: bool = False
    kept: deque[Any] = field(default_factory=deque)


class _Active(NamedTuple):
    context: ShardContext | None = None
    checkpoint: Checkpoint | None = None
    saving_hook: object = None


_NOTHING = _Active()
_ACTIVE: ContextVar[_Active] = ContextVar("shard", default=_NOTHING)


def active_context() -> ShardContext | None:
    """Return the context of the decoder that this thread is running, if that is sharded."""
    return _ACTIVE.get().context


def active_checkpoint() -> Checkpoint | None:
    return _ACTIVE.get().checkpoint


def context_for_fused_kernels() -> ShardContext | None:
    """Return the active context, or `None` where a layer must run the model's own code.

    That is under `torch.compile`, and inside a checkpoint that the model makes itself.
    Such a checkpoint's recomputation finds no context, and must save the same tensors as its first run.
    """
    if torch.compiler.is_compiling():
        return None
    active = _ACTIVE.get()
    return active.context if saving_hook() is active.saving_hook else None
