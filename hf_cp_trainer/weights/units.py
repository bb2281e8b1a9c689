"""Preparing a model for FSDP2 so that no batch can make the ranks disagree about collectives.

FSDP2 gathers a unit's weights over all ranks when the unit is called, and reduces whichever gradients exist. A tower
that only some replicas call would hang it. So towers belong to the root unit, which every rank enters exactly once, and
the ranks agree on which of the root's parameters have gradients.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hf_cp_trainer.compat.fsdp import fsdp_pre_forward_wrapped, in_fsdp_forward, is_fsdp_code, only_fsdp_units
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import (
    call_with_hooks,
    forward_hooks,
    hooks_filtered,
    share_gradient_hooks,
    tree_map_only,
)
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.halo import halo_sizes
from hf_cp_trainer.layers.sparse import indexers
from hf_cp_trainer.media.merge_hook import has_merge_hook
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.weights.usable import is_sharded_by_us


@contextmanager
def safe_units(parts: ModelParts, world: Group, in_fp32: bool, head_is_called: bool) -> Iterator[None]:
    """Wrap the code that calls `fully_shard`.

    Args:
        parts: The model.
        world: All ranks.
        in_fp32: Keep the trainable weights in fp32.
        head_is_called: No loss reads the head's weight without calling the head.
    """
    if any(isinstance(module, FSDPModule) for module in parts.chain):
        raise UnsupportedError(
            "Other code has sharded a part of this model with FSDP2. Give the model unsharded, or shard its root too."
        )
    ends = {parts.head if head_is_called else None, None if parts.towers() else parts.embedding}
    if parts.custom or any(map(has_merge_hook, parts.chain)):  # might read their weights
        ends = set()
    shared, inner = _sharing_weights(parts.model), _called_by_piece(parts)

    def allowed(module: nn.Module) -> bool:
        if module is parts.model:
            return True
        in_layers = module is not parts.layers and module in parts.layers.modules() and module not in inner
        return (in_layers or module in ends) and shared.isdisjoint(module.modules())

    before = dict(parts.model.named_parameters())
    with only_fsdp_units(allowed, around=partial(_with_first_ranks_values, world, in_fp32)):
        yield
    for name, parameter in parts.model.named_parameters():
        share_gradient_hooks(before.get(name, parameter), parameter)
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            raise UnsupportedError(
                f"FSDP2 did not shard `{name}`, so each rank would have only a part of its gradient. Freeze it, or "
                "take it out of `ignored_modules`."
            )


@contextmanager
def _with_first_ranks_values(world: Group, in_fp32: bool, unit: nn.Module) -> Iterator[None]:
    """Put the first rank's values of a unit on every rank's device, while the unit is sharded.

    Ranks draw new weights before the seed is set, and may have loaded the model on the meta device. Going unit by unit
    leaves a memory-mapped checkpoint untouched on the host, where the ranks share one copy of it.
    """
    before = {}
    for x in (*unit.parameters(), *unit.buffers()):
        if type(x) not in (nn.Parameter, Tensor):  # sharded or quantized
            continue
        if x.is_meta:
            _materialize(x, world)
        before[x] = x.data
        value = world.broadcast(x.detach().to(world.device, copy=True))
        x.data = value.float() if in_fp32 and x.requires_grad else value
    yield
    for replaced in before.keys() - {*unit.parameters(), *unit.buffers()}:  # an optimizer may still name it
        replaced.data = before[replaced]


def _materialize(x: Tensor, world: Group) -> None:
    """Turn a meta tensor into zeros that take no memory."""
    if world.rank == 0:
        raise UnsupportedError("The first rank's model is on the meta device. Load its weights there.")
    blank = torch.zeros((), dtype=x.dtype).expand(x.shape)
    torch.utils.swap_tensors(x, nn.Parameter(blank, x.requires_grad) if type(x) is nn.Parameter else blank)


def inside_root(root: nn.Module, module: nn.Module, run: Callable[[], Any]) -> Any:
    """Run `module`'s work. FSDP2 must see every call begin at the root, which also holds the towers' weights."""
    if module is root or not isinstance(root, FSDPModule) or in_fsdp_forward(root):
        return run()
    with patched(root, "forward", lambda _: run()), hooks_filtered(root, forward_hooks(root), is_fsdp_code):
        return call_with_hooks(root, None)  # on a GPU, torch 2.11 fails on a call with no argument


def _sharing_weights(model: nn.Module) -> set[nn.Module]:
    """The modules that have a tied weight. It can be in only one unit, so they stay in the root."""
    owned = [(m, p) for _, m in model.named_modules(remove_duplicate=False) for p in m.parameters(recurse=False)]
    uses = Counter(id(parameter) for _, parameter in owned)
    return {module for module, parameter in owned if uses[id(parameter)] > 1}


def _called_by_piece(parts: ModelParts) -> set[nn.Module]:
    """The modules that run once for each piece of a document, of which the ranks hold different numbers."""
    return {inner for x in (*indexers(parts), *parts.find(halo_sizes)) for inner in x.modules() if inner is not x}


def check_units(parts: ModelParts) -> None:
    """For a model that was sharded by other code."""
    units = {module for module in _called_by_piece(parts) if isinstance(module, FSDPModule)}
    if name := next((name for name, module in parts.model.named_modules() if module in units), None):
        raise UnsupportedError(
            f"Other code has made `{name}` an FSDP2 unit, but the ranks call it unequally often, which would hang. "
            "Shard only whole layers, or give the model unsharded."
        )


def check_same_media(parts: ModelParts, media_keys: list[str]) -> None:
    """For replicas whose batches hold different kinds of media. Refuse that if other code has sharded the model.

    That code may have made towers into units, which every rank must call.
    """
    modules = [] if is_sharded_by_us(parts.model) else parts.tower_modules()
    is_trained = isinstance(parts.model, FSDPModule) and parts.model.training and any(map(trainable, modules))
    if is_trained or any(isinstance(module, FSDPModule) for module in modules):
        raise UnsupportedError(
            f"The replicas' batches hold different kinds of media (here: {media_keys or 'none'}), which hangs a model "
            "that was sharded as it loaded. Load it without `distributed_config`, or give all batches the same."
        )


def inputs_unrounded(root: nn.Module, keys: Container[str], device: torch.device) -> AbstractContextManager:
    """Keep FSDP2's hook from casting these keyword arguments of the root to 16 bits."""

    def around(hook: Callable[..., Any], module: nn.Module, args: tuple, kwargs: Inputs) -> tuple[tuple, Inputs]:
        exact = {key: x for key, x in kwargs.items() if key in keys}
        args, rest = hook(module, args, {key: x for key, x in kwargs.items() if key not in exact})
        return args, rest | tree_map_only(Tensor, lambda x: x.to(device), exact)

    return fsdp_pre_forward_wrapped(root, around)
