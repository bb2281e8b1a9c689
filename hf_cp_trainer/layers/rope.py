"""Rotary embeddings whose frequencies depend on the whole row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.layers.context import ShardContext, active_context
from hf_cp_trainer.model.parts import ModelParts


def long_ropes(parts: ModelParts) -> list[nn.Module]:
    kinds = {module: str(vars(module).get("rope_type")) for module in parts.decoder.modules()}
    return [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]


def rotate_by_document_length(
    module: nn.Module, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kw: Any
) -> Any:
    """Long and dynamic RoPE choose their frequencies from the largest position they see. Show them the true one."""
    context, result = active_context(), None
    if context is None or context.probing:
        return forward(x, position_ids, *args, **kw)
    tops, choice = context.once(("rope", id(module)), partial(_largest_positions, context, module.config))
    for number, top in enumerate(tops):
        shown = torch.nn.functional.pad(position_ids.clamp(max=top), (0, 1), value=top)
        out = forward(x, shown, *args, **kw)
        parts = [part[..., :-1, :] for part in tree_leaves(out)]
        here = (choice == number)[..., None]
        result = parts if result is None else [new.where(here, old) for new, old in zip(parts, result, strict=True)]
    assert result is not None
    return result[0] if isinstance(out, Tensor) else tuple(result)


def _largest_positions(context: ShardContext, config: Any) -> tuple[list[int], Tensor]:
    """Return the documents' distinct largest positions, and which of them each local token's document has."""
    assert context.positions is not None
    positions = context.positions.cpu().long().view(-1, *context.plan.segments.shape).amax(0)
    ids = context.plan.segments.ids * context.plan.segments.is_packed
    tops = positions.new_zeros(int(ids.max()) + 1).scatter_reduce_(0, ids.flatten(), positions.flatten(), "amax")
    groups = [config.rope_parameters, *(v for v in config.rope_parameters.values() if isinstance(v, dict))]
    limits = [group.get("original_max_position_embeddings") or config.max_position_embeddings for group in groups]
    short = tops + 1 < min(*limits, config.max_position_embeddings)  # these all get the same frequencies
    distinct, choice = tops.where(~short, (tops * short).max()).unique(return_inverse=True)
    return distinct.tolist(), context.plan.local(choice[ids])
