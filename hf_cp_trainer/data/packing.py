"""Joining processor outputs, media included: packed into one sequence, or padded."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from hf_cp_trainer.distributed.on_host import MEDIA_WORDS
from hf_cp_trainer.distributed.repeated import RepeatedMedia
from hf_cp_trainer.plan.batch import IGNORE

TOKEN_KEYS = ("input_ids", "labels", "loss_mask", "token_type_ids", "mm_token_type_ids")
PADDED_WITH_MINUS_ONE = ("image_position_ids", "video_position_ids")


class PackingCollator:
    """Flattens examples into one sequence whose `position_ids` restart at each example.

    An example is what a tokenizer or processor returns for one conversation, as lists or tensors, with or without a
    batch axis of one on its per-token keys. Examples may have different media, or none. Padding is dropped. An example
    without `labels` is scored on all its tokens. One whose `position_ids` restart is a pack already, and stays one.

    Args:
        share_media: Store the pixels or the sound only once, if several examples hold the very same tensor. The batch
            then has a tensor that stands for the repetitions, and that cannot be changed in place.
    """

    share_media: bool = False  # also for a subclass whose `__init__` does not call this one

    def __init__(self, share_media: bool = False) -> None:
        self.share_media = share_media

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not examples:
            raise ValueError("`PackingCollator` got no examples.")
        documents = [_tokens(number, example) for number, example in enumerate(examples)]
        batch: dict[str, Any] = {}
        for key in (*TOKEN_KEYS, "position_ids"):
            if any(key in document for document in documents):
                fill = int(key == "loss_mask")
                batch[key] = torch.cat([_values(document, key, fill) for document in documents])[None]
        return batch | _joined_media(examples, without=(*batch, "attention_mask"), share=self.share_media)


def padded_batch(examples: Sequence[Mapping[str, Any]], pad_id: int, share_media: bool = False) -> dict[str, Any]:
    """Return a batch with a sequence for each example, padded on the right. The examples have no batch axis."""
    sequences = [dict(example, attention_mask=torch.ones_like(example["input_ids"])) for example in examples]
    padding = {"input_ids": pad_id, "labels": IGNORE}
    batch = {}
    for key in (*TOKEN_KEYS, "attention_mask"):
        if any(key in sequence for sequence in sequences):
            values = [_values(sequence, key, fill=0) for sequence in sequences]
            batch[key] = pad_sequence(values, batch_first=True, padding_value=padding.get(key, 0))
    return batch | _joined_media(examples, without=batch, share=share_media)


def _values(example: Mapping[str, Tensor], key: str, fill: int) -> Tensor:
    """Return an example's value for each token, which is `fill` if it lacks the key."""
    return example[key] if key in example else torch.full_like(example["input_ids"], fill)


def _joined_media(examples: Sequence[Mapping[str, Any]], without: Container[str], share: bool) -> dict[str, Any]:
    """Join all the examples' keys but those in `without`."""
    keys = dict.fromkeys(
        key for example in examples for key, x in example.items() if key not in without and x is not None
    )
    return {key: _media(key, [x[key] for x in examples if x.get(key) is not None], examples, share) for key in keys}


def _tokens(number: int, example: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return an example's per-token keys without padding, with `labels` and `position_ids`."""
    if example.get("input_ids") is None:
        raise ValueError(f"Example {number} of the batch has no `input_ids`. Run the processor before the collator.")
    found = {
        key: torch.as_tensor(example[key]) for key in (*TOKEN_KEYS, "attention_mask") if example.get(key) is not None
    }
    found = {key: x[0] if x.ndim == 2 and len(x) == 1 else x for key, x in found.items()}
    for key, x in found.items():
        if x.ndim != 1 or len(x) != len(found["input_ids"]) or not len(x):
            raise ValueError(
                f"`{key}` of example {number} of the batch has shape {tuple(x.shape)}. Give one conversation, with at "
                "least one token and one value for each."
            )
    found["is_first"] = _document_starts(example.get("position_ids"), len(found["input_ids"]))
    if (mask := found.pop("attention_mask", None)) is not None:
        found = {key: x[mask.bool()] for key, x in found.items()}
    places = torch.arange(len(found["input_ids"]))
    positions = places - (places * found.pop("is_first")).cummax(0).values
    labels = found.get("labels", found["input_ids"]).masked_fill(positions == 0, IGNORE)
    return found | {"labels": labels, "position_ids": positions}


def _document_starts(position_ids: Tensor | Sequence[int] | None, length: int) -> Tensor:
    """Return where an example's own positions restart, if it has one for each token."""
    positions = torch.as_tensor(() if position_ids is None else position_ids).flatten()
    return positions == 0 if len(positions) == length else torch.zeros(length, dtype=torch.bool)


def _media(key: str, values: list[Any], examples: Sequence[Mapping[str, Any]], share: bool) -> Any:
    """Join the values of one key along their first axis, and pad the others to one size."""
    if all(isinstance(value, bool | str) for value in values):  # an option of the model
        if len(set(values)) > 1:
            raise ValueError(f"The examples disagree on `{key}`, so they cannot share a sequence. Pack them apart.")
        return values[0]
    # The examples' values without repetitions, and which of them each example has.
    shares = share and any(word in key for word in MEDIA_WORDS)
    identities = [id(value) if shares else number for number, value in enumerate(values)]
    distinct = dict(zip(identities, values, strict=True))
    numbers = {identity: number for number, identity in enumerate(distinct)}
    tensors = [torch.atleast_1d(torch.as_tensor(value)) for value in distinct.values()]
    if len({x.ndim for x in tensors}) > 1:
        raise ValueError(f"The examples' `{key}` have different numbers of axes. Use one processor for all of them.")
    # Some processors group images by sequence, as [1, images, ...]. The one sequence then has all the images.
    by_sequence = key in ("pixel_values", "pixel_attention_mask") and any(
        example.get("pixel_values") is not None
        and example.get("image_sizes") is None
        and torch.as_tensor(example["pixel_values"]).ndim == 5
        for example in examples
    )
    tensors = [x.flatten(0, 1) for x in tensors] if by_sequence else tensors
    sizes = [max(x.shape[axis] for x in tensors) for axis in range(1, tensors[0].ndim)]

    def pad(x: Tensor) -> Tensor:
        widths = [n for size, have in zip(sizes[::-1], x.shape[:0:-1], strict=True) for n in (0, size - have)]
        return F.pad(x, widths, value=-1 if key in PADDED_WITH_MINUS_ONE else 0) if any(widths) else x

    joined: Tensor
    if len(tensors) < len(values):
        joined = RepeatedMedia.concatenate([pad(x) for x in tensors], [numbers[x] for x in identities])
    else:
        joined = tensors[0] if len(tensors) == 1 else torch.cat([pad(x) for x in tensors])
    return joined[None] if by_sequence else joined
