"""Finding the parts of a model: its decoder, the modules around that, its head and its towers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hf_cp_trainer.compat.transformers import has_standard_loss, shifts_labels
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.families import Family, family_of
from hf_cp_trainer.model.introspection import is_custom, is_peft_code, modeling_files, parameters
from hf_cp_trainer.plan.batch import Conventions

T = TypeVar("T")


@dataclass(frozen=True)
class ModelParts:
    """Where a model's parts are, found from its structure alone."""

    chain: list[nn.Module]  # from the trainer's model down to the decoder
    layers: nn.Module  # the container of the decoder's layers
    outer: PreTrainedModel  # the outermost Hugging Face model
    config: Any  # the decoder's
    family: Family
    _found: dict[Any, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, model: nn.Module) -> "ModelParts":
        models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        if not models:
            raise UnsupportedError(
                f"{type(model).__name__} holds no `PreTrainedModel`, so its attention cannot be replaced. "
                "Wrap a Hugging Face decoder, or use `transformers.Trainer`."
            )
        outer = models[0]
        if outer is not model:  # a wrapper may also hold a tower or a teacher
            outer = max(models, key=lambda x: (_reads_text(x), any(p.requires_grad for p in x.parameters())))
        if outer.config.is_encoder_decoder:
            raise UnsupportedError(
                f"{type(outer).__name__} is an encoder-decoder model, and context parallelism supports decoder-only "
                "ones. Use `transformers.Trainer`."
            )
        config = outer.config.get_text_config()
        paths = [path for path in _layer_containers(model, config.model_type, (), False) if outer in path]
        # The layers are the largest container. The decoder is the nearest module above it that takes tokens.
        path = max(paths, key=lambda path: sum(p.numel() for p in path[-1].parameters()), default=())
        takers = [
            i for i, module in enumerate(path) if {"input_ids", "inputs_embeds"} & parameters(module.forward).keys()
        ]
        if not takers or any(module is _head(outer) for module in path[takers[-1]].children()):
            raise UnsupportedError(
                f"{type(outer).__name__} has no decoder apart from its head: a module that takes `input_ids` or "
                "`inputs_embeds` and runs a list of layers. Use `transformers.Trainer`."
            )
        chain = [module for module in path[: takers[-1] + 1] if not isinstance(module, nn.ModuleList | nn.ModuleDict)]
        models = [module for module in chain if isinstance(module, PreTrainedModel)]
        family = family_of(module.config.model_type for module in models)
        return cls(chain, path[-1], outer, models[-1].config, family)

    @property
    def model(self) -> nn.Module:
        return self.chain[0]

    @property
    def decoder(self) -> nn.Module:
        return self.chain[-1]

    @property
    def conventions(self) -> Conventions:
        return Conventions(
            next_token=self.head is not None and shifts_labels(self.outer),
            any_labels=bool(self.custom),
            scores_padding=not self.family.inline_loss,
            own_padding_mask="padding_mask" in parameters(self.outer.forward),
        )

    @property
    def head(self) -> nn.Module | None:
        return _head(self.outer)

    @property
    def embedding(self) -> nn.Module | None:
        try:
            return self.decoder.get_input_embeddings()  # type: ignore[operator]
        except (AttributeError, NotImplementedError):
            return None

    @property
    def custom(self) -> list[nn.Module]:
        """The modules of the chain whose `forward` is the user's."""
        return [module for module in self.chain if is_custom(module)]

    @property
    def wrappers(self) -> list[nn.Module]:
        """The user's own modules around the model. What they do with labels and outputs is unknown."""
        above = self.chain[: self.chain.index(self.outer)]
        return [module for module in above if not is_peft_code(module)]

    @property
    def has_standard_loss(self) -> bool:
        return self.head is not None and has_standard_loss(self.outer)

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", 0)

    def find(self, search: Callable[["ModelParts"], T]) -> T:
        """Return `search(self)`. Walking a large model takes milliseconds, so the result is kept until it changes."""
        if search not in self._found:
            self._found[search] = search(self)
        return self._found[search]

    def notice_changes(self) -> None:
        """Forget what was found, if a module, its class or its `forward` has been replaced since the last call."""
        modules = [self.model]
        for module in modules:
            modules.extend(module.children())
        structure = [(module, type(module), vars(module).get("forward")) for module in modules]
        if self._found.get("structure") != structure:
            self._found.clear()
            self._found["structure"] = structure

    def below(self, module: nn.Module) -> list[nn.Module]:
        """The chain from `module` down."""
        return self.chain[self.chain.index(module) :]

    def decoder_configs(self) -> list[Any]:
        """The configs from which the decoder's masks and attention are chosen, and no tower's."""
        configs = [self.config, self.outer.config.get_text_config()]
        configs += [vars(module).get("config") for module in self.find(layer_modules)]
        return list({id(config): config for config in configs if config is not None}.values())

    def encoders(self) -> list[nn.Module]:
        """What turns tokens and media into the decoder's input: the embedding and the towers."""
        return [part for part in (self.embedding, *self.towers().values()) if part is not None]

    def tower_modules(self) -> list[nn.Module]:
        return [module for tower in self.towers().values() for module in tower.modules()]

    def towers(self) -> dict[str, nn.Module]:
        """The modules with parameters that hang off the chain, by name, apart from the text model's own."""
        text = {*self.chain, self.layers, self.head, self.embedding}
        holders = self.chain if self.family.embed else self.chain[:-1]
        children = {name: child for module in holders for name, child in module.named_children() if child not in text}
        return {name: child for name, child in children.items() if next(child.parameters(), None) is not None}


