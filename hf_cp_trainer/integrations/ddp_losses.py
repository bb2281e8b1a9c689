"""Noticing a loss that was written for DDP.

There `num_items_in_batch` counts every process's tokens, so a loss multiplies by `num_processes` to undo DDP's mean.
Ours is the replicas' mean count (see `LossScale`), with which such a loss is too large. Inside a step `num_processes`
counts replicas, so this matters only if there are several.
"""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_cp_trainer.compat.torch import plain_tensor_functions, tree_leaves, tree_map_only
from hf_cp_trainer.errors import UnsupportedError


@dataclass
class DdpWatch:
    """Hands a loss its two numbers in a form that tells how it used them."""

    count_was_read: bool = False
    processes_scaled: bool = False

    def count(self, count: Tensor) -> Tensor:
        watched = count.as_subclass(_Count)
        watched.watch = self
        return watched

    def processes(self, count: int) -> int:
        watched = _Processes(count)
        watched.watch = self
        return watched

    def check(self) -> None:
        if self.count_was_read and self.processes_scaled:
            raise UnsupportedError(
                "The loss divides by `num_items_in_batch` and multiplies by `num_processes`, as under DDP. Here that "
                "count is already one replica's share, so the loss would be too large. Multiply only "
                "`if self.args.average_tokens_across_devices`, as `Trainer` does."
            )


def _plain(func: Any, args: tuple, kwargs: Any) -> Any:
    everything = tree_leaves((args, kwargs))
    is_of_loss = any(isinstance(x, _Count) or (isinstance(x, Tensor) and x.requires_grad) for x in everything)
    for x in everything:
        if isinstance(x, _Count):
            x.watch.count_was_read = True
        elif isinstance(x, _Processes) and is_of_loss and re.search("mul|div", func.__name__):
            x.watch.processes_scaled = True
    args, kwargs = tree_map_only(_Processes, int, (args, kwargs or {}))
    with plain_tensor_functions():
        return func(*args, **kwargs)


class _Count(Tensor):
    watch: DdpWatch

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return _plain(func, args, kwargs)


class _Processes(int):
    watch: DdpWatch

    def __floordiv__(self, other: int) -> int:  # by the tensor-parallel size
        return self.watch.processes(int(self) // other)

    def __truediv__(self, other: Any) -> Any:  # by the count's `item()`
        self.watch.processes_scaled = True
        return int(self) / other

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return _plain(func, args, kwargs)
