"""The method through which a custom model merges its media before the sequences are sharded.

A model needs it if its merge happens inside the decoder, or changes the length. The method takes the batch's keys as
arguments, and returns `inputs_embeds` and any other keys that change. The model's `forward` then gets those.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.model.introspection import accepts
from hf_cp_trainer.model.lazy_tensor import TorchFunction
from hf_cp_trainer.plan.batch import Batch, Conventions, Inputs, parse_batch

MERGE_HOOK = "prepare_model_inputs_for_cp"
_PER_TOKEN_KEYS = ("attention_mask", "position_ids", "labels", "shift_labels")


def has_merge_hook(module: nn.Module) -> bool:
    """Whether the module itself has the method. PEFT's wrappers would pass a plain `hasattr` on to their model."""
    return hasattr(type(module), MERGE_HOOK) or MERGE_HOOK in vars(module)


def merge_media(modules: Sequence[nn.Module], batch: Batch, conventions: Conventions) -> Batch:
    """Call the merge hook of the first module that has one, and return the batch with its results.

    Without a hook, or without `input_ids`, the batch stays as it is.
    """
    owner = next(filter(has_merge_hook, modules), None)
    if owner is None or batch.inputs.get("input_ids") is None:
        return batch
    hook = getattr(owner, MERGE_HOOK)
    hook_name = f"`{type(owner).__name__}.{MERGE_HOOK}`"
    with _ReadRecorder() as reads:
        merged = hook(**{key: value for key, value in batch.inputs.items() if value is not None and accepts(hook, key)})
    if not isinstance(merged, Mapping) or not isinstance(merged.get("inputs_embeds"), Tensor):
        raise ValueError(f"{hook_name} must return a dict with `inputs_embeds`.")
    merged = {key: value for key, value in merged.items() if key != "input_ids" and value is not None}
    shape = merged["inputs_embeds"].shape[:2]

    def goes_to_forward(key: str, value: object) -> bool:
        """The hook has used up the media. What remains are options, per-token keys, and what it did not read."""
        if not isinstance(value, Tensor):
            return isinstance(value, bool | int | float | str) or not accepts(hook, key)
        if key == "input_ids":
            return False
        if not accepts(hook, key) or key in _PER_TOKEN_KEYS or value.ndim == 0 or value.shape == shape:
            return True
        return id(value) not in reads.ids and accepts(owner.forward, key)

    kept = {key: value for key, value in batch.inputs.items() if goes_to_forward(key, value)}
    if shape != batch.segments.shape:
        _check_new_length(hook_name, batch, merged, shape[1])
        kept = {key: value for key, value in kept.items() if key not in _PER_TOKEN_KEYS}
    elif merged.keys().isdisjoint(_PER_TOKEN_KEYS):  # the segments and the targets still hold
        return replace(batch, inputs=kept | merged)
    return parse_batch(kept | merged, conventions)


def _check_new_length(hook_name: str, batch: Batch, merged: Inputs, length: int) -> None:
    """Raise unless a hook that changed the length has also returned each per-token key that says something."""
    required_keys = []
    if batch.inputs.get("labels") is not None or batch.inputs.get("shift_labels") is not None:
        required_keys.append("labels")
    if not batch.segments.non_padding.all():
        required_keys.append("attention_mask")
    positions = batch.inputs.get("position_ids")
    if positions is not None and not (positions.cpu() == torch.arange(positions.shape[-1])).all():
        required_keys.append("position_ids")

    for key in required_keys:
        if key not in merged or merged[key].shape[-1] != length:
            raise ValueError(
                f"{hook_name} changed the length from {batch.segments.shape[1]} to {length}, so it must also return "
                f"`{key}` at the new length."
            )


class _ReadRecorder(TorchFunctionMode):
    """A context that records the `id` of each object that is given to one of torch's functions."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: TorchFunction, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})
