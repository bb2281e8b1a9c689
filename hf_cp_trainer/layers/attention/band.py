"""Learned position biases that cover only a query's nearest keys: its *band*.

The model has one bias for each query, head and distance, and gathers them into a length x length tensor.
Here its module is asked for the distances 0, 1, 2... in place of the real ones, and so returns the band itself.
`near_keys` then adds that to the scores.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Replacement
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.model.parts import ModelParts, decoder_files

DISTANCE_FUNCTION = "get_relative_distance"  # in a modeling file; it makes length x length integers
BAND_SIZE = "rel_extent"  # the attribute of the module that makes the bias


def is_position_bias(module: nn.Module) -> bool:
    """Whether the module makes such a bias. The attention layer around it, which has `is_causal`, does not count."""
    if BAND_SIZE not in vars(module) or "is_causal" in vars(module):
        return False
    arguments = parameters(type(module).forward)
    return "relative_distance" in arguments or "key_positions" in arguments


def position_biases(parts: ModelParts) -> list[Replacement]:
    """Return replacements for the modules that make such a bias, and for the function that makes their distances."""
    modules = [module for module in parts.layers.modules() if is_position_bias(module)]
    if not modules:
        return []
    files = [file for file in parts.find(decoder_files) if vars(file).get(DISTANCE_FUNCTION)]
    return [
        *(Replacement(module, "forward", partial(_compute_band, module)) for module in modules),
        *(Replacement(file, DISTANCE_FUNCTION, _skip_distances) for file in files),
    ]


def _compute_band(
    module: nn.Module, context: ShardContext, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """Return the bias as `[batch, heads, local_length, distances]`."""
    distances = torch.arange(getattr(module, BAND_SIZE), device=context.device)
    num_queries = context.plan.layout.local_length
    replaced = {
        "relative_distance": distances.expand(num_queries, -1),
        "query_positions": distances.new_zeros(num_queries),
        "key_positions": -distances,
    }
    arguments = named(original, args, kwargs) or {}
    return original(**{name: replaced.get(name, x) for name, x in arguments.items()})


def _skip_distances(*args: object, **kwargs: object) -> None:
    """Replace the function that makes all the distances, which `_compute_band` does not read."""
