"""Parses and checks a batch, and translates its packing and masking keys into those that any model understands."""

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
MEDIA_STATES = "cross_attention_states"  # media that the decoder attends to, and that are not tokens of the sequence
# The values of the layout's padding. Every other key repeats its sequence's last token, which is always valid.
FILLS = {"labels": IGNORE, "shift_labels": IGNORE, "attention_mask": 0, "loss_mask": 0, "padding_mask": True}

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Conventions:
    """How a model reads a batch.

    Args:
        next_token: Its `labels` are next-token targets.
        any_labels: The user's `forward` may also take labels of another kind, such as one for each sequence.
        scores_padding: As in transformers, `attention_mask` alone hides no label.
        own_padding_mask: Its `forward` names a `padding_mask`. For some audio models, that is the mask of the sound.
    """

    next_token: bool = True
    any_labels: bool = False
    scores_padding: bool = True
    own_padding_mask: bool = False

    def shifts(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the labels of this batch are next-token targets."""
        labels = inputs.get("labels")
        tokens = tokens_of(inputs)
        if not isinstance(labels, Tensor) or tokens is None:
            return self.next_token and getattr(labels, "ndim", 2) == 2
        one_per_token = labels.numel() == tokens.shape[:2].numel() and labels.shape[-1:] >= tokens.shape[1:2]
        must_be_per_token = labels.ndim == 2 and not self.any_labels  # a wrong shape is then reported
        return self.next_token and (one_per_token or must_be_per_token)


@dataclass(frozen=True)
class Batch:
    """The inputs of one call, parsed and checked.

    Args:
        inputs: For the model. They have none of `OWN_KEYS`: the mask, the positions and the labels say the same.
        labelled: The batch as it was given, but with -100 as the label of each token that is not scored.
        segments: Its documents and padding.
        targets: `[batch, length]`: what each token must predict, if the labels are next-token targets.
    """

    inputs: Inputs
    labelled: Inputs
    segments: Segments
    targets: Tensor | None

    def with_inputs(self, changes: Mapping[str, Any], without: Container[str] = ()) -> "Batch":
        """Return a copy whose `inputs` have these changes, and lack the keys in `without`."""
        inputs = {key: value for key, value in self.inputs.items() if key not in without}
        return replace(self, inputs=inputs | dict(changes))


def parse_batch(given: Mapping[str, Any], conventions: Conventions, cache: SegmentCache | None = None) -> Batch:
    """Read and check a batch. Raise `ValueError` if it is malformed or contradicts itself.

    Args:
        given: The model's keyword arguments.
        conventions: How that model reads them.
        cache: Segments that may have been read already.
    """
    tokens = _required_tokens(given)
    batch_size, length = tokens.shape[:2]
    labelled = dict(given)
    audio_mask = {}
    mask = given.get("padding_mask")
    if conventions.own_padding_mask and mask is not None and mask.shape != (batch_size, length):
        audio_mask["padding_mask"] = labelled.pop("padding_mask")
    read = cache.read if cache else read_segments
    segments = read(labelled, (batch_size, length))

    shifts = conventions.shifts(given)
    flat_shapes = {key: labelled[key].shape for key in LABEL_KEYS if shifts and _is_flat(labelled.get(key), segments)}
    labelled |= {key: labelled[key].reshape(segments.shape) for key in flat_shapes}
    if shifts:
        labelled |= _masked_labels(labelled, segments, conventions.scores_padding)
    elif labelled.get("loss_mask") is not None and labelled.get("labels") is not None:
        no_boundaries = replace(segments, starts=torch.zeros_like(segments.starts))  # no label crosses one
        labelled |= _masked_labels(labelled, no_boundaries, scores_padding=True)
    targets = targets_of(labelled) if shifts else None

    inputs = _model_inputs(labelled, segments, tokens.device)
    labels_in_given_shape = {key: labelled[key].reshape(shape) for key, shape in flat_shapes.items()}
    if conventions.any_labels:
        inputs |= labels_in_given_shape
    return Batch(inputs | audio_mask, labelled | audio_mask | labels_in_given_shape, segments, targets)


def _model_inputs(batch: Inputs, segments: Segments, device: torch.device) -> Inputs:
    """Replace `OWN_KEYS` with an `attention_mask` and `position_ids`."""
    inputs = {key: value for key, value in batch.items() if key not in OWN_KEYS}
    # A packed batch always gets a mask, since transformers then does not look for documents itself.
    if segments.is_packed or not segments.non_padding.all():
        inputs["attention_mask"] = segments.non_padding.to(device, torch.long)
    if segments.is_packed and inputs.get("position_ids") is None:
        inputs["position_ids"] = segments.offsets.clamp(min=0).to(device)
    return inputs


def _is_flat(labels: object, segments: Segments) -> bool:
    """Whether there is a label for each token, in another shape, such as `[length]`."""
    return isinstance(labels, Tensor) and labels.ndim != 2 and labels.numel() == segments.non_padding.numel()


def media_keys(inputs: Mapping[str, Any]) -> list[str]:
    """Return the keys that hold pixels, sound or features."""
    return sorted(key for key, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1)


def has_tokens(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("input_ids") is not None or inputs.get("inputs_embeds") is not None


def tokens_of(batch: Mapping[str, Any]) -> Tensor | None:
    """Return `input_ids` or `inputs_embeds`, whichever the batch has."""
    ids: Tensor | None = batch.get("input_ids")
    embeds: Tensor | None = batch.get("inputs_embeds")
    if ids is not None and embeds is not None:
        raise ValueError("The batch has both `input_ids` and `inputs_embeds`. Give exactly one of them.")
    _check_shape("input_ids", ids, axes=("batch", "length"))
    _check_shape("inputs_embeds", embeds, axes=("batch", "length", "hidden"))
    return embeds if ids is None else ids


def _check_shape(name: str, tokens: Tensor | None, axes: tuple[str, ...]) -> None:
    if tokens is not None and (tokens.ndim != len(axes) or 0 in tokens.shape):
        raise ValueError(
            f"`{name}` has shape {tuple(tokens.shape)}. Give [{', '.join(axes)}] with at least one token; "
            "a packed batch is one sequence."
        )


def segments_of(batch: Mapping[str, Any]) -> Segments:
    """Read the documents and the padding of a batch."""
    batch_size, length = _required_tokens(batch).shape[:2]
    return read_segments(batch, (batch_size, length))


def _required_tokens(batch: Mapping[str, Any]) -> Tensor:
    tokens = tokens_of(batch)
    if tokens is None:
        raise ValueError("The batch has neither `input_ids` nor `inputs_embeds`. Give exactly one of them.")
    return tokens


def check_range(name: str, ids: Tensor, size: int) -> None:
    """Refuse ids outside a vocabulary of `size`, if that is known. On a GPU they would end the process."""
    if not size:
        return
    wrong = ids[(ids < 0) | (ids >= size)]
    if len(wrong):
        raise ValueError(
            f"`{name}` holds {wrong[0].item()}, which is outside the model's vocabulary of {size}. Use the model's own "
            "tokenizer or call `resize_token_embeddings`, and give -100 as the label of a token that is not scored."
        )


def shift(labels: Tensor, fill: int = IGNORE) -> Tensor:
    """Align each label with the token that predicts it."""
    return F.pad(labels[..., 1:], (0, 1), value=fill)


def targets_of(batch: Mapping[str, Any]) -> Tensor | None:
    """Return what each token must predict."""
    given: Tensor | None = batch.get("shift_labels")
    if given is not None:
        return given
    return None if batch.get("labels") is None else shift(batch["labels"])


def labels_for(targets: Tensor) -> Tensor:
    """Undo `shift`. Each sequence's last target is dropped, since no label can hold it."""
    return F.pad(targets[:, :-1], (1, 0), value=IGNORE)


def _masked_labels(batch: Mapping[str, Any], segments: Segments, scores_padding: bool) -> Inputs:
    """Return `labels` and `shift_labels` with -100 at the tokens that are not scored, if that changes them."""
    for name in LABEL_KEYS:
        if batch.get(name) is not None and batch[name].shape != segments.shape:
            raise ValueError(
                f"`{name}` has shape {tuple(batch[name].shape)}, but the tokens have {segments.shape}. "
                "Give one value for each token."
            )
    unscored = _unscored_tokens(batch, segments, scores_padding)
    masks = {"labels": unscored, "shift_labels": shift(unscored, fill=False)}
    return {
        name: batch[name].masked_fill(mask.to(batch[name].device), IGNORE)
        for name, mask in masks.items()
        if batch.get(name) is not None and mask.any()
    }


def _unscored_tokens(batch: Mapping[str, Any], segments: Segments, scores_padding: bool) -> Tensor:
    """Return `[batch, length]`: true for each token whose label must be ignored."""
    unscored = segments.starts  # a document's first token would be predicted from the document before
    if segments.is_packed:  # or from left padding
        has_left_padding = ~segments.non_padding[:, :1]
        unscored = unscored | ((segments.offsets == 0) & has_left_padding)
    declares_padding = any(batch.get(key) is not None for key in ("padding_mask", *PACKING_KEYS))
    if declares_padding or not scores_padding:
        unscored = unscored | ~segments.non_padding
    if batch.get("loss_mask") is not None:
        mask = batch["loss_mask"].cpu()
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError(
                "`loss_mask` holds values other than 0 and 1. Give weights another name, for your own loss."
            )
        unscored = unscored | (mask == 0)
    return unscored
