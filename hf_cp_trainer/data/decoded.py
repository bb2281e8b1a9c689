"""Decoding and processing the media that several examples of a batch have in common only once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.data.conversation import Part
from hf_cp_trainer.data.packing import TOKEN_KEYS
from hf_cp_trainer.data.prefixes import media_key
from hf_cp_trainer.data.processing import ProcessorCall
from hf_cp_trainer.plan.batch import Inputs


class _Processed(NamedTuple):
    """What a processor has made of an example's media."""

    inputs: Inputs  # all but the per-token keys
    num_placeholders: int


class DecodedMedia:
    """The media of one batch so far, by their `media_key`."""

    def __init__(self) -> None:
        self._loaded: dict[bytes, list[object]] = {}
        self._processed: dict[bytes, _Processed] = {}

    def load(self, parts: list[Part], load: Callable[[list[Part]], list[object]]) -> list[object]:
        """Return `load(parts)`, or its result for the row before if that had the same media."""
        key = media_key(parts)
        if key not in self._loaded:
            self._loaded = {key: load(parts)}  # images at full size are too large to keep for the batch
        return self._loaded[key]

    def process(self, parts: list[Part], call: ProcessorCall, media_ids: Tensor) -> Inputs:
        """Return `call.inputs()`. An example with the same `parts` as an earlier one gets that one's tensors."""
        key = media_key(parts)
        if earlier := self._processed.get(key):
            tokens = call.tokens()
            if _count_placeholders(tokens, media_ids) == earlier.num_placeholders:  # a budget may depend on the text
                return tokens | earlier.inputs
        inputs = call.inputs()
        media = {name: x for name, x in inputs.items() if name not in TOKEN_KEYS}
        if parts and not any(_is_per_token(x, inputs) for x in media.values()):
            self._processed[key] = _Processed(media, _count_placeholders(inputs, media_ids))
        return inputs


def _count_placeholders(inputs: Inputs, media_ids: Tensor) -> int:
    return int(torch.isin(inputs["input_ids"], media_ids).sum())


def _is_per_token(x: object, inputs: Inputs) -> bool:
    """Whether an output of the processor depends on the text, as a cross-attention mask does."""
    return isinstance(x, Tensor) and len(inputs["input_ids"]) in x.shape[1:] and len(x) == 1
