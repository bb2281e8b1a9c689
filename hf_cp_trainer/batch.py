"""Checking a batch, and turning its keys into those that any model understands."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .documents import PACKING_KEYS, Documents, read_documents

IGNORE = -100
OWN_KEYS = ("loss_mask", "padding_mask", *PACKING_KEYS)  # read here, and not shown to transformers' models
# What our own padding holds. Every other key repeats its row's last token, which is always a valid value.
FILLS = {"labels": IGNORE, "shift_labels": IGNORE, "attention_mask": 0, "loss_mask": 0, "padding_mask": True}

Batch = dict[str, Any]


def tokens_of(batch: Mapping[str, Any]) -> Tensor | None:
    """Return `input_ids` or `inputs_embeds`, whichever the batch has."""
    ids, embeds = batch.get("input_ids"), batch.get("inputs_embeds")
    if ids is not None and embeds is not None:
        raise ValueError("The batch has both `input_ids` and `inputs_embeds`. Give exactly one of them.")
    for name, tokens, ndim, axes in (("input_ids", ids, 2, ""), ("inputs_embeds", embeds, 3, ", hidden")):
        if tokens is not None and (tokens.ndim != ndim or 0 in tokens.shape):
            raise ValueError(
                f"`{name}` has shape {tuple(tokens.shape)}. Give [rows, length{axes}] with at least one token; "
                "a packed batch is one row."
            )
    return embeds if ids is None else ids


def documents_of(batch: Mapping[str, Any]) -> Documents:
    tokens = tokens_of(batch)
    if tokens is None:
        raise ValueError("The batch has neither `input_ids` nor `inputs_embeds`. Give exactly one of them.")
    return read_documents(batch, (tokens.shape[0], tokens.shape[1]))


def set_aside(batch: Mapping[str, Any], accepted: Container[str]) -> tuple[Batch, Batch]:
    """Part a batch from the `padding_mask` of its sound, which some audio models name among their `accepted` keys."""
    mask, tokens = batch.get("padding_mask"), tokens_of(batch)
    if "padding_mask" in accepted and mask is not None and tokens is not None and mask.shape != tokens.shape[:2]:
        return {key: value for key, value in batch.items() if key != "padding_mask"}, {"padding_mask": mask}
    return dict(batch), {}


def check_range(name: str, ids: Tensor, size: int) -> None:
    """On a GPU, the kernel that met such a value would end the process."""
    if size and len(wrong := ids[(ids < 0) | (ids >= size)]):
        raise ValueError(
            f"`{name}` holds {wrong[0].item()}, which is outside the model's vocabulary of {size}. Use the model's own "
            "tokenizer or call `resize_token_embeddings`, and give -100 as the label of a token that is not scored."
        )


def shift(labels: Tensor, fill: int = IGNORE) -> Tensor:
    """Align each label with the token that predicts it."""
    return F.pad(labels[:, 1:], (0, 1), value=fill)


def targets_of(batch: Mapping[str, Any]) -> Tensor | None:
    """Return what each token must predict."""
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    return None if batch.get("labels") is None else shift(batch["labels"])


def mask_labels(batch: Mapping[str, Any], documents: Documents, score_padding: bool = True) -> Batch:
    """Return a copy in which the labels alone say what is scored.

    As in transformers, `attention_mask` alone hides no label. Padding that is declared in any other way does.
    """
    out = dict(batch)
    hidden = documents.starts
    if documents.packed:  # nor is the first document scored from left padding
        hidden = hidden | ((documents.offsets == 0) & ~documents.real[:, :1])
    if not score_padding or any(batch.get(key) is not None for key in OWN_KEYS if key != "loss_mask"):
        hidden = hidden | ~documents.real
    for name in ("labels", "shift_labels", "loss_mask"):
        if batch.get(name) is not None and batch[name].shape != hidden.shape:
            raise ValueError(
                f"`{name}` has shape {tuple(batch[name].shape)}, but the tokens have {tuple(hidden.shape)}. "
                "Give one value for each token."
            )
    if batch.get("loss_mask") is not None:
        mask = batch["loss_mask"].cpu()
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError(
                "`loss_mask` holds values other than 0 and 1. Give weights another name, for your own loss."
            )
        hidden = hidden | (mask == 0)
    for name, where in (("labels", hidden), ("shift_labels", shift(hidden, False))):
        if batch.get(name) is not None and where.any():
            out[name] = batch[name].masked_fill(where.to(batch[name].device), IGNORE)
    return out


def model_inputs(batch: Mapping[str, Any], documents: Documents, device: torch.device) -> Batch:
    """Return a copy in which `attention_mask` and `position_ids` say all that our own keys said."""
    out = {key: value for key, value in batch.items() if key not in OWN_KEYS}
    # With a mask, transformers does not look for documents itself.
    if documents.packed or not documents.real.all():
        out["attention_mask"] = documents.real.to(device, torch.long)
    if documents.packed and out.get("position_ids") is None:
        out["position_ids"] = documents.offsets.clamp(min=0).to(device)
    return out
