"""Finding the functions of a model that turn media into features."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from hf_cp_trainer.model.parts import ModelParts

FEATURE_METHODS = {"get_image_features": "image", "get_video_features": "video", "get_audio_features": "audio"}


@dataclass(frozen=True)
class Encoder:
    """A method whose calls can be split into items: a model's `get_*_features`, or a tower's own `forward`.

    Args:
        owner: The module that has the method.
        name: The method's name.
        kind: `"image"`, `"video"` or `"audio"`.
        towers: The towers and projectors that it may call.
    """

    owner: nn.Module
    name: str
    kind: str
    towers: list[nn.Module]

    def modules(self) -> list[nn.Module]:
        """Return the towers and all the modules inside them."""
        return [module for tower in self.towers for module in tower.modules()]


def find_encoders(parts: ModelParts) -> list[Encoder]:
    """Return the model's `get_*_features` methods, and then the `forward` of each Hugging Face model in a tower."""
    towers = parts.towers()
    audio_towers = [tower for name, tower in towers.items() if "audio" in name]
    vision_towers = [tower for name, tower in towers.items() if "audio" not in name]
    # The innermost model with a method does the work, and the outer ones pass the call on.
    owners = {name: module for module in parts.chain for name in FEATURE_METHODS if hasattr(type(module), name)}

    encoders = []
    for name, owner in owners.items():
        kind = FEATURE_METHODS[name]
        encoders.append(Encoder(owner, name, kind, audio_towers if kind == "audio" else vision_towers))
    for name, tower in towers.items():
        for path, model in _outermost_models(tower, name):
            kind = "audio" if "audio" in path else "image"
            encoders.append(Encoder(model, "forward", kind, [model]))
    return encoders


def _outermost_models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the dotted path and the module of each Hugging Face model in `module` that is not inside another."""
    if isinstance(module, PreTrainedModel):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _outermost_models(child, f"{path}.{name}")


def find_projectors(parts: ModelParts) -> list[nn.Module]:
    """Return the plain modules beside the towers. A model without `get_*_features` gives them the towers' output."""
    return [part for part in parts.towers().values() if not any(isinstance(x, PreTrainedModel) for x in part.modules())]