def decoder_modules(parts: ModelParts) -> list[nn.Module]:
    return list(parts.decoder.modules())


def layer_modules(parts: ModelParts) -> list[nn.Module]:
    return list(parts.layers.modules())


def decoder_files(parts: ModelParts) -> set[ModuleType]:
    return modeling_files(parts.decoder)


def config_size(config: Any, name: str) -> int:
    """A size that the config may lack, or give for each layer. As an attribute, one that differs would raise."""
    value = vars(config).get(config.attribute_map.get(name, name)) or 0
    return max(value) if isinstance(value, list | tuple) else value


def vocabulary(table: Any) -> int:
    """The size of a head or an embedding, or 0 if unknown. Replacing its weight leaves its attributes behind."""
    if isinstance(table, nn.Module) and is_peft_code(table):  # whose `weight` may compute, on sharded tensors
        table = next(x for x in table.modules() if not (is_peft_code(x) or isinstance(x, nn.ModuleDict)))
    shape: Any = getattr(getattr(table, "weight", None), "shape", ())
    rows = shape[0] if len(shape) == 2 and shape[1] > 1 else 0  # a quantized weight is one column
    return max(rows, getattr(table, "out_features", None) or getattr(table, "num_embeddings", 0))


def _reads_text(model: nn.Module) -> bool:
    return "input_ids" in parameters(model.forward)


def _head(model: PreTrainedModel) -> nn.Module | None:
    found = (module.get_output_embeddings() for module in model.modules() if isinstance(module, PreTrainedModel))
    return next((head for head in found if head is not None), None) if model.can_generate() else next(found)


def _layer_containers(module: nn.Module, text_type: str, path: tuple, in_text: bool) -> Iterator[tuple]:
    """Yield the path to each outermost list of modules that belongs to a text model."""
    path = (*path, module)
    if isinstance(module, PreTrainedModel):
        in_text = module.config.model_type == text_type
    if in_text and isinstance(module, nn.ModuleList | nn.ModuleDict):
        if not is_peft_code(path[-2]):  # an adapter's copy of a head may be larger than all the layers
            yield path
        return
    for child in module.children():
        yield from _layer_containers(child, text_type, path, in_text)
