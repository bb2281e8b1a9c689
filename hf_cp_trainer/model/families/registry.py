"""The public registry of model families."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor, nn

Arguments = Mapping[str, Any]  # a call's arguments, by name


@dataclass(frozen=True)
class Items:
    """A tower's input as a list of items, none of which affects another's features.

    An item is an image, a tile, a group of frames or an audio clip. Each rank encodes a run of consecutive items, and
    the runs have about equal costs. The first axis of the tower's output must list the items' features in order, and
    its other axes must be the same for every run.

    Example:
        ```python
        def by_image(arguments):
            pixels = arguments["pixel_values"]  # [images, channels, height, width]
            return Items(costs=[1] * len(pixels), take=lambda start, stop: {"pixel_values": pixels[start:stop]})
        ```

    Attributes:
        costs: The work that each item takes, in any unit, such as its number of patches.
        take: Given `start` and `stop`, returns the arguments that must change to encode only those items. It must
            return every tensor argument that has an entry for each item.
        proportional: Whether the length of a run's output is proportional to its cost. The ranks then need not tell
            each other their lengths.
        outputs: The fields of the tower's output that the model reads. The others will be `None`.
        entries: The number of items in each video, if the items are frames and the output is a tuple with an entry
            for each video. The length of a run's output must then be proportional to its cost, unless the run
            returns an entry for each item.
    """

    costs: Sequence[int]
    take: Callable[[int, int], Arguments]
    proportional: bool = False
    outputs: tuple[str, ...] = ("pooler_output", "deepstack_features")
    entries: Sequence[int] | None = None


Splitter = Callable[[Arguments], Items]  # splits the arguments of a call of a tower


@dataclass(frozen=True, kw_only=True)
class Family:
    """What context parallelism must be told about a model type. Most types need nothing.

    Give it to `register_family`, and then check the model with `verify`.

    Attributes:
        towers: The splitters by which the ranks share the towers' work. A key is `"get_image_features"`,
            `"get_video_features"` or `"get_audio_features"`. Its splitter takes that method's arguments by name, and
            returns `Items`. A registered splitter is trusted, and gets no trial.
        embed: For a decoder that merges media itself. Given the decoder and its arguments by name, returns the
            arguments to call it with instead, which include `inputs_embeds`.
        query_scale: For attention that scales its queries by `arange(length)` and not by `position_ids`. Given the
            attention module and a tensor of token indices, returns the scale that the module applies at each index,
            or `None` if it applies none.
        inline_loss: Whether the model's `forward` computes next-token cross-entropy itself, over the tokens that are
            not padding, and does not call `loss_function`. The chunked loss then takes its place.
        halo: For modules that read a few earlier tokens, and take and return `[batch, length, ...]`. Given each module
            in the decoder's layers, returns how many earlier tokens it reads, or 0 if it is no such module.
    """

    towers: Mapping[str, Splitter] = field(default_factory=dict)
    embed: Callable[[nn.Module, Arguments], Arguments] | None = None
    query_scale: Callable[[nn.Module, Tensor], Tensor | None] | None = None
    inline_loss: bool = False
    halo: Callable[[nn.Module], int] | None = None


_FAMILIES: dict[str, Family] = {}


def register_family(model_type: str, family: Family) -> None:
    """Describe a model type to context parallelism. Call it on every rank, before building the trainer.

    It replaces all that was registered for this type, a built-in family included. A model that contains models of
    other types gets their descriptions too, and the outermost one that sets a field decides it.

    Args:
        model_type: The `config.model_type` of the models to describe.
        family: The description.

    Raises:
        TypeError: `model_type` is not a string, or `family` is not a `Family`.
    """
    if not isinstance(model_type, str) or not isinstance(family, Family):
        raise TypeError("Give a model type and a `Family`, as in `register_family('my_vlm', Family(towers=...))`.")
    _FAMILIES[model_type] = family


def family_of(model_types: Iterable[str]) -> Family:
    """Merge the families of nested models, given from the outermost. The first that sets a field decides it."""
    families = [_FAMILIES[model_type] for model_type in model_types if model_type in _FAMILIES]
    merged: dict[str, Any] = {}
    for family in families:
        for attribute in fields(Family):
            if value := getattr(family, attribute.name):
                merged.setdefault(attribute.name, value)
    return Family(**merged)
