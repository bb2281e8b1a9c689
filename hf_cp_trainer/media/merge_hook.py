"""The hook through which a custom model merges its media before the rows are sharded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.model.introspection import accepts
from hf_cp_trainer.plan.batch import Batch, Conventions, Inputs, parse_batch

MERGE_HOOK = "prepare_model_inputs_for_cp"
_TOKEN_KEYS = ("attention_mask", "position_ids", "labels", "shift_labels")


def has_merge_hook(module: nn.Module) -> bool:
    return hasattr(type(module), MERGE_HOOK) or MERGE_HOOK in vars(module)


def merge_media(modules: Sequence[nn.Module], batch: Batch, conventions: Conventions) -> Batch:
    """Call the first module's hook that exists, and replace the batch's tokens and media with what it returns."""
    owner, inputs = next(filter(has_merge_hook, modules), None), batch.inputs
    if owner is None or inputs.get("input_ids") is None:
        return batch
    hook, name = getattr(owner, MERGE_HOOK), f"`{type(owner).__name__}.{MERGE_HOOK}`"
    with _Reads() as reads:
        merged = hook(**{key: value for key, value in inputs.items() if value is not None and accepts(hook, key)})
    if not isinstance(merged, Mapping) or not isinstance(merged.get("inputs_embeds"), Tensor):
        raise ValueError(f"{name} must return a dict with `inputs_embeds`.")
    merged = {key: value for key, value in merged.items() if key != "input_ids" and value is not None}
    shape = merged["inputs_embeds"].shape[:2]

    # The hook has used up the media. Options, per-token keys and what it did not read remain.
    def remains(key: str, value: object) -> bool:
        if isinstance(value, Tensor):
            unused = not accepts(hook, key) or key in _TOKEN_KEYS or value.ndim == 0 or value.shape == shape
            return key != "input_ids" and (unused or (id(value) not in reads.seen and accepts(owner.forward, key)))
        return isinstance(value, bool | int | float | str) or not accepts(hook, key)

    kept = {key: value for key, value in inputs.items() if remains(key, value)}
    if shape != batch.segments.shape:
        _check_expanded(name, batch, merged, shape[1])
        kept = {key: value for key, value in kept.items() if key not in _TOKEN_KEYS}
    elif merged.keys().isdisjoint(_TOKEN_KEYS):
        return replace(batch, inputs=kept | merged)
    return parse_batch(kept | merged, conventions)


def _check_expanded(name: str, batch: Batch, merged: Inputs, length: int) -> None:
    positions = batch.inputs.get("position_ids")
    counting = positions is None or bool((positions.cpu() == torch.arange(positions.shape[-1])).all())
    needed = {
        "labels": batch.inputs.get("labels") is not None or batch.inputs.get("shift_labels") is not None,
        "attention_mask": not batch.segments.non_padding.all(),
        "position_ids": not counting,
    }
    for key in (key for key, is_needed in needed.items() if is_needed):
        if key not in merged or merged[key].shape[-1] != length:
            raise ValueError(
                f"{name} changed the length from {batch.segments.shape[1]} to {length}, so it must also return "
                f"`{key}` at the new length."
            )


class _Reads(TorchFunctionMode):
    """Notes the tensors that any of torch's functions is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})
