"""Arithmetic between a sharded weight and a whole copy of it, as in a callback that keeps a moving average."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from hf_cp_trainer.compat.fsdp import whole_tensor
from hf_cp_trainer.distributed.agreement import expect_all_for_weights
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.engine.fsdp.usable import sharded_like


class MixingShardedAndWhole(TorchFunctionMode):
    """Torch refuses an operation on both kinds. In this mode, the others take the kind of its first argument."""

    def __init__(self, world: Group) -> None:
        super().__init__()
        self.world, self.ranks_are_here = world, False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if len(args) > 1:
            args = (args[0], *(self._like(args[0], other) for other in args[1:]))
        return func(*args, **kwargs or {})

    def _like(self, first: Any, other: Any) -> Any:
        if isinstance(first, list | tuple) and isinstance(other, list | tuple) and len(first) == len(other):
            is_foreach = all(isinstance(x, Tensor) for x in other)
            return list(map(self._like, first, other)) if is_foreach else other
        if not (isinstance(first, Tensor) and isinstance(other, Tensor) and first.ndim and first.shape == other.shape):
            return other
        if isinstance(first, DTensor):
            return other if isinstance(other, DTensor) else sharded_like(first, other).to(first.device)
        if isinstance(other, DTensor) and not self.ranks_are_here:
            expect_all_for_weights(self.world, "the callback that copies the model's weights")
            self.ranks_are_here = True
        return whole_tensor(other)
