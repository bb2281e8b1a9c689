"""Sharding a model over the job's mesh. This is the one place that decides which rank owns each weight.

| Weights | Split over | Then sharded by FSDP2 over |
|---|---|---|
| A layer's experts, with `ep_size` | the EP group | the ranks that hold the same experts |
| Attention's and the MLPs' projections, with `tp_size` | the TP group | the ranks that hold the same heads |
| All others | | all ranks, or those of the split weights in their unit |

Every shard is a `DTensor` with the full weight's shape, so checkpoints and optimizers need to know none of this.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Shard

from hf_cp_trainer.compat.fsdp import fully_shard_wrapped, gather_as_plain_tensors, gather_dtensor, remove_fsdp
from hf_cp_trainer.compat.torch import share_gradient_hooks
from hf_cp_trainer.compat.transformers import remove_parallelism
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Axis, Mesh, Splits
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.parallel.experts import Experts, splittable_experts
from hf_cp_trainer.layers.parallel.sizes import check_splits
from hf_cp_trainer.layers.parallel.tensor import Place, splittable_blocks
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.weights.units import allowed_units
from hf_cp_trainer.weights.usable import reshard

MakeUnit = Callable[..., None]  # takes a list of modules, and the options of `fully_shard`


@contextmanager
def parallelized(parts: ModelParts, mesh: Mesh, in_fp32: bool, head_is_called: bool) -> Iterator[None]:
    """Wrap the code that calls `fully_shard`. Skip the units that a batch could hang, and split the others' weights.

    Args:
        parts: The model.
        mesh: The job's ranks.
        in_fp32: Keep the trainable weights in fp32.
        head_is_called: No loss reads the head's weight without calling the head.
    """
    if any(isinstance(module, FSDPModule) for module in parts.chain):
        raise UnsupportedError(
            "Other code has sharded a part of this model with FSDP2. Give the model unsharded, or shard its root too."
        )
    experts = splittable_experts(parts) if mesh.ep else []
    blocks = splittable_blocks(parts) if mesh.tp else []
    # A teacher need not have experts, for example.
    check_splits(
        parts, Splits(tp=mesh.splits.tp if blocks else 1, ep=mesh.splits.ep if experts else 1), mesh.world.size
    )
    allowed = allowed_units(parts, head_is_called) - {module for each in experts for module in each.module.modules()}
    tp_axes = {place: axis for block in blocks for place, axis in block.split_weights().items()}
    old_parameters = dict(parts.model.named_parameters())
    with fully_shard_wrapped(_Units(mesh, in_fp32, allowed, experts, tp_axes).make):
        yield
    for name, parameter in parts.model.named_parameters():
        share_gradient_hooks(old_parameters.get(name, parameter), parameter)
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            raise UnsupportedError(
                f"FSDP2 did not shard `{name}`, so each rank would have only a part of its gradient. Freeze it, or "
                "take it out of `ignored_modules`."
            )


def take_over(model: nn.Module) -> None:
    """Make an ordinary model of one that was sharded as it loaded. Its weights stay sharded until `parallelized`."""
    reshard(model)
    remove_fsdp(model)
    remove_parallelism(model)


@dataclass(frozen=True)
class _Units:
    """Makes FSDP2's units.

    Args:
        mesh: The job's ranks.
        in_fp32: Keep the trainable weights in fp32.
        allowed: The modules that may become units. The weights of any other join the enclosing unit.
        experts: Those that are split. Each layer's become a unit of their own.
        tp_axes: The axis along which tensor parallelism cuts each of its weights.
    """

    mesh: Mesh
    in_fp32: bool
    allowed: set[nn.Module]
    experts: list[Experts]
    tp_axes: dict[Place, int]

    def make(self, make_unit: MakeUnit, modules: list[nn.Module], **options: Any) -> None:
        """Make one unit of those of the modules that are allowed, after the units of their experts."""
        modules = [module for module in modules if module in self.allowed]
        inside = set(_outside_units(modules))
        for experts in self.experts:
            if experts.module in inside:
                axes = {(experts.base, name): 0 for name, _ in experts.base.named_parameters(recurse=False)}
                # The router's weights may be in fp32 on purpose.
                policy = replace(options.get("mp_policy", MixedPrecisionPolicy()), cast_forward_inputs=False)
                self._make_split(make_unit, [experts.module], self.mesh.ep, axes, options | {"mp_policy": policy})
        axes = {(module, name): axis for (module, name), axis in self.tp_axes.items() if module in inside}
        if modules:
            self._make_split(make_unit, modules, self.mesh.tp if axes else None, axes, options)

    def _make_split(
        self, make_unit: MakeUnit, modules: list[nn.Module], axis: Axis | None, axes: dict[Place, int], options: dict
    ) -> None:
        """Split some of the modules' weights along these axes, and make one unit of all their weights."""
        if axis is not None:
            options = options | {"mesh": axis.fsdp_mesh}
            for (module, name), dim in axes.items():
                setattr(module, name, self._first_ranks_part(getattr(module, name), axis, dim))
        split = {getattr(module, name) for module, name in axes}
        _gather_loaded_shards(modules, but_for=split)
        with self._first_ranks_values_loaded(modules):
            make_unit(modules, **options)
        if axis is not None:
            gather_as_plain_tensors(modules[0])

    def _first_ranks_part(self, weight: Tensor, axis: Axis, dim: int) -> nn.Parameter:
        """Return this rank's part of the first rank's weight. The device holds only two parts at a time."""
        world = self.mesh.world
        for rank, part in enumerate(_readable(weight, world).chunk(axis.group.size, dim)):
            received = world.broadcast(part.to(world.device, copy=True, memory_format=torch.contiguous_format))
            if rank == axis.group.rank:
                own_part = self._in_training_dtype(received, weight)
        return nn.Parameter(DTensor.from_local(own_part, axis.parts_mesh, [Shard(dim)]), weight.requires_grad)

    @contextmanager
    def _first_ranks_values_loaded(self, modules: list[nn.Module]) -> Iterator[None]:
        """Put the first rank's values of a unit on every rank's device, while the unit is made.

        Ranks draw new weights before the seed is set, and may have loaded the model on the meta device. Going unit by
        unit leaves a memory-mapped checkpoint untouched on the host, where the ranks share one copy of it.
        """
        world = self.mesh.world
        old_values = {}
        for x in _own_tensors(modules):
            if type(x) not in (nn.Parameter, Tensor):  # split or quantized
                continue
            value = world.broadcast(_readable(x, world).to(world.device, copy=True))
            if x.is_meta:
                _materialize(x)
            old_values[x] = x.data
            x.data = self._in_training_dtype(value, x)
        yield
        for replaced in old_values.keys() - {*_all_tensors(modules)}:  # an optimizer may still hold it
            replaced.data = old_values[replaced]

    def _in_training_dtype(self, value: Tensor, weight: Tensor) -> Tensor:
        return value.float() if self.in_fp32 and weight.requires_grad else value


