"""Refusing a loss that was written for DDP.

Under DDP a loss divides by the tokens of all processes, and multiplies by `num_processes` to undo the gradients' mean.
That factor is wrong here in three cases:

- `num_items_in_batch` is already the replicas' mean count (see `LossScale`), so it needs no factor.
- Accelerate's `gather` and `reduce` count each CP group once, so such a count needs the replicas, not the ranks.
- `torch.distributed.all_reduce` counts every rank, so such a count needs the ranks, not the replicas.

No value tells such a factor from a correct one: a loss on two ranks may well have a weight of 2. Only its origin does.
So the number of processes is handed out *marked*, and products and quotients of a marked value are marked too.
If one scales a tensor that requires gradients, a hook on that tensor decides during the backward pass.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import plain_tensor_functions, tree_leaves, tree_map
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.errors import UnsupportedError

# The tensor functions, besides products and quotients, whose result keeps the mark of their first argument.
CONVERSIONS = {"item", "to", "float", "double", "detach", "clone", "clamp", "clamp_min"}


@dataclass
class LossWatch:
    """Marks the numbers that a loss is given, and refuses a loss that scales itself wrongly with them.

    Args:
        mesh: The job's ranks.
        in_step: Whether a watched step is open. Outside one, marks do not spread, as to a learning rate.
        read_token_count: Whether the open step has read `num_items_in_batch`.
        gathered_count: Whether Accelerate has gathered or reduced a count since the last batch was drawn.
        summed_count_over_ranks: Whether the open step has summed a count with `torch.distributed.all_reduce`.
    """

    mesh: Mesh
    in_step: bool = False
    read_token_count: bool = False
    gathered_count: bool = False
    summed_count_over_ranks: bool = False

    def mark_processes(self, count: float) -> Any:
        """Return a marked number that equals this count of processes."""
        return _marked(_unmarked(count), _Mark(self, factor=float(count)))

    def mark_token_count(self, count: Tensor) -> Tensor:
        """Return `num_items_in_batch` as a tensor that notices when it is read."""
        return _marked(count, _Mark(self, factor=1, is_token_count=True))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Watch one micro-batch's forward and backward pass."""
        stock_world_size = dist.get_world_size
        stock_all_reduce = dist.all_reduce

        def get_world_size(group: dist.ProcessGroup | None = None) -> int:
            size = stock_world_size(group)
            return self.mark_processes(size) if group is None else size

        def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
            if group is None and op == dist.ReduceOp.SUM and is_count(tensor):
                self.summed_count_over_ranks = True
            return stock_all_reduce(tensor, op, group, async_op)

        self.read_token_count = False
        self.summed_count_over_ranks = False
        with (
            patched(self, "in_step", True),
            patched(dist, "get_world_size", get_world_size),
            patched(dist, "all_reduce", all_reduce),
        ):
            yield

    def check(self, factor: float, grad: Tensor) -> None:
        """Raise if a loss must not be multiplied by `factor` processes. This is a gradient hook."""
        if factor > self.mesh.replicas.size and (self.read_token_count or self.gathered_count):
            raise UnsupportedError(
                f"The loss is scaled by the number of ranks, {self.mesh.world.size}: by a `num_processes` or "
                "`world_size` that was read outside the step, or by `get_world_size()`. But the ranks of a CP group "
                "share one batch, and count as one process. Divide by `num_items_in_batch`, and multiply by nothing. "
                "If you gather the count yourself, multiply by `accelerator.parallelism_config.data_parallel_size`."
            )
        has_only_ranks_count = self.summed_count_over_ranks and not (self.read_token_count or self.gathered_count)
        if has_only_ranks_count and factor < self.mesh.world.size:
            raise UnsupportedError(
                "The loss divides by a count from `torch.distributed.all_reduce`, which has each batch once for each "
                "rank of its CP group, and multiplies by `num_processes`, which counts that group once. Take the "
                "count with `accelerator.reduce`, or divide by `num_items_in_batch` and multiply by nothing."
            )
        if self.read_token_count and factor > 1:
            raise UnsupportedError(
                "The loss divides by `num_items_in_batch` and multiplies by `num_processes`, as under DDP. Here that "
                "count is already one replica's share, so the loss would be too large. Multiply only "
                "`if self.args.average_tokens_across_devices`, as `Trainer` does."
            )


