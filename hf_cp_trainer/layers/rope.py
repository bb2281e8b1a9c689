"""Rotary embeddings whose frequencies depend on the whole row."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.layers.context import ShardContext, active_context
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tensors import upload


@contextmanager
def whole_sequence_rope(parts: ModelParts) -> Iterator[None]:
    """Long and dynamic RoPE choose their frequencies from the largest position they see. Show them the true one."""
    with ExitStack() as stack:
        for module in parts.find(long_ropes):
            stack.enter_context(patched(module, "forward", partial(_rotate, module, module.forward)))
        yield


def long_ropes(parts: ModelParts) -> list[nn.Module]:
    kinds = {module: str(vars(module).get("rope_type")) for module in parts.decoder.modules()}
    return [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]


def _rotate(
    module: nn.Module, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kw: Any
) -> Any:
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
    positions = context.positions.cpu().long().view(-1, *context.documents.real.shape).amax(0)
    ids = context.documents.ids * context.documents.packed
    tops = positions.new_zeros(int(ids.max()) + 1).scatter_reduce_(0, ids.flatten(), positions.flatten(), "amax")
    groups = [config.rope_parameters, *(v for v in config.rope_parameters.values() if isinstance(v, dict))]
    limits = [group.get("original_max_position_embeddings") or config.max_position_embeddings for group in groups]
    short = tops + 1 < min(*limits, config.max_position_embeddings)  # these all get the same frequencies
    distinct, choice = tops.where(~short, (tops * short).max()).unique(return_inverse=True)
    return distinct.tolist(), upload(context.layout.shard(choice[ids]), context.cp.device)
