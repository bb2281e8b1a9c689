"""Working on the features in a tower's output, whatever class that has.

A tower is a vision or audio encoder. It encodes *items*, such as images or frames, a *run* of consecutive ones at a
time. An item's *cost* is its relative size.

*Features* are a tensor with the items' vectors in order along its first axis, or a tuple of such tensors, called
*entries*: one for each image or video. An output is features, or a mapping with features in some of its fields:

    BaseModelOutputWithDeepstackFeatures(
        pooler_output=(first_video, second_video),      features with two entries
        deepstack_features=[layer_8, layer_16],         features for each of two layers
    )
"""

from collections.abc import Callable, Container, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.model.families import Items

Features = Tensor | Sequence[Tensor]
TowerOutput = Any  # `Features`, or a mapping of any class, such as a `ModelOutput`

PER_LAYER_FIELDS = ("deepstack_features", "hidden_states")  # a sequence in any other field is one of entries


def map_features(
    function: Callable[..., Features], outputs: Sequence[TowerOutput], fields: Container[str]
) -> TowerOutput:
    """Combine outputs of the same structure into one.

    Args:
        function: Called for each place that holds features, with that place's features from each of the outputs.
        outputs: One or more.
        fields: Those to keep, if the outputs are mappings.
    """
    first = outputs[0]
    if first is None:
        return None
    if not isinstance(first, Mapping):
        return function(*outputs)
    result: TowerOutput = type(first)()
    for name, value in first.items():
        if name not in fields or value is None:
            continue
        values = [output[name] for output in outputs]
        if name in PER_LAYER_FIELDS and not isinstance(value, Tensor):
            result[name] = type(value)(map_features(function, layer, ()) for layer in zip(*values, strict=True))
        else:
            result[name] = function(*values)
    return result


def list_features(output: TowerOutput, fields: Container[str]) -> list[Features]:
    """Return all the features in an output, in the order in which `map_features` visits them."""
    found = []

    def collect(features: Features) -> Features:
        found.append(features)
        return features

    map_features(collect, [output], fields)
    return found


def concatenate_features(*runs: Features) -> Features:
    """Join the features of consecutive runs of items: tensors into a tensor, and entries into a tuple of entries."""
    if isinstance(runs[0], Tensor):
        return as_tensor(runs)  # type: ignore[arg-type]
    return tuple(entry for run in runs for entry in run)


def as_tensor(features: Features) -> Tensor:
    """Return features as one tensor. A single entry is not copied."""
    if isinstance(features, Tensor):
        return features
    return features[0] if len(features) == 1 else torch.cat(tuple(features))


def entry_lengths(items: Items, run_entry_lengths: list[int]) -> list[int]:
    """Return the lengths of the entries that the tower would give for all the items at once.

    Those differ from the runs' entries if the items are frames, since a run can end in the middle of a video.

    Args:
        items: All the items.
        run_entry_lengths: The lengths of the entries that the runs gave, in order.
    """
    if items.entries is None:
        return run_entry_lengths
    has_entry_per_item = len(run_entry_lengths) == len(items.costs)
    relative_lengths = run_entry_lengths if has_entry_per_item else items.costs
    item_offsets = list(accumulate(relative_lengths, initial=0))
    total_length = sum(run_entry_lengths)
    first_items = accumulate(items.entries, initial=0)
    entry_offsets = [item_offsets[item] * total_length // item_offsets[-1] for item in first_items]
    return [stop - start for start, stop in pairwise(entry_offsets)]


def regroup_entries(items: Items, features: Features) -> Features:
    """Cut the concatenated features of all runs into the entries that the tower would give for all items at once."""
    if isinstance(features, Tensor) or items.entries is None:
        return features
    return as_tensor(features).split(entry_lengths(items, list(map(len, features))))