def is_count(x: Tensor) -> bool:
    """Whether a tensor holds one whole number, as a count of tokens does."""
    if x.numel() != 1 or x.requires_grad:
        return False
    if x.is_floating_point():
        return x.dtype in (torch.float32, torch.float64) and float(x).is_integer()
    return x.dtype != torch.bool


@dataclass(frozen=True)
class _Mark:
    """What a marked value is made of.

    Args:
        watch: The watch that handed it out.
        factor: The part of the value that is a number of processes: 8 for `8 / tokens`, and 1/8 for `tokens / 8`.
        is_token_count: Whether it is `num_items_in_batch` itself.
    """

    watch: LossWatch
    factor: float
    is_token_count: bool = False


class _Marked:
    """A value whose use in torch functions is followed."""

    mark: _Mark

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})


class _MarkedTensor(_Marked, Tensor):  # type: ignore[misc]
    pass


class _MarkedNumber(_Marked):
    """A Python number whose products and quotients are followed too."""

    def __mul__(self, other: Any) -> Any:
        return _call(operator.mul, (self, other), {})

    def __rmul__(self, other: Any) -> Any:
        return _call(operator.mul, (other, self), {})

    def __truediv__(self, other: Any) -> Any:
        return self._divide(operator.truediv, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _call(operator.truediv, (other, self), {})

    def __floordiv__(self, other: Any) -> Any:
        return self._divide(operator.floordiv, other)

    def _divide(self, divide: Callable[[Any, Any], Any], divisor: Any) -> Any:
        """Divide. A number of processes over the size of a CP or tensor-parallel group is a number of processes."""
        watch = self.mark.watch
        group_sizes = (1, watch.mesh.cp.size, watch.mesh.splits.tp, watch.mesh.peers.size)
        if self == self.mark.factor and type(divisor) is int and divisor in group_sizes:
            return watch.mark_processes(divide(_unmarked(self), divisor))
        return _call(divide, (self, divisor), {})

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple]:
        """Pickle and copy it as an ordinary number."""
        number = _unmarked(self)
        return type(number), (number,)


class _MarkedInt(_MarkedNumber, int):  # type: ignore[misc]
    pass


class _MarkedFloat(_MarkedNumber, float):  # type: ignore[misc]
    pass


def _marked(value: Any, mark: _Mark) -> Any:
    """Return a number or a one-element tensor with a mark, and any other value as it is."""
    marked: _Marked
    if type(value) is int:
        marked = _MarkedInt(value)
    elif type(value) is float:
        marked = _MarkedFloat(value)
    elif type(value) is Tensor and value.numel() == 1:
        marked = value.as_subclass(_MarkedTensor)
    else:
        return value
    marked.mark = mark
    return marked


def _unmarked(value: Any) -> Any:
    if isinstance(value, _MarkedInt):
        return int(value)
    if isinstance(value, _MarkedFloat):
        return float(value)
    if isinstance(value, _MarkedTensor):
        with plain_tensor_functions():
            return value.as_subclass(Tensor)
    return value


def _call(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call a function on arguments of which some are marked, and pass the mark on to its result."""
    marks = [x.mark for x in tree_leaves((args, kwargs)) if isinstance(x, _Marked)]
    watch = marks[0].watch
    if any(mark.is_token_count for mark in marks):
        watch.read_token_count = True
    plain_args, plain_kwargs = tree_map(_unmarked, (args, kwargs))
    result = function(*plain_args, **plain_kwargs)

    factor = _factor_of_result(function.__name__, args)
    if factor is None:
        return result
    if type(result) is Tensor and result.requires_grad:
        if factor > 1 or (factor == 1 and watch.summed_count_over_ranks):  # one replica is a factor too
            result.register_hook(partial(watch.check, factor))
        return result
    return _marked(result, _Mark(watch, factor)) if watch.in_step else result


def _factor_of_result(function_name: str, args: tuple) -> float | None:
    """Return the `_Mark.factor` of a function's result, or `None` if the result is not followed."""
    factors = [x.mark.factor if isinstance(x, _Marked) else 1.0 for x in args[:2]]
    if "mul" in function_name:
        return math.prod(factors)
    if "div" in function_name and len(factors) == 2:
        is_reflected = function_name.startswith("__r")  # as `__rtruediv__` is
        dividend, divisor = reversed(factors) if is_reflected else factors
        return dividend / divisor
    if function_name in CONVERSIONS and factors:
        return factors[0]
    return None
