"""Edits of a sharded weight that torch would lose, such as `weight.data[5].copy_(weight.data[6])`.

A view that cuts the sharded axis of a `DTensor` is really a gathered copy, so torch silently loses a change to it.
Here such a view remembers how it was taken. An operator that changes it runs on the gathered weight instead, of which
each rank then keeps its shard. That is a collective, so every rank must make the edit.

All of this happens at the level of ATen operators, whose schemas say what is a view and what is changed in place.
So it does not matter how a script spells the edit.

Torch also loses an assignment to `.data`, which is handled here too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from hf_cp_trainer.compat.dtensor import (
    Operator,
    as_base_class,
    call_stock,
    intercept,
    intercept_data_assignment,
    is_composite,
    view_and_inplace_operators,
)
from hf_cp_trainer.compat.fsdp import gather_dtensor, local_part, move_to_new_storage
from hf_cp_trainer.compat.torch import (
    TorchDispatchMode,
    plain_tensor_functions,
    tree_leaves,
    tree_map_only,
    written_arguments,
)
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.weights.usable import sharded_like

# These work on the local shard or raise, and run in every step. So do the operators that have one of the tags.
STOCK_OPERATORS = {"alias", "detach", "expand", "permute", "t", "transpose", "unsqueeze", "view", "zero_"}
STOCK_TAGS = {torch.Tag.pointwise, torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}

_WORLDS: dict[DeviceMesh, Group] = {}  # for each mesh that holds weights of a prepared model, all ranks of the job


@contextmanager
def edits_kept(model: nn.Module, world: Group) -> Iterator[None]:
    """Make edits work on the model's weights, on their gradients, and on any other tensor of their meshes.

    This is not undone, because other models may use the same meshes.
    """
    _WORLDS.update({weight.device_mesh: world for weight in model.parameters() if isinstance(weight, DTensor)})
    _patch_dtensor()
    yield


@cache
def _patch_dtensor() -> None:
    for operator in view_and_inplace_operators():
        if operator.overloadpacket.__name__ not in STOCK_OPERATORS and STOCK_TAGS.isdisjoint(operator.tags):
            intercept(operator, _dispatch)
    intercept(torch.ops.aten.index.Tensor, _dispatch)  # `weight[ids] *= 2` first reads with an ordinary index tensor
    intercept_data_assignment(_assign_data)


@dataclass(frozen=True)
class _Origin:
    """Where a tensor's values are stored.

    Args:
        base: The sharded tensor that owns them.
        take: Returns the tensor's view of `base`, given `base` gathered.
    """

    base: DTensor
    take: Callable[[Tensor], Tensor] = lambda full: full

    def gather(self) -> Tensor:
        """Return the tensor's current values, in full."""
        return self.take(_gather_values(self.base))

    def after_view(self, operator: Operator, args: tuple, kwargs: dict[str, Any], index: int) -> "_Origin":
        """Return the origin of result number `index` of `operator(tensor, *args, **kwargs)`."""

        def take(full: Tensor) -> Tensor:
            return tree_leaves(operator(self.take(full), *args, **kwargs))[index]

        return _Origin(self.base, take)


class _GatheredView(DTensor):
    """A view of a sharded tensor that holds a copy of its values, from when it was taken or last edited."""

    __slots__ = ()
    origin: _Origin

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., object], types: tuple, args: tuple = (), kwargs: Any = None
    ) -> object:
        with plain_tensor_functions(), _ViewDispatch():
            return func(*args, **kwargs or {})


