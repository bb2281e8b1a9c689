"""Long and dynamic RoPE, whose frequencies depend on the largest position that they are given.

A rank's own largest position is not the sequence's. And each document of a pack must get the frequencies that it would
get alone.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.layers.context import ShardContext, active_context
from hf_cp_trainer.layers.patch import Function
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.segments import Segments


def long_ropes(parts: ModelParts) -> list[nn.Module]:
    """Return the decoder's rotary embeddings that are long or dynamic, for any type of layer."""
    rope_types = {module: str(vars(module).get("rope_type")) for module in parts.decoder.modules()}
    return [module for module, rope_type in rope_types.items() if "dynamic" in rope_type or "longrope" in rope_type]


def rotate_by_document_length(
    module: nn.Module, forward: Function, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor | tuple[Tensor, ...]:
    """Run the rotary embedding once for each largest position, and give each token the result for its document.

    The module learns the largest position from one more token, which is appended to `position_ids`.
    """
    context = active_context()
    if context is None or context.probing:
        return forward(x, position_ids, *args, **kwargs)
    largest = context.once(("rope", id(module)), partial(_largest_positions, context, module))
    results: list[Tensor] = []
    for number, position in enumerate(largest.values):
        extended_ids = F.pad(position_ids.clamp(max=position), (0, 1), value=position)
        output = forward(x, extended_ids, *args, **kwargs)
        tables = [table[..., :-1, :] for table in tree_leaves(output)]  # usually the cosines and the sines
        applies = (largest.index_of_token == number)[..., None]
        if results:
            results = [new.where(applies, old) for new, old in zip(tables, results, strict=True)]
        else:
            results = tables
    return results[0] if isinstance(output, Tensor) else tuple(results)


class _LargestPositions(NamedTuple):
    """The largest position of each document."""

    values: list[int]  # without repetitions
    index_of_token: Tensor  # [batch, local_length]: which of the values each token's document has


def _largest_positions(context: ShardContext, rope: nn.Module) -> _LargestPositions:
    assert context.positions is not None
    by_token = largest_position_by_token(context.plan.batch, context.positions, rope)
    values, index_of_token = by_token.unique(return_inverse=True)
    return _LargestPositions(values.tolist(), context.plan.local(index_of_token))


def largest_position_by_token(segments: Segments, positions: Tensor, rope: nn.Module) -> Tensor:
    """Return `[batch, length]` on the host: the position that decides each token's frequencies."""
    positions = positions.cpu().long().view(-1, *segments.shape).amax(0)  # over mRoPE's axes
    # On one process, the sequences of an unpacked batch all get the frequencies of the longest.
    documents = segments.ids if segments.is_packed else segments.ids * 0
    largest = positions.new_zeros(int(documents.max()) + 1)
    largest.scatter_reduce_(0, documents.flatten(), positions.flatten(), "amax")
    # All short documents get the same frequencies, so one call serves them.
    config = vars(rope)["config"]
    is_short = largest + 1 < _unscaled_length(config)
    largest = largest.where(~is_short, largest.where(is_short, 0).max())
    if vars(rope).get("rope_type") == "longrope":  # and there all long ones do too
        is_long = largest >= config.rope_parameters["original_max_position_embeddings"]
        largest = largest.where(~is_long, largest.max())
    return largest[documents]


def _unscaled_length(config: PreTrainedConfig) -> int:
    """Return the length below which no layer's frequencies depend on the length."""
    by_layer_type = [value for value in config.rope_parameters.values() if isinstance(value, dict)]
    lengths = [config.max_position_embeddings]
    for settings in (config.rope_parameters, *by_layer_type):
        lengths.append(settings.get("original_max_position_embeddings") or config.max_position_embeddings)
    return min(lengths)
