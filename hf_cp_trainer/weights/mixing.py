"""Sharded weights in a callback that was written for full ones, such as a moving average or a logger of norms."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from hf_cp_trainer.compat.fsdp import gather_dtensor
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.weights.usable import sharded_like

_TO_PYTHON_VALUE = (Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__int__)


class MixingShardedAndFull(TorchFunctionMode):
    """Makes a sharded tensor act as a full one, where torch would refuse an operation or silently give a partial value.

    In an operation on both kinds of tensor, the other arguments are sharded or gathered to match the first.
    """

    def __init__(self, world: Group) -> None:
        super().__init__()
        self.world = world
        self.all_ranks_are_here = False

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        first = args[0] if args else None
        if isinstance(first, DTensor):
            if func is Tensor.__getitem__:  # which may gather
                self._expect_all_ranks()
            elif func in _TO_PYTHON_VALUE and any(placement.is_partial() for placement in first.placements):
                return func(self._gather(first))
        if len(args) > 1:
            args = (first, *(self._match(first, other) for other in args[1:]))
        return func(*args, **kwargs or {})

    def _match(self, first: object, other: object) -> object:
        """Return `other` sharded if `first` is, and gathered if it is not. Lists, as `foreach` takes, go by pairs."""
        if isinstance(first, list | tuple) and isinstance(other, list | tuple):
            is_foreach = len(first) == len(other) and all(isinstance(x, Tensor) for x in other)
            return list(map(self._match, first, other)) if is_foreach else other
        if not (isinstance(first, Tensor) and isinstance(other, Tensor)):
            return other
        if first.ndim == 0 or first.shape != other.shape:
            return other
        if isinstance(first, DTensor) and not isinstance(other, DTensor):
            return sharded_like(first, other).to(first.device)
        if isinstance(other, DTensor) and not isinstance(first, DTensor):
            return self._gather(other)
        return other

    def _gather(self, x: Tensor) -> Tensor:
        self._expect_all_ranks()
        return gather_dtensor(x)

    def _expect_all_ranks(self) -> None:
        """Before the first collective, raise if only this rank runs the callback."""
        if not self.all_ranks_are_here:
            expect_all_for_weights(self.world, "the callback that reads the model's weights or gradients")
            self.all_ranks_are_here = True
