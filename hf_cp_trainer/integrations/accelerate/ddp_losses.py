"""Noticing a loss that was written for DDP.

There `num_items_in_batch` counts every process's tokens, so a loss multiplies by `num_processes` to undo DDP's mean.
Ours is the replicas' mean count (see `LossScale`), with which such a loss is too large.

A loss can meet two numbers of processes. Inside a step, `num_processes` counts replicas. One that was stored before the
step, or that comes from `torch.distributed`, counts ranks. Both are handed out as integers that notice their use.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import plain_tensor_functions, tree_leaves, tree_map_only
from hf_cp_trainer.errors import UnsupportedError


@dataclass
class DdpWatch:
    """What one call of a loss did with the numbers that it was given."""

    current: ClassVar["DdpWatch | None"] = None

    read_count: bool = False  # `num_items_in_batch`
    gathered: bool = False  # through Accelerate, and so over the replicas
    scaled_by_replicas: bool = False
    scaled_by_ranks: bool = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        world_size = dist.get_world_size
        with (
            patched(DdpWatch, "current", self),
            patched(dist, "get_world_size", lambda group=None: world_size(group) if group else Ranks(world_size())),
        ):
            yield

    def check(self, replicas: int, ranks: int) -> None:
        if self.scaled_by_ranks and ranks > replicas and (self.read_count or self.gathered):
            raise UnsupportedError(
                f"The loss is scaled by the number of ranks, {ranks}: by a `num_processes` or `world_size` that was "
                "stored before the step, or by `get_world_size()`. But the ranks of a CP group share one batch, and "
                "count as one process. Divide by `num_items_in_batch`, and multiply by nothing."
            )
        if self.read_count and replicas > 1 and (self.scaled_by_replicas or self.scaled_by_ranks):
            raise UnsupportedError(
                "The loss divides by `num_items_in_batch` and multiplies by `num_processes`, as under DDP. Here that "
                "count is already one replica's share, so the loss would be too large. Multiply only "
                "`if self.args.average_tokens_across_devices`, as `Trainer` does."
            )


def note(event: str) -> None:
    """Set a field of the current watch, if there is one."""
    if DdpWatch.current is not None:
        setattr(DdpWatch.current, event, True)


def _run_plain(func: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
    operands = tree_leaves((args, kwargs))
    is_of_loss = any(isinstance(x, Count) or (isinstance(x, Tensor) and x.requires_grad) for x in operands)
    for x in operands:
        if isinstance(x, Count):
            note("read_count")
        elif isinstance(x, _Processes) and is_of_loss and re.search("mul|div", func.__name__):
            note(x.event)
    args, kwargs = tree_map_only(_Processes, int, (args, kwargs or {}))
    with plain_tensor_functions():
        return func(*args, **kwargs)


class Count(Tensor):
    """`num_items_in_batch`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return _run_plain(func, args, kwargs)


class _Processes(int):
    event: ClassVar[str]

    def __floordiv__(self, other: Any) -> Any:  # by the tensor-parallel size
        return type(self)(int(self) // other) if other == 1 else int(self) // other

    def __truediv__(self, other: Any) -> Any:  # by the count's `item()`
        note(self.event)
        return int(self) / other

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return _run_plain(func, args, kwargs)


class Replicas(_Processes):
    """The number of processes inside a step."""

    event = "scaled_by_replicas"

    def __floordiv__(self, other: Any) -> Any:
        return Replicas(int(self) // other) if isinstance(other, int) else int(self) // other


class Ranks(_Processes):
    """The number of processes outside a step. Divided by the size of a CP group, it is an ordinary number."""

    event = "scaled_by_ranks"
