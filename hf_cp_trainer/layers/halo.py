"""Modules that look a few tokens back, as their family declares. Each chunk gets those tokens as a halo."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import tree_leaves, tree_map, tree_map_only
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function, Replacement
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.model.parts import ModelParts


def halo_sizes(parts: ModelParts) -> dict[nn.Module, int]:
    """Return the modules that need a halo, and how many tokens."""
    size_of = parts.family.halo
    if size_of is None:
        return {}
    return {module: size for module in parts.layers.modules() if (size := size_of(module))}


def modules_with_halos(parts: ModelParts) -> list[Replacement]:
    sizes = parts.find(halo_sizes)
    return [Replacement(module, "forward", partial(_run_by_piece, module, size)) for module, size in sizes.items()]


def _run_by_piece(
    module: nn.Module, halo_size: int, context: ShardContext, forward: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the module on each piece of a document, behind as much of the halo as the document has."""
    plan = context.plan
    batch_size = plan.layout.batch_size
    given = named(forward, args, kwargs) or {}
    if "conv_mask" in parameters(forward):  # transformers gives `None` on the ranks that hold no padding
        given["conv_mask"] = context.once("conv_mask", lambda: plan.local(plan.segments.non_padding.long()))
    per_token = {
        key: x
        for key, x in given.items()
        if key in parameters(forward) and isinstance(x, Tensor) and x.shape[:2] == plan.layout.local_shape
    }

    def call(changes: dict[str, Tensor]) -> Any:
        return forward(**given | changes)

    if context.probing:
        _check_halo_size(type(module).__name__, call, per_token, halo_size)
        each_alone = call({key: x.flatten(0, 1)[:, None] for key, x in per_token.items()})
        return tree_map_only(Tensor, lambda x: x[:, 0].unflatten(0, (batch_size, -1)), each_alone)

    pieces = plan.pieces.local
    halos = {key: plan.halo(halo_size)(x.flatten(0, 1)).unflatten(0, (-1, halo_size)) for key, x in per_token.items()}
    by_piece = {key: x.flatten(0, 1).split([piece.size for piece in pieces]) for key, x in per_token.items()}
    outputs = []
    for number, piece in enumerate(pieces):
        borrowed = min(halo_size, piece.offset)
        inputs = {
            key: torch.cat([halos[key][piece.chunk, halo_size - borrowed :], by_piece[key][number]])[None]
            for key in per_token
        }
        outputs.append(tree_map_only(Tensor, itemgetter((0, slice(borrowed, None))), call(inputs)))
    return tree_map(lambda *xs: None if xs[0] is None else torch.cat(xs).unflatten(0, (batch_size, -1)), *outputs)


def _check_halo_size(
    name: str, call: Callable[[dict[str, Tensor]], Any], per_token: dict[str, Tensor], halo_size: int
) -> None:
    """The last token's output must be the same with only its halo before it."""
    with_all = tree_leaves(call({key: x[:1] for key, x in per_token.items()}))
    with_halo = tree_leaves(call({key: x[:1, -halo_size - 1 :] for key, x in per_token.items()}))
    pairs = [(x[:, -1].float(), y[:, -1].float()) for x, y in zip(with_all, with_halo, strict=True) if x is not None]
    if any((x - y).norm() > 0.03 * x.norm() for x, y in pairs):
        raise UnsupportedError(f"{name} reads more than the {halo_size} earlier tokens of its `halo`. {USE_TRAINER}")
