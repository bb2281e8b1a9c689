"""The public registry of model families."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Items:
    """The input of a tower as a list of items, none of which affects another's features.

    Args:
        costs: The work that each item takes, in any unit.
        take: Given `start` and `stop`, returns the arguments that must change to encode only those items.
        proportional: Whether an item's count of feature rows is proportional to its cost. This saves one exchange.
        outputs: The fields of the tower's output that the model reads.
        entries: For an output that is a tuple with an entry for each video, if the items are frames: how many items
            each entry has. A run's rows must be proportional to its costs, unless it returns an entry for each item.
    """

    costs: Sequence[int]
    take: Callable[[int, int], Mapping[str, Any]]
    proportional: bool = False
    outputs: tuple[str, ...] = ("pooler_output", "deepstack_features")
    entries: Sequence[int] | None = None


@dataclass(frozen=True, kw_only=True)
class Family:
    """What context parallelism needs to be told about a model type. Most types need nothing.

    Args:
        towers: For each `get_*_features` method whose work can be shared, a function from its named arguments to
            `Items`.
        embed: For a decoder that merges media itself. Given the decoder and its named arguments, returns the arguments
            to call it with instead, with `inputs_embeds`.
        query_scale: For attention that scales queries by `arange(length)` and not by `position_ids`. Given the
            attention module and token numbers, returns the scale that it applies to each, or `None`.
        inline_loss: The model's `forward` spells out next-token cross-entropy over the tokens that are not padding,
            instead of calling `loss_function`. The chunked loss then takes its place.
        halo: For modules that look a few tokens back, and take and return `[rows, tokens, ...]`. Given each module of
            the layers, returns how many earlier tokens it reads, or 0 if it is no such module.
    """

    towers: Mapping[str, Callable[[Mapping[str, Any]], Items]] = field(default_factory=dict)
    embed: Callable[[nn.Module, Mapping[str, Any]], Mapping[str, Any]] | None = None
    query_scale: Callable[[nn.Module, Tensor], Tensor | None] | None = None
    inline_loss: bool = False
    halo: Callable[[nn.Module], int] | None = None


_FAMILIES: dict[str, Family] = {}


def register_family(model_type: str, family: Family) -> None:
    """Describe the models whose `config.model_type` is `model_type`. Call it before building the trainer."""
    if not isinstance(model_type, str) or not isinstance(family, Family):
        raise TypeError("Give a model type and a `Family`, as in `register_family('my_vlm', Family(towers=...))`.")
    _FAMILIES[model_type] = family


def family_of(model_types: Iterable[str]) -> Family:
    """Merge the descriptions of a model and of the models inside it. The outermost wins."""
    found = [_FAMILIES[name] for name in model_types if name in _FAMILIES]
    given = {
        f.name: getattr(family, f.name) for family in found[::-1] for f in fields(Family) if getattr(family, f.name)
    }
    return Family(**given)
