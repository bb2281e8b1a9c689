"""What the layers need to know about one call of the decoder, and how they find it again when they are recomputed."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn

from .collectives import Group
from .config import ContextParallelConfig
from .documents import Documents
from .layout import Layout

T = TypeVar("T")


@dataclass(eq=False)
class Plan:
    layout: Layout
    documents: Documents
    cp: Group
    trade: Group  # the part of `cp` that trades tokens for attention heads
    ring: Group  # the part of `cp` that passes keys and values around
    config: ContextParallelConfig
    positions: Tensor | None = None  # those of the whole rows
    query_scale: Callable[[nn.Module, Tensor], Tensor | None] | None = None
    passed_keys: frozenset[str] = frozenset()  # the decoder's own keyword arguments, which reach attention unused
    padding_matters: bool = True  # whether anything reads the outputs at padding
    keep_bytes: int = 0  # what is left for attention outputs that outlive checkpointing
    gather_keys: bool = False  # the ring all-gathers keys and values, instead of passing them from rank to rank
    probing: bool = False  # attention and mixers act on each token alone
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something for the first layer that needs it, and share it with the others."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def gather(self, x: Tensor) -> Tensor:
        """`[rows, local, ...]` to `[rows, length, ...]`."""
        return self.layout.join(self.cp.all_gather(x))

    def bind(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return `function` for a checkpoint: it runs under this plan, now and when it is recomputed."""
        region = Region()

        def run(*args: Any, **kwargs: Any) -> T:
            try:
                with activate(self, region):
                    return function(*args, **kwargs)
            finally:
                region.replaying = True

        return run


@dataclass
class Region:
    """One checkpointed call, and what its first run left for the second."""

    replaying: bool = False
    kept: deque[Any] = field(default_factory=deque)


class Active:
    """The running call. Not thread-local, because autograd recomputes on threads of its own."""

    plan: Plan | None = None
    region: Region | None = None


@contextmanager
def activate(plan: Plan | None, region: Region | None = None) -> Iterator[None]:
    before = Active.plan, Active.region
    Active.plan, Active.region = plan, region
    try:
        yield
    finally:
        Active.plan, Active.region = before
