"""The hook through which a custom model merges its media before the cut."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import upstream
from .anatomy import accepts
from .batch import IGNORE, Batch, documents_of, mask_labels, model_inputs, targets_of
from .documents import Documents

HOOK = "prepare_model_inputs_for_cp"
TOKEN_KEYS = ("attention_mask", "position_ids", "labels", "shift_labels")


def merge_media(
    modules: Sequence[nn.Module], batch: Batch, documents: Documents, alone: bool
) -> tuple[Batch, Documents]:
    """Call the first module's hook that exists, and replace the batch's tokens and media with what it returns.

    `alone` says that there is no other replica.
    """
    owner = next((module for module in modules if hasattr(type(module), HOOK) or HOOK in vars(module)), None)
    if owner is None or batch.get("input_ids") is None:
        return batch, documents
    hook, name = getattr(owner, HOOK), f"`{type(owner).__name__}.{HOOK}`"
    with _Reads() as reads:
        merged = hook(**{key: value for key, value in batch.items() if value is not None and accepts(hook, key)})
    if not isinstance(merged, Mapping) or not isinstance(merged.get("inputs_embeds"), Tensor):
        raise ValueError(f"{name} must return a dict with `inputs_embeds`.")
    merged = {key: value for key, value in merged.items() if key != "input_ids" and value is not None}
    shape = merged["inputs_embeds"].shape[:2]

    # The hook has used up the media. Options, per-token keys and what it did not read remain.
    def remains(key: str, value: object) -> bool:
        if isinstance(value, Tensor):
            unused = not accepts(hook, key) or key in TOKEN_KEYS or value.ndim == 0 or value.shape == shape
            return key != "input_ids" and (unused or (id(value) not in reads.seen and accepts(owner.forward, key)))
        return isinstance(value, bool | int | float | str) or not accepts(hook, key)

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
    documents = documents_of(kept | merged)
    merged = mask_labels(kept | merged, documents)
    before, after = (_count_targets(x) for x in (batch, merged))
    if before != after and batch.get("num_items_in_batch") is not None:
        if not (alone and batch["num_items_in_batch"] == before):
            raise ValueError(
                f"{name} changed the number of labelled tokens from {before} to {after}, but the optimizer step's "
                "count is already taken. Label the added tokens -100, and the placeholders too."
            )
        merged["num_items_in_batch"] = max(1, after)
    return model_inputs(merged, documents, merged["inputs_embeds"].device), documents


class _Reads(TorchFunctionMode):
    """Notes the tensors that any of torch's functions is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, upstream.tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})


def _count_targets(batch: Batch) -> int:
    targets = targets_of(batch)
    return 0 if targets is None else int((targets != IGNORE).sum())
