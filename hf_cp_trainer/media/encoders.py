"""Finding the places in a model at which media become features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_cp_trainer.model.parts import ModelParts

METHODS = ("get_image_features", "get_video_features", "get_audio_features")


@dataclass(frozen=True)
class Encoder:
    """A place at which media can be divided: a `get_*_features` method, or else a tower's own `forward`."""

    owner: Any
    name: str
    kind: str  # image, video or audio
    towers: list[nn.Module]

    def modules(self) -> list[nn.Module]:
        return [module for tower in self.towers for module in tower.modules()]


def encoders(parts: ModelParts) -> list[Encoder]:
    # The innermost model with a method does the work; outer ones pass the call on.
    owners = {name: module for module in parts.chain for name in METHODS if hasattr(type(module), name)}
    found, towers = [], parts.towers()
    for name, owner in owners.items():
        kind = name.split("_")[1]
        found.append(
            Encoder(owner, name, kind, [x for path, x in towers.items() if ("audio" in path) == (kind == "audio")])
        )
    for name, tower in towers.items():
        for path, model in _outermost_models(tower, name):
            found.append(Encoder(model, "forward", "audio" if "audio" in path else "image", [model]))
    return found


def _outermost_models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, PreTrainedModel):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _outermost_models(child, f"{path}.{name}")


def projectors(parts: ModelParts) -> list[nn.Module]:
    """The parts beside the towers, to which a model without a `get_*_features` method hands their output."""
    return [x for x in parts.towers().values() if not any(isinstance(y, PreTrainedModel) for y in x.modules())]
