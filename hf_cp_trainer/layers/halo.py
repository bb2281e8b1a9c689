"""Modules that read a few earlier tokens, as their family declares. Each chunk gets those tokens as a halo."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import tree_leaves, tree_map, tree_map_only
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function, Replacement
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.shard_plan import ShardPlan

TokenInputs = dict[str, Tensor]  # a module's `[batch, tokens, ...]` arguments, by name
ModuleCall = Callable[[TokenInputs], object]  # calls the module on those, with its other arguments unchanged
PROBE_TOLERANCE = 0.03  # relative; it allows for 16-bit rounding


def halo_sizes(parts: ModelParts) -> dict[nn.Module, int]:
    """Return the modules that need a halo, and its size in tokens."""
    halo_size_of = parts.family.halo
    if halo_size_of is None:
        return {}
    sizes = {module: halo_size_of(module) for module in parts.layers.modules()}
    return {module: size for module, size in sizes.items() if size}


def modules_with_halos(parts: ModelParts) -> list[Replacement]:
    """Return a replacement for the `forward` of each module that needs a halo."""
    sizes = parts.find(halo_sizes)
    return [Replacement(module, "forward", partial(_forward, module, size)) for module, size in sizes.items()]


def _forward(
    module: nn.Module, halo_size: int, context: ShardContext, original: Function, /, *args: Any, **kwargs: Any
) -> object:
    """Run the module's `forward` on this rank's shard, with halos."""
    plan = context.plan
    arguments = named(original, args, kwargs) or {}
    declared = parameters(original)
    if "conv_mask" in declared:  # transformers passes `None` on the ranks that hold no padding
        arguments["conv_mask"] = context.once("conv_mask", lambda: plan.local(plan.batch.non_padding.long()))
    inputs = {
        name: x
        for name, x in arguments.items()
        if name in declared and isinstance(x, Tensor) and x.shape[:2] == plan.layout.local_shape
    }

    def call(token_inputs: TokenInputs) -> object:
        return original(**arguments | token_inputs)

    if context.probing:
        _check_halo_size(type(module).__name__, call, inputs, halo_size)
        return _run_by_token(plan, call, inputs)
    return _run_by_piece(plan, call, inputs, halo_size)


def _run_by_piece(plan: ShardPlan, call: ModuleCall, inputs: TokenInputs, halo_size: int) -> object:
    """Call the module on each piece of a document, preceded by the part of the halo that is in the same document."""
    piece_sizes = [piece.size for piece in plan.pieces.local]
    tokens = {name: x.flatten(0, 1) for name, x in inputs.items()}
    halos = {name: _halos_of_pieces(plan, x, halo_size) for name, x in tokens.items()}
    by_piece = {name: x.split(piece_sizes) for name, x in tokens.items()}
    outputs = []
    for number, size in enumerate(piece_sizes):
        with_halo = {name: torch.cat([halos[name][number], by_piece[name][number]])[None] for name in inputs}
        outputs.append(tree_map_only(Tensor, partial(_drop_halo, size), call(with_halo)))
    return tree_map(partial(_join_pieces, plan.layout.batch_size), *outputs)


def _halos_of_pieces(plan: ShardPlan, x: Tensor, halo_size: int) -> list[Tensor]:
    """Return for each of this rank's pieces up to `halo_size` tokens that come before it, from the flattened shard."""
    pieces = plan.pieces.local
    of_chunks = plan.halo(halo_size)(x).unflatten(0, (-1, halo_size))
    halos = [of_chunks[piece.chunk, max(0, halo_size - piece.offset) :] for piece in pieces]
    if plan.tree is None:
        return halos
    tokens, counts, route = plan.branch_halos(halo_size)
    of_branches = route(x).unflatten(0, (len(tokens), halo_size))
    numbers = {token: number for number, token in enumerate(tokens.tolist())}
    for index, piece in enumerate(pieces):
        if (number := numbers.get(piece.local.start)) is not None:
            halos[index] = of_branches[number, halo_size - int(counts[number]) :]
    halos[0] = _depending_on(halos[0], of_chunks, of_branches)
    return halos


def _depending_on(halo: Tensor, *fetched: Tensor) -> Tensor:
    """Return the halo, such that backward runs the routes of all that was fetched. Every rank must, used or not."""
    return torch.cat([halo, *(x.flatten(0, 1)[:0] for x in fetched)])


def _drop_halo(piece_size: int, output: Tensor) -> Tensor:
    return output[0, -piece_size:]


def _join_pieces(batch_size: int, *outputs: Tensor) -> Tensor | None:
    """Concatenate one output of all pieces into `[batch, local_length, ...]`. An output may also be `None`."""
    if outputs[0] is None:
        return None
    return torch.cat(outputs).unflatten(0, (batch_size, -1))


def _run_by_token(plan: ShardPlan, call: ModuleCall, inputs: TokenInputs) -> object:
    """Call the module with each token as a sequence of its own, as the probe needs."""
    outputs = call({name: x.flatten(0, 1)[:, None] for name, x in inputs.items()})
    return tree_map_only(Tensor, lambda x: x[:, 0].unflatten(0, (plan.layout.batch_size, -1)), outputs)


def _check_halo_size(module_name: str, call: ModuleCall, inputs: TokenInputs, halo_size: int) -> None:
    """Raise unless the last token has the same output after only its halo as after all the earlier tokens."""
    full_outputs = tree_leaves(call({name: x[:1] for name, x in inputs.items()}))
    halo_outputs = tree_leaves(call({name: x[:1, -halo_size - 1 :] for name, x in inputs.items()}))
    last_tokens = [
        (full[:, -1].float(), short[:, -1].float())
        for full, short in zip(full_outputs, halo_outputs, strict=True)
        if full is not None
    ]
    if any((expected - actual).norm() > PROBE_TOLERANCE * expected.norm() for expected, actual in last_tokens):
        raise UnsupportedError(
            f"{module_name} reads more than the {halo_size} earlier tokens of its `halo`. {USE_TRAINER}"
        )
