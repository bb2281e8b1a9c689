"""Sharded weights in a callback that was written for whole ones: moving averages and norms."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from hf_cp_trainer.compat.fsdp import whole_tensor
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.weights.usable import sharded_like

_TO_NUMBER = (Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__int__)


class MixingShardedAndWhole(TorchFunctionMode):
    """Makes a sharded tensor act as a whole one, where torch would refuse an operation or silently do another.

    In an operation on both kinds, the others take the kind of the first argument.
    """

    def __init__(self, world: Group) -> None:
        super().__init__()
        self.world, self.ranks_are_here = world, False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if isinstance(first, DTensor):
            if func is Tensor.__getitem__:  # which gathers
                self._expect_all()
            elif func in _TO_NUMBER and any(placement.is_partial() for placement in first.placements):
                return func(self._whole(first))
        if len(args) > 1:
            args = (first, *(self._like(first, other) for other in args[1:]))
        return func(*args, **kwargs or {})

    def _like(self, first: Any, other: Any) -> Any:
        if isinstance(first, list | tuple) and isinstance(other, list | tuple) and len(first) == len(other):
            is_foreach = all(isinstance(x, Tensor) for x in other)
            return list(map(self._like, first, other)) if is_foreach else other
        if not (isinstance(first, Tensor) and isinstance(other, Tensor) and first.ndim and first.shape == other.shape):
            return other
        if isinstance(first, DTensor):
            return other if isinstance(other, DTensor) else sharded_like(first, other).to(first.device)
        return self._whole(other) if isinstance(other, DTensor) else other

    def _whole(self, x: Tensor) -> Tensor:
        self._expect_all()
        return whole_tensor(x)

    def _expect_all(self) -> None:
        if not self.ranks_are_here:
            expect_all_for_weights(self.world, "the callback that reads the model's weights or gradients")
            self.ranks_are_here = True
