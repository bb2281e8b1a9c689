"""Refusing calls of attention that context parallelism could not run exactly."""

from collections.abc import Mapping

from torch import Tensor, nn

from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.context import ShardContext, active_context
from hf_cp_trainer.layers.sparse.attention import ChosenKeys
from hf_cp_trainer.layers.sparse.compressed import CompressedKeys

AnyMask = Mask | ChosenKeys | CompressedKeys  # all that can say which keys a query sees
HARMLESS_TENSORS = frozenset({"input_ids", "position_ids", "cache_position"})  # attention gets them, and reads none


def check_self_attention(module: nn.Module, mask: object, num_queries: int, num_keys: int) -> AnyMask:
    """Return the mask. Raise unless it is one of ours, with the same tokens as queries and as keys."""
    if not isinstance(mask, AnyMask) or num_keys != num_queries:
        raise UnsupportedError(
            f"{type(module).__name__} is cross-attention, or builds its mask without transformers' mask functions, so "
            f"context parallelism cannot tell which tokens attend to which. {USE_TRAINER}"
        )
    return mask


def require_context(module: nn.Module, mask: AnyMask) -> ShardContext:
    """Return the active context, or else the mask's: a checkpoint that the model makes itself recomputes with none."""
    if context := active_context():
        return context
    if isinstance(mask, Mask) and mask.schedule is not None:
        return mask.schedule.context
    raise UnsupportedError(
        f"{type(module).__name__} belongs to another model that shares the trained model's config object, which names "
        "other attention during a step. Build that model from `copy.deepcopy(config)`."
    )


def check_arguments(module: nn.Module, context: ShardContext, query: Tensor, kwargs: Mapping[str, object]) -> None:
    """Raise if attention gets a tensor that it would ignore, or queries that are not this rank's shard."""
    module_name = type(module).__name__
    tensor_names = {name for name, argument in kwargs.items() if isinstance(argument, Tensor)}
    if unknown := sorted(tensor_names - HARMLESS_TENSORS - context.passed_keys):
        raise UnsupportedError(
            f"{module_name} gives attention `{unknown[0]}`, which context parallelism does not support. {USE_TRAINER}"
        )
    if (query.shape[0], query.shape[2]) != context.plan.layout.local_shape:
        raise UnsupportedError(
            f"{module_name} attends over other tokens than the decoder's input, such as learned prefixes or several "
            f"streams. {USE_TRAINER}"
        )