class _ViewDispatch(TorchDispatchMode):
    """Gets every operator on a `_GatheredView`. Torch 2.11 would not call such a subclass's `__torch_dispatch__`."""

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if not any(isinstance(x, _GatheredView) for x in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if is_composite(func):  # which arrives here only in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise UnsupportedError(f"`{func}` cannot reshape a slice of a sharded weight in place. Use a view of it.")
        return _dispatch(func, args, kwargs)


def _gather_values(x: DTensor) -> Tensor:
    """Gather outside autograd. While an operator is dispatched, torch 2.11 cannot gather what requires a gradient."""
    return gather_dtensor(as_base_class(x))


def _origin_of(x: DTensor) -> _Origin:
    return x.origin if isinstance(x, _GatheredView) else _Origin(x)


def _is_editable(x: object) -> bool:
    """Whether it is a tensor on a prepared model's mesh, with an ordinary shard: neither quantized nor traced."""
    return isinstance(x, DTensor) and type(local_part(x)) is Tensor and x.device_mesh in _WORLDS


def _dispatch(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> object:
    """Run an ATen operator on arguments among which is a `DTensor`."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not any(map(_is_editable, tensors)):
        return _run_on_shards(operator, args, kwargs)
    if is_composite(operator):  # such as `narrow`, which arrives here only in inference mode
        return operator.decompose(*args, **kwargs)
    if operator.is_view:
        return _take_view(operator, args, kwargs)
    edits_view = any(isinstance(x, _GatheredView) for x in written_arguments(operator, args, kwargs))
    has_full_operand = any(x.ndim > 0 and not isinstance(x, DTensor) for x in tensors)
    if not (edits_view or has_full_operand):
        with suppress(RuntimeError):  # `DTensor` has no rule for this operator and these placements
            return _run_on_shards(operator, args, kwargs)
    return _run_gathered(operator, args, kwargs)


def _run_on_shards(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> object:
    args, kwargs = tree_map_only(_GatheredView, as_base_class, (args, kwargs))
    return call_stock(operator, args, kwargs)


def _take_view(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> object:
    """Run a view operator. Each result that does not share the base's shard becomes a `_GatheredView`."""
    source = args[0]
    other_args = args[1:]
    result = None
    if not isinstance(source, _GatheredView):  # whose uneven shards could make a reshape fail on one rank alone
        with suppress(RuntimeError):  # some views, such as `unbind`, refuse to cut the sharded axis
            result = _run_on_shards(operator, args, kwargs)
    if result is None:
        views = operator(_gather_values(source), *other_args, **kwargs)
        result = tree_map_only(Tensor, lambda view: _replicated(view, source.device_mesh), views)
    origin = _origin_of(source)
    for index, view in enumerate(tree_leaves(result)):
        if local_part(view).untyped_storage() is not local_part(origin.base).untyped_storage():
            view.__class__ = _GatheredView
            view.origin = origin.after_view(operator, other_args, kwargs, index)
    return result


@torch.no_grad()
def _run_gathered(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> object:
    """Run an operator on its gathered arguments, and write what it changed back to the shards."""
    sharded = [x for x in tree_leaves((args, kwargs)) if isinstance(x, DTensor)]
    mesh = next(filter(_is_editable, sharded)).device_mesh
    world = _WORLDS[mesh]
    expect_all_for_weights(world, "the code that edits a weight or a gradient")

    gathered = {x: _origin_of(x).gather() for x in sharded}
    full_args, full_kwargs = tree_map_only(DTensor, gathered.__getitem__, (args, kwargs))
    result = operator(*full_args, **full_kwargs)

    written = written_arguments(operator, args, kwargs)
    for x in written:
        if isinstance(x, DTensor):
            _write_back(x, world.broadcast(gathered[x]))  # the ranks may have drawn different random numbers
    if result is None or not written:
        return tree_map_only(Tensor, lambda x: _replicated(x, mesh), result)
    return written[0] if len(written) == 1 else tuple(written)


def _write_back(x: DTensor, values: Tensor) -> None:
    """Store the full tensor `values` in `x`, and in the sharded tensor of which it may be a view."""
    _keep_shard(x, values)
    if isinstance(x, _GatheredView):
        full_base = _gather_values(x.origin.base)
        x.origin.take(full_base).copy_(values)
        _keep_shard(x.origin.base, full_base)


def _replicated(x: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, shape=x.shape, stride=x.stride())


def _keep_shard(x: DTensor, full: Tensor) -> None:
    """Copy this rank's part of `full` into `x`."""
    local_part(x).copy_(local_part(sharded_like(x, full)))


def _assign_data(x: DTensor, value: Tensor) -> bool:
    """Do `x.data = value`, if `x` is on a prepared model's mesh. Return whether it is.

    The values are copied into new storage. As with an ordinary tensor, an earlier `backup = x.data` keeps the old ones.
    """
    if not _is_editable(x):
        return False
    if isinstance(x, _GatheredView):
        raise UnsupportedError("Assigning `.data` of a slice does not change the weight. Use `weight.data[i] = value`.")
    if x.shape != value.shape or x.dtype != value.dtype:
        raise UnsupportedError(
            f"A sharded tensor of {x.dtype} and shape {tuple(x.shape)} cannot take `.data` of {value.dtype} and shape "
            f"{tuple(value.shape)}. Save the model and load it again first."
        )
    if isinstance(value, DTensor) and local_part(value).is_set_to(local_part(x)):  # as after `x.data += 1`
        return True
    move_to_new_storage(x)
    with torch.no_grad():
        x.data.copy_(sharded_like(x, value))
    return True
