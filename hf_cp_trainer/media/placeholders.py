"""Telling which placeholder tokens stand for the same media, when the merge has run on values and not on ids.

Models put a tower's features into its placeholders in order. So where the counts agree, the towers' repeated items can
be followed to their tokens. Where they do not, each placeholder is taken to be unlike any other.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

KINDS = ("image", "video", "audio")


class Repeats(NamedTuple):
    """The repetitions in one call of a tower. Both tensors are on the host, and copies have the same id.

    Args:
        items: An id for each item.
        features: An id for each feature, with any padding that the tower returns. `None` if all items were encoded.
    """

    items: Tensor
    features: Tensor | None = None


def token_sources(input_ids: Tensor, config: PreTrainedConfig, repeats: Mapping[str, Repeats]) -> Tensor | None:
    """Return an id for each token that is equal only for the same text token, or the same feature of equal media.

    Args:
        input_ids: On the host.
        config: Names the placeholders, as `image_token_id` and so on.
        repeats: By the kind of media.

    Returns:
        `None` if the batch has none of those placeholders.
    """
    tokens = input_ids.flatten()
    placeholder_ids = {kind: _placeholder_id(config, kind) for kind in KINDS}
    places = {kind: (tokens == x).nonzero()[:, 0] for kind, x in placeholder_ids.items() if x is not None}
    places = {kind: x for kind, x in places.items() if len(x)}
    if not places:
        return None
    sources = tokens.clone()
    for kind, of_kind in places.items():
        of_tower = repeats.get(kind)
        if of_tower is None and kind == "image" and "video" not in places:  # some models' videos take this placeholder
            of_tower = repeats.get("video")
        sources[of_kind] = sources.max() + 1 + _follow(of_kind, of_tower)
    return sources.view_as(input_ids)


def _placeholder_id(config: PreTrainedConfig, kind: str) -> int | None:
    """Return the token that stands for a kind of media. Some models name it in their tower's config."""
    configs = [config, *(getattr(config, name) for name in config.sub_configs)]
    ids = (getattr(x, f"{kind}_token_id", None) for x in configs)
    return next((x for x in ids if x is not None), None)


def _follow(places: Tensor, repeats: Repeats | None) -> Tensor:
    """Return an id for each placeholder of one kind, given their flat indices."""
    numbers = torch.arange(len(places))
    if repeats is None:
        return numbers
    if repeats.features is not None and len(repeats.features) == len(places):
        return repeats.features
    starts_span = places.diff(prepend=places[:1]) != 1
    if len(repeats.items) == starts_span.sum():  # each item has one span of placeholders
        offsets = numbers - (numbers * starts_span).cummax(0).values
        return repeats.items[starts_span.cumsum(0) - 1] * len(places) + offsets
    return numbers
