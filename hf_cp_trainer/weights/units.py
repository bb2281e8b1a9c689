"""Choosing FSDP2's units so that no batch can make the ranks disagree about collectives.

FSDP2 gathers a unit's weights over all ranks when the unit is called, and reduces whichever gradients exist. A tower
that only some replicas call would hang it. So towers belong to the root unit, which every rank enters exactly once, and
the ranks agree on which of the root's parameters have gradients.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.fsdp import fsdp_pre_forward_wrapped, in_fsdp_forward, is_fsdp_code
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import (
    call_with_hooks,
    forward_hooks,
    hooks_filtered,
    tree_map_only,
)
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.halo import halo_sizes
from hf_cp_trainer.layers.mlp import mlps
from hf_cp_trainer.layers.sparse import indexers
from hf_cp_trainer.media.merge_hook import has_merge_hook
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.weights.usable import is_sharded_by_us

T = TypeVar("T")


def allowed_units(parts: ModelParts, head_is_called: bool) -> set[nn.Module]:
    """Return the modules that every rank calls equally often, and whose weights nothing else reads.

    The parts of a dense MLP run once for each chunk of a rank's tokens.
    """
    called_unequally = _called_for_each_piece(parts) | _inside(mlps(parts)) | _listed_experts(parts)
    candidates = _inside([parts.layers]) - called_unequally
    may_read_weights = parts.custom or any(map(has_merge_hook, parts.chain))
    if not may_read_weights:
        if head_is_called and parts.head is not None:
            candidates.add(parts.head)
        if not parts.towers() and parts.embedding is not None:
            candidates.add(parts.embedding)
    tied = _modules_with_tied_weights(parts.model)  # a weight can be in only one unit, so these stay in the root
    return {parts.model} | {module for module in candidates if tied.isdisjoint(module.modules())}


def _modules_with_tied_weights(model: nn.Module) -> set[nn.Module]:
    owners_and_weights = [
        (module, weight)
        for _, module in model.named_modules(remove_duplicate=False)
        for weight in module.parameters(recurse=False)
    ]
    uses = Counter(id(weight) for _, weight in owners_and_weights)
    return {module for module, weight in owners_and_weights if uses[id(weight)] > 1}


def _called_for_each_piece(parts: ModelParts) -> set[nn.Module]:
    """Return the modules that run once for each piece of a document. The ranks hold different numbers of pieces."""
    return _inside([*indexers(parts), *parts.find(halo_sizes)])


def _listed_experts(parts: ModelParts) -> set[nn.Module]:
    """Return the layers' lists and what they hold, such as experts that run only where tokens choose them."""
    lists = {module for module in _inside([parts.layers]) if isinstance(module, nn.ModuleList | nn.ModuleDict)}
    layer_classes = parts.outer._no_split_modules or ()  # a model may group its layers in stages
    return lists | {module for module in _inside(lists) if type(module).__name__ not in layer_classes}


def _inside(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Return the modules' descendants."""
    return {inner for module in modules for inner in module.modules() if inner is not module}


def inside_fsdp_root(root: nn.Module, module: nn.Module, run: Callable[[], T]) -> T:
    """Return `run()`, which does the work of `module`, as a part of a call of the root.

    FSDP2 must see every call begin at the root, which also holds the towers' weights.
    """
    if module is root or not isinstance(root, FSDPModule) or in_fsdp_forward(root):
        return run()
    with patched(root, "forward", lambda _: run()), hooks_filtered(root, forward_hooks(root), is_fsdp_code):
        return call_with_hooks(root, None)  # on a GPU, torch 2.11 fails on a call with no argument


def check_units(parts: ModelParts) -> None:
    """Refuse a model in which other code has made units that the ranks would call unequally often."""
    units = {module for module in _called_for_each_piece(parts) if isinstance(module, FSDPModule)}
    names = [name for name, module in parts.model.named_modules() if module in units]
    if names:
        raise UnsupportedError(
            f"Other code has made `{names[0]}` an FSDP2 unit, but the ranks call it unequally often, which would hang. "
            "Shard only entire layers, or give the model unsharded."
        )


def check_same_media(parts: ModelParts, media_keys: list[str]) -> None:
    """Refuse replicas whose batches hold different kinds of media, if other code has sharded the model.

    That code may have made towers into units, which every rank must call. Call this only if the kinds differ.
    """
    if is_sharded_by_us(parts.model):
        return
    modules = parts.tower_modules()
    trains_towers = isinstance(parts.model, FSDPModule) and parts.model.training and any(map(trainable, modules))
    if trains_towers or any(isinstance(module, FSDPModule) for module in modules):
        raise UnsupportedError(
            f"The replicas' batches hold different kinds of media (here: {media_keys or 'none'}), which hangs a model "
            "that other code has sharded. Give the model unsharded, or give all batches the same."
        )


def inputs_unrounded(root: nn.Module, keys: Container[str], device: torch.device) -> AbstractContextManager:
    """Return a context in which FSDP2's hook does not cast these keyword arguments of the root to 16 bits."""

    def around(hook: Callable, module: nn.Module, args: tuple, kwargs: Inputs) -> tuple[tuple, Inputs]:
        exact = {key: x for key, x in kwargs.items() if key in keys}
        others = {key: x for key, x in kwargs.items() if key not in keys}
        args, others = hook(module, args, others)
        return args, others | tree_map_only(Tensor, lambda x: x.to(device), exact)

    return fsdp_pre_forward_wrapped(root, around)