def _outside_units(modules: list[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules and their descendants, but none that is in a unit already."""
    for module in modules:
        if not isinstance(module, FSDPModule):
            yield module
            yield from _outside_units(list(module.children()))


def _own_tensors(modules: list[nn.Module]) -> list[Tensor]:
    """Return the weights and buffers that a unit of these modules would have. A tied weight comes once."""
    inside = _outside_units(modules)
    return list(dict.fromkeys(x for each in inside for x in (*each.parameters(False), *each.buffers(False))))


def _all_tensors(modules: list[nn.Module]) -> list[Tensor]:
    return [x for module in modules for x in (*module.parameters(), *module.buffers())]


def _gather_loaded_shards(modules: list[nn.Module], but_for: set[Tensor]) -> None:
    """Replace the weights that were sharded as they loaded by full ones, for one unit."""
    loaded = [x for x in _own_tensors(modules) if isinstance(x, DTensor) and x not in but_for]
    full: dict[Tensor, Tensor] = {x: nn.Parameter(gather_dtensor(x.detach()), x.requires_grad) for x in loaded}
    for module in _outside_units(modules):
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, full.get(weight, weight))


def _readable(x: Tensor, world: Group) -> Tensor:
    """Return a tensor's values. One that was sharded as it loaded is gathered, and one on the meta device is zeros."""
    if isinstance(x, DTensor):
        return gather_dtensor(x.detach())
    if x.is_meta and world.rank == 0:
        raise UnsupportedError("The first rank's model is on the meta device. Load its weights there.")
    return _zeros_like(x) if x.is_meta else x.detach()


def _zeros_like(x: Tensor) -> Tensor:
    """Return zeros on the host that take no memory."""
    return torch.zeros((), dtype=x.dtype).expand(x.shape)


def _materialize(x: Tensor) -> None:
    """Turn a meta tensor into an ordinary one, in place."""
    zeros = nn.Parameter(_zeros_like(x), x.requires_grad) if isinstance(x, nn.Parameter) else _zeros_like(x)
    torch.utils.swap_tensors(x, zeros)
