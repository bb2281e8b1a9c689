"""What the layers need to know about one call of the decoder, and how they find it again when they are recomputed."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import saving_hook, tensor_version, unseen_by_selective_checkpoint
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.sequence.documents import Documents
from hf_cp_trainer.sequence.pieces import Pieces
from hf_cp_trainer.sequence.zigzag import Zigzag

T = TypeVar("T")
FUSED_TOKENS = 2048  # a shard up to this length would not repay the compiler's time


@dataclass
class Budget:
    """The bytes that are left for outputs that outlive checkpointing."""

    left: int = 0
    covers_mlps: bool = False  # after every attention's output, there is room for those of `normed_mlps`

    def spend(self, size: int) -> bool:
        fits = size <= self.left
        if fits:
            self.left -= size
        return fits


@dataclass(frozen=True, eq=False)
class ShardContext:
    """One call of the decoder: which tokens this rank holds, where the documents lie, and which ranks hold the rest."""

    layout: Zigzag
    documents: Documents
    cp: Group
    ulysses: Group  # the part of `cp` that exchanges tokens for attention heads
    ring: Group  # the part of `cp` that passes keys and values around
    config: ContextParallelConfig
    positions: Tensor | None = None  # those of the whole rows
    query_scale: Callable[[nn.Module, Tensor], Tensor | None] | None = None
    passed_keys: frozenset[str] = frozenset()  # the decoder's own keyword arguments, which reach attention unused
    padding_matters: bool = True  # whether anything reads the outputs at padding
    gather_keys: bool = False  # the ring all-gathers keys and values, instead of passing them from rank to rank
    probing: bool = False  # attention and recurrent layers act on each token alone
    budget: Budget = field(default_factory=Budget)
    kernels: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # what each kind of layer ran
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def fuses(self) -> bool:
        """Whether small operations are compiled into fused kernels."""
        return self.cp.device.type == "cuda" and self.layout.rows * self.layout.local > FUSED_TOKENS

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something for the first layer that needs it, and share it with the others."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    @property
    def pieces(self) -> Pieces:
        return self.once("pieces", lambda: Pieces(self.layout, self.documents))

    def gather(self, x: Tensor) -> Tensor:
        """`[rows, local, ...]` to `[rows, length, ...]`."""
        return self.layout.unshard(self.cp.all_gather(x))

    @contextmanager
    def active(self, checkpoint: "Checkpoint | None" = None) -> Iterator[None]:
        """Show this context to the layers that this thread runs."""
        token = _ACTIVE.set(_Active(self, checkpoint, saving_hook()))
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def bind(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return `function` for a checkpoint: it runs in this context, now and on whichever thread recomputes it."""
        checkpoint = Checkpoint()

        def run(*args: Any, **kwargs: Any) -> T:
            try:
                with self.active(checkpoint):
                    return function(*args, **kwargs)
            finally:
                if checkpoint.recomputing:  # it may have stopped early
                    checkpoint.kept.clear()
                checkpoint.recomputing = True

        return run


@dataclass
class Checkpoint:
    """One checkpointed call, and what its first run left for the second."""

    recomputing: bool = False
    kept: deque[Any] = field(default_factory=deque)


class _Active(NamedTuple):
    context: ShardContext | None = None
    checkpoint: Checkpoint | None = None
    saving_hook: Callable[..., Any] | None = None


_NOTHING = _Active()
_ACTIVE: ContextVar[_Active] = ContextVar("shard", default=_NOTHING)


def active_context() -> ShardContext | None:
    return _ACTIVE.get().context


def context_for_fast_forms() -> ShardContext | None:
    """`None` where a layer must run its own code: for the compiler, and inside a checkpoint that the model makes.

    That checkpoint's recomputation finds no context, and must save what its first run did.
    """
    if torch.compiler.is_compiling():
        return None
    active = _ACTIVE.get()
    return active.context if saving_hook() is active.saving_hook else None


def is_in_checkpoint() -> bool:
    """Whether this code may run again, in a checkpoint of ours or of the model's."""
    return _ACTIVE.get().checkpoint is not None or saving_hook() is not None


def kept_through_checkpoint(compute: Callable[[], tuple[Tensor, T]], keeps: Callable[[int], bool]) -> tuple[Tensor, T]:
    """Return `compute()`, outside autograd. A recomputation reuses it, if `keeps` allowed the tensor's bytes."""
    checkpoint = _ACTIVE.get().checkpoint
    kept = checkpoint.kept.popleft() if checkpoint and checkpoint.recomputing and checkpoint.kept else None
    with unseen_by_selective_checkpoint():
        x, rest = kept[1] if kept and tensor_version(kept[1][0]) == kept[0] else compute()
    if checkpoint and not checkpoint.recomputing:
        checkpoint.kept.append((tensor_version(x), (x, rest)) if keeps(x.nbytes) else None)
    return x.detach(), rest  # not a view, so that the model may change it in place


def in_shard(before: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `replacement(context, original, ...)` in a sharded decoder, else `before`."""
    original = getattr(before, "original", before)  # another model of the step may have wrapped it already

    @torch.compiler.disable
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        context = active_context()
        return replacement(context, original, *args, **kwargs) if context else before(*args, **kwargs)

    wrapped.original = original  # type: ignore[attr-defined]
    return wrapped
