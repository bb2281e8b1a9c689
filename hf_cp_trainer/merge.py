"""The hook through which a custom model merges its media before the cut."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .anatomy import accepts
from .batch import Batch, documents_of, mask_labels, model_inputs
from .documents import Documents

HOOK = "prepare_model_inputs_for_cp"
TOKEN_KEYS = ("attention_mask", "position_ids", "labels", "shift_labels")


def merge_media(modules: Sequence[nn.Module], batch: Batch, documents: Documents) -> tuple[Batch, Documents]:
    """Call the first module's hook that exists, and replace the batch's tokens and media with what it returns."""
    owner = next((module for module in modules if hasattr(type(module), HOOK) or HOOK in vars(module)), None)
    if owner is None or batch.get("input_ids") is None:
        return batch, documents
    hook, name = getattr(owner, HOOK), f"`{type(owner).__name__}.{HOOK}`"
    merged = hook(**{key: value for key, value in batch.items() if value is not None and accepts(hook, key)})
    if not isinstance(merged, Mapping) or not isinstance(merged.get("inputs_embeds"), Tensor):
        raise ValueError(f"{name} must return a dict with `inputs_embeds`.")
    merged = {key: value for key, value in merged.items() if key != "input_ids" and value is not None}
    shape = merged["inputs_embeds"].shape[:2]

    # The hook has used up the media. Options and per-token keys remain.
    def remains(key: str, value: object) -> bool:
        if isinstance(value, Tensor):
            return key != "input_ids" and (key in TOKEN_KEYS or value.ndim == 0 or value.shape == shape)
        return isinstance(value, bool | int | float | str)

    kept = {key: value for key, value in batch.items() if remains(key, value)}
    if shape != documents.real.shape:
        positions = batch.get("position_ids")
        counting = positions is None or bool((positions.cpu() == torch.arange(positions.shape[-1])).all())
        needed = {
            "labels": batch.get("labels") is not None or batch.get("shift_labels") is not None,
            "attention_mask": not documents.real.all(),
            "position_ids": not counting,
        }
        for key in (key for key, is_needed in needed.items() if is_needed):
            if key not in merged or merged[key].shape[-1] != shape[1]:
                raise ValueError(
                    f"{name} changed the length from {documents.real.shape[1]} to {shape[1]}, so it must also return "
                    f"`{key}` at the new length."
                )
        kept = {key: value for key, value in kept.items() if key not in TOKEN_KEYS}
    elif merged.keys().isdisjoint(TOKEN_KEYS):
        return kept | merged, documents
    batch = kept | merged
    documents = documents_of(batch)
    return model_inputs(mask_labels(batch, documents), documents, batch["inputs_embeds"].device), documents
