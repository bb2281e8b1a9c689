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
from hf_cp_trainer.compat.triton import has_triton
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.plan.shard_plan import ShardPlan

T = TypeVar("T")
P = ParamSpec("P")


@dataclass
class ExpertRows:
    """Under expert parallelism, how many rows this rank's experts may save for backward. A row is one assignment.

    Args:
        allowed_load: In layers that skip their checkpoint, the rows that they may save for each row that this rank
            sends. `None` if no layer does.
        credit: What such layers have left of that so far.
        last_load: The rows that the last layer's experts have saved, for each row that this rank sent.
    """

    allowed_load: float | None = None
    credit: float = 0
    last_load: float | None = None


@dataclass
class Budget:
    """The memory for results that are kept until backward, and so not recomputed.

    Args:
        left: The bytes for outputs that are kept through activation checkpointing, and have not been spent yet.
        covers_mlps: There is room for every attention output, and also for the outputs of `normed_mlps`.
        expert_rows: The room for what other ranks send to this rank's experts.
        has_small_chunks: Memory is so short that dense MLPs run in smaller chunks, unless those communicate.
    """

    left: int = 0
    covers_mlps: bool = False
    expert_rows: ExpertRows = field(default_factory=ExpertRows)
    has_small_chunks: bool = False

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
        plan: Which rank holds each token, and which document it belongs to.
        ulysses: The part of the CP group that exchanges tokens for attention heads.
        ring: The part of the CP group that passes keys and values around.
        config: The user's options.
        positions: The `position_ids` of the full batch, before sharding.
        input_ids: The `input_ids` of the full batch, if the decoder is given any.
        query_scale: The family's factor on the queries, for a layer that scales them by their position.
        passed_keys: The names of the decoder's own keyword arguments. Models pass them on to attention, unused.
        padding_matters: Whether anything reads the outputs at padding tokens.
        gather_keys: The ring all-gathers keys and values, instead of passing them from rank to rank.
        probing: Attention and recurrent layers act on each token alone, for the probe.
        probed_masks: Collects the masks that attention is given during the probe.
        budget: The memory for outputs that are kept through checkpointing.
        kernels: Collects the names of the kernels that each kind of layer has run.
        in_tp_blocks: With sequence parallelism, the context of attention, which has the tokens of its whole TP group.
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
    probed_masks: list[object] = field(default_factory=list)
    budget: Budget = field(default_factory=Budget)
    kernels: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    in_tp_blocks: "ShardContext | None" = None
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

    @property
    def runs_triton(self) -> bool:
        """Whether our own Triton kernels run, where one exists for a fused layer."""
        return self.fuses and self.device.type == "cuda" and has_triton()

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, cached under `key`. The first layer that needs it computes it for all the others."""
        if key not in self._cache:
            self._cache[key] = make()
        value: T = self._cache[key]
        return value

    @contextmanager
    def active(self, checkpoint: "Checkpoint | None" = None) -> Iterator[None]:
        """Make this the context that `active_context` returns on this thread."""
        token = _ACTIVE.set(_Active(self, checkpoint, saving_hook()))
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def bind(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wrap a function that will be checkpointed, so that it runs in this context on whichever thread calls it."""
        checkpoint = Checkpoint()

        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                with self.active(checkpoint):
                    return function(*args, **kwargs)
            finally:
                if checkpoint.is_recomputing:  # it may have stopped before it took all that was kept
                    checkpoint.kept.clear()
                checkpoint.is_recomputing = True

        return run


class KeptResult(NamedTuple):
    """A result that a checkpoint's first run leaves for the recomputation."""

    version: int  # of the tensor, to notice if the model changes it in place
    result: tuple[Tensor, Any] | None  # `None` if there was no room for it


@dataclass
class Checkpoint:
    """One checkpointed call of a layer.

    Args:
        is_recomputing: The first run has ended.
        kept: What the first run has left for the recomputation, in the order in which it was computed.
    """

    is_recomputing: bool = False
    kept: deque[KeptResult] = field(default_factory=deque)


class _Active(NamedTuple):
    """What a thread is running."""

    context: ShardContext | None = None
    checkpoint: Checkpoint | None = None
    saving_hook: object = None  # autograd's hook for saved tensors when the context became active


_NOTHING = _Active()
_ACTIVE: ContextVar[_Active] = ContextVar("shard", default=_NOTHING)


def active_context() -> ShardContext | None:
    """Return the context of the decoder that this thread is running, if that is sharded."""
    return _ACTIVE.get().context


def active_checkpoint() -> Checkpoint | None:
    """Return the checkpoint that this thread is running, if its function was wrapped by `ShardContext.bind`."""
    return _ACTIVE.get().checkpoint


def in_unbound_checkpoint() -> bool:
    """Whether the model has opened a checkpoint of its own. The recomputation of that will find no context."""
    return saving_hook() is not _ACTIVE.get().saving_hook
