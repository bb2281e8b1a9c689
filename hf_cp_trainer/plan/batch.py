"""Reading and checking a batch, and turning its keys into those that any model understands."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.plan.boundaries import PACKING_KEYS, SegmentCache, read_segments
from hf_cp_trainer.plan.segments import Segments

IGNORE = -100
OWN_KEYS = ("loss_mask", "padding_mask", *PACKING_KEYS)  # read here, and not shown to transformers' models
LABEL_KEYS = ("labels", "shift_labels", "loss_mask")
MEDIA_STATES = "cross_attention_states"  # media that the decoder attends to, and that are no tokens of the row
# What our own padding holds. Every other key repeats its row's last token, which is always a valid value.
FILLS = {"labels": IGNORE, "shift_labels": IGNORE, "attention_mask": 0, "loss_mask": 0, "padding_mask": True}

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Conventions:
    """How a model reads a batch."""

    next_token: bool = True  # `labels` are next-token targets
    any_labels: bool = False  # the user's `forward` may also take labels of another kind, such as one for each row
    scores_padding: bool = True  # as in transformers, `attention_mask` alone hides no label
    own_padding_mask: bool = False  # it names a `padding_mask`, which for some audio models is that of the sound

    def shifts(self, inputs: Mapping[str, Any]) -> bool:
        """Whether these labels are next-token targets."""
        labels, tokens = inputs.get("labels"), tokens_of(inputs)
        if not isinstance(labels, Tensor) or tokens is None:
            return self.next_token and getattr(labels, "ndim", 2) == 2
        one_for_each_token = labels.numel() == tokens.shape[:2].numel() and labels.shape[-1:] >= tokens.shape[1:2]
        return self.next_token and (one_for_each_token or (labels.ndim == 2 and not self.any_labels))


@dataclass(frozen=True)
class Batch:
    """The inputs of one call, read and checked."""

    inputs: Inputs  # for any model: `attention_mask`, `position_ids` and the labels say all that our own keys said
    labelled: Inputs  # as given, but that the labels alone say what is scored
    segments: Segments
    targets: Tensor | None  # what each token must predict, if the labels are next-token targets

    def with_inputs(self, changes: Mapping[str, Any], without: Container[str] = ()) -> "Batch":
        inputs = {key: value for key, value in self.inputs.items() if key not in without}
        return replace(self, inputs=inputs | dict(changes))


def parse_batch(given: Mapping[str, Any], conventions: Conventions, cache: SegmentCache | None = None) -> Batch:
    """Read and check a batch. Raise `ValueError` if it is malformed or contradicts itself.

    Args:
        given: The model's keyword arguments.
        conventions: How that model reads them.
        cache: Segments that may have been read already.
    """
    tokens, labelled, of_sound = _some_tokens(given), dict(given), {}
    mask = given.get("padding_mask")
    if conventions.own_padding_mask and mask is not None and mask.shape != tokens.shape[:2]:
        of_sound["padding_mask"] = labelled.pop("padding_mask")
    batch_size, length = tokens.shape[:2]
    segments = (cache.read if cache else read_segments)(labelled, (batch_size, length))
    shifts = conventions.shifts(given)
    flat = {key: labelled[key].shape for key in LABEL_KEYS if shifts and _is_flat(labelled.get(key), segments)}
    labelled |= {key: labelled[key].reshape(segments.shape) for key in flat}
    if shifts:
        labelled |= _masked_labels(labelled, segments, conventions.scores_padding)
    elif labelled.get("loss_mask") is not None and labelled.get("labels") is not None:
        labelled |= _masked_labels(labelled, replace(segments, starts=torch.zeros_like(segments.starts)), True)
    inputs = {key: value for key, value in labelled.items() if key not in OWN_KEYS}
    if (
        segments.is_packed or not segments.non_padding.all()
    ):  # with a mask, transformers does not look for documents itself
        inputs["attention_mask"] = segments.non_padding.to(tokens.device, torch.long)
    if segments.is_packed and inputs.get("position_ids") is None:
        inputs["position_ids"] = segments.offsets.clamp(min=0).to(tokens.device)
    targets = targets_of(labelled) if shifts else None
    as_given = {key: labelled[key].reshape(shape) for key, shape in flat.items()}
    inputs |= as_given if conventions.any_labels else {}
    return Batch(inputs | of_sound, labelled | of_sound | as_given, segments, targets)


def _is_flat(labels: Any, segments: Segments) -> bool:
    """Whether there is a label for each token, in another shape, such as `[length]`."""
    return isinstance(labels, Tensor) and labels.ndim != 2 and labels.numel() == segments.non_padding.numel()


def media_keys(inputs: Mapping[str, Any]) -> list[str]:
    """Return the keys that hold pixels, sound or features."""
    return sorted(key for key, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1)


def has_tokens(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("input_ids") is not None or inputs.get("inputs_embeds") is not None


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


def segments_of(batch: Mapping[str, Any]) -> Segments:
    rows, length = _some_tokens(batch).shape[:2]
    return read_segments(batch, (rows, length))


def _some_tokens(batch: Mapping[str, Any]) -> Tensor:
    tokens = tokens_of(batch)
    if tokens is None:
        raise ValueError("The batch has neither `input_ids` nor `inputs_embeds`. Give exactly one of them.")
    return tokens


def check_range(name: str, ids: Tensor, size: int) -> None:
    """On a GPU, the kernel that met such a value would end the process."""
    if size and len(wrong := ids[(ids < 0) | (ids >= size)]):
        raise ValueError(
            f"`{name}` holds {wrong[0].item()}, which is outside the model's vocabulary of {size}. Use the model's own "
            "tokenizer or call `resize_token_embeddings`, and give -100 as the label of a token that is not scored."
        )


def shift(labels: Tensor, fill: int = IGNORE) -> Tensor:
    """Align each label with the token that predicts it."""
    return F.pad(labels[..., 1:], (0, 1), value=fill)


def targets_of(batch: Mapping[str, Any]) -> Tensor | None:
    """Return what each token must predict."""
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    return None if batch.get("labels") is None else shift(batch["labels"])


def labels_for(targets: Tensor) -> Tensor:
    """The reverse of `shift`, but for each row's last target, which no label can hold."""
    return F.pad(targets[:, :-1], (1, 0), value=IGNORE)


def _masked_labels(batch: Mapping[str, Any], segments: Segments, scores_padding: bool) -> Inputs:
    """Return the labels that change. Padding that is declared by one of our own keys is never scored."""
    hidden = segments.starts
    if segments.is_packed:  # nor is the first document scored from left padding
        hidden = hidden | ((segments.offsets == 0) & ~segments.non_padding[:, :1])
    if not scores_padding or any(batch.get(key) is not None for key in OWN_KEYS if key != "loss_mask"):
        hidden = hidden | ~segments.non_padding
    for name in LABEL_KEYS:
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
    return {
        name: batch[name].masked_fill(where.to(batch[name].device), IGNORE)
        for name, where in (("labels", hidden), ("shift_labels", shift(hidden, False)))
        if batch.get(name) is not None and where.any()
    }
