"""Finding the parts of a model from its structure alone: its decoder, the modules around that, its head and its towers.

For LLaVA with LoRA, they are:

    PeftModel                               chain[0], the `model`
      LoraModel                             chain[1]
        LlavaForConditionalGeneration       chain[2], the `outer` model
          lm_head                           the `head`
          LlavaModel                        chain[3]
            vision_tower                    one of the `towers`
            multi_modal_projector           another
            LlamaModel                      chain[4], the `decoder`
              embed_tokens                  the `embedding`
              layers                        the `layers`
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_cp_trainer.compat.transformers import has_standard_loss, shifts_labels
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.families import Family, family_of
from hf_cp_trainer.model.introspection import is_custom, is_peft_code, modeling_files, parameters, trainable
from hf_cp_trainer.plan.batch import Conventions

T = TypeVar("T")
ModulePath = tuple[nn.Module, ...]  # each module is a child of the one before it


@dataclass(frozen=True)
class ModelParts:
    """Where a model's parts are.

    Args:
        chain: The modules from the trainer's model down to the decoder, without containers.
        layers: The container of the decoder's layers.
        outer: The outermost Hugging Face model.
        config: The decoder's config.
        family: What is registered for the models of the chain.
    """

    chain: list[nn.Module]
    layers: nn.Module
    outer: PreTrainedModel
    config: PreTrainedConfig
    family: Family
    _cache: dict[Hashable, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, model: nn.Module) -> "ModelParts":
        """Find the parts of a model. Raise `UnsupportedError` unless it has one decoder that can be sharded."""
        outer = _find_outer_model(model)
        path = _find_path_to_layers(model, outer)
        chain = _cut_at_decoder(path, outer)
        models = [module for module in chain if isinstance(module, PreTrainedModel)]
        family = family_of(module.config.model_type for module in models)
        return cls(chain=chain, layers=path[-1], outer=outer, config=models[-1].config, family=family)

    @property
    def model(self) -> nn.Module:
        """The module that the trainer calls."""
        return self.chain[0]

    @property
    def decoder(self) -> nn.Module:
        """The innermost module that takes tokens and runs the layers."""
        return self.chain[-1]

    @property
    def conventions(self) -> Conventions:
        """How the model reads a batch."""
        return Conventions(
            next_token=self.head is not None and shifts_labels(self.outer),
            any_labels=bool(self.custom),
            scores_padding=not self.family.inline_loss,
            own_padding_mask="padding_mask" in parameters(self.outer.forward),
        )

    @property
    def head(self) -> nn.Module | None:
        """The projection from hidden states to logits, if the model has one."""
        return _find_head(self.outer)

    @property
    def embedding(self) -> nn.Module | None:
        """The decoder's token embedding, if it names one."""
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
        """The user's own modules around the outer model. What they do with labels and outputs is unknown."""
        above_outer = self.chain[: self.chain.index(self.outer)]
        return [module for module in above_outer if not is_peft_code(module)]

    @property
    def has_standard_loss(self) -> bool:
        """Whether the model has a head, and its `loss_function` is next-token cross-entropy."""
        return self.head is not None and has_standard_loss(self.outer)

    @property
    def width(self) -> int:
        """The decoder's hidden size, or 0 if its config has none."""
        return getattr(self.config, "hidden_size", 0)

    def find(self, search: Callable[["ModelParts"], T]) -> T:
        """Return `search(self)`, cached until `notice_changes` sees a change. Walking a model takes milliseconds."""
        if search not in self._cache:
            self._cache[search] = search(self)
        return self._cache[search]

    def notice_changes(self) -> None:
        """Clear the cache of `find` if a module, its class or its `forward` has been replaced since the last call."""
        modules = [self.model]
        for module in modules:  # breadth first: the list grows as it is read
            modules.extend(module.children())
        structure = [(module, type(module), vars(module).get("forward")) for module in modules]
        if self._cache.get("structure") != structure:
            self._cache.clear()
            self._cache["structure"] = structure

    def below(self, module: nn.Module) -> list[nn.Module]:
        """Return the chain from `module` down to the decoder, with both."""
        return self.chain[self.chain.index(module) :]

    def decoder_configs(self) -> list[PreTrainedConfig]:
        """Return the config objects from which the decoder chooses its masks and attention. None is a tower's."""
        configs = [self.config, self.outer.config.get_text_config()]
        configs += [vars(module).get("config") for module in self.find(layer_modules)]
        by_identity = {id(config): config for config in configs if config is not None}
        return list(by_identity.values())

    def encoders(self) -> list[nn.Module]:
        """Return the modules that turn tokens and media into the decoder's input: the embedding and the towers."""
        return [part for part in (self.embedding, *self.towers().values()) if part is not None]

    def tower_modules(self) -> list[nn.Module]:
        """Return the towers and all the modules inside them."""
        return [module for tower in self.towers().values() for module in tower.modules()]

    def towers(self) -> dict[str, nn.Module]:
        """Return the towers and projectors by name: the chain's children that have weights and are not for text."""
        text_modules = {*self.chain, self.layers, self.head, self.embedding}
        decoder_merges_media = self.family.embed is not None
        parents = self.chain if decoder_merges_media else self.chain[:-1]
        children = {
            name: child for parent in parents for name, child in parent.named_children() if child not in text_modules
        }
        return {name: child for name, child in children.items() if next(child.parameters(), None) is not None}


# Searches for `ModelParts.find`


def decoder_modules(parts: ModelParts) -> list[nn.Module]:
    """Return the decoder and all the modules inside it."""
    return list(parts.decoder.modules())


def layer_modules(parts: ModelParts) -> list[nn.Module]:
    """Return the container of the decoder's layers and all the modules inside it."""
    return list(parts.layers.modules())


def decoder_files(parts: ModelParts) -> set[ModuleType]:
    """Return the Python modules that define the decoder's classes."""
    return modeling_files(parts.decoder)


# Sizes


def config_size(config: PreTrainedConfig, name: str) -> int:
    """Return a size from the config: 0 if it has none, and the largest if it gives one for each layer.

    It reads the instance's dict, since reading the attribute would raise if the layers' sizes differ.
    """
    value = vars(config).get(config.attribute_map.get(name, name)) or 0
    return max(value) if isinstance(value, list | tuple) else value


def vocabulary(table: nn.Module | None) -> int:
    """Return the vocabulary size of a head or an embedding, or 0 if it is unknown.

    It looks at both the weight and the attributes, since replacing the weight leaves the attributes as they were.
    """
    if isinstance(table, nn.Module) and is_peft_code(table):  # PEFT's `weight` may compute, on sharded tensors
        table = next(x for x in table.modules() if not (is_peft_code(x) or isinstance(x, nn.ModuleDict)))
    shape: tuple[int, ...] = getattr(getattr(table, "weight", None), "shape", ())
    is_matrix = len(shape) == 2 and shape[1] > 1  # a quantized weight is packed into one column
    size_of_weight = shape[0] if is_matrix else 0
    declared_size: int = getattr(table, "out_features", 0) or getattr(table, "num_embeddings", 0)
    return max(size_of_weight, declared_size)


# Finding the decoder


def _find_outer_model(model: nn.Module) -> PreTrainedModel:
    """Return the outermost Hugging Face model. Refuse an encoder-decoder."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not models:
        raise UnsupportedError(
            f"{type(model).__name__} holds no `PreTrainedModel`, so its attention cannot be replaced. "
            "Wrap a Hugging Face decoder, or use `transformers.Trainer`."
        )
    outer = models[0]
    if outer is not model:  # a wrapper may also hold a tower, which takes no text, or a teacher, which is frozen
        outer = max(models, key=lambda x: ("input_ids" in parameters(x.forward), bool(trainable(x))))
    if outer.config.is_encoder_decoder:
        raise UnsupportedError(
            f"{type(outer).__name__} is an encoder-decoder model, and context parallelism supports decoder-only "
            "ones. Use `transformers.Trainer`."
        )
    return outer


def _find_path_to_layers(model: nn.Module, outer: PreTrainedModel) -> ModulePath:
    """Return the path to the container with the most parameters in `outer`'s text model, or an empty path."""
    text_type = outer.config.get_text_config().model_type
    paths = [path for path in _paths_to_containers((model,), text_type, in_text_model=False) if outer in path]
    return max(paths, key=lambda path: sum(x.numel() for x in path[-1].parameters()), default=())


def _paths_to_containers(path: ModulePath, text_type: str, in_text_model: bool) -> Iterator[ModulePath]:
    """Yield each extension of `path` that ends at an outermost container of modules in a model of `text_type`."""
    module = path[-1]
    if isinstance(module, PreTrainedModel):
        in_text_model = module.config.model_type == text_type
    if in_text_model and isinstance(module, nn.ModuleList | nn.ModuleDict):
        if not is_peft_code(path[-2]):  # an adapter's copy of a head may be larger than all the layers
            yield path
        return
    for child in module.children():
        yield from _paths_to_containers((*path, child), text_type, in_text_model)


def _cut_at_decoder(path: ModulePath, outer: PreTrainedModel) -> list[nn.Module]:
    """Return the chain: the path down to its last module that takes tokens, which is the decoder."""
    depths = [depth for depth, module in enumerate(path) if _takes_tokens(module)]
    if not depths or any(child is _find_head(outer) for child in path[depths[-1]].children()):
        raise UnsupportedError(
            f"{type(outer).__name__} has no decoder apart from its head: a module that takes `input_ids` or "
            "`inputs_embeds` and runs a list of layers. Use `transformers.Trainer`."
        )
    to_decoder = path[: depths[-1] + 1]
    return [module for module in to_decoder if not isinstance(module, nn.ModuleList | nn.ModuleDict)]


def _takes_tokens(module: nn.Module) -> bool:
    return not parameters(module.forward).keys().isdisjoint({"input_ids", "inputs_embeds"})


def _find_head(model: PreTrainedModel) -> nn.Module | None:
    """Return the model's output embedding. A model that generates text may keep it in a model inside it."""
    if not model.can_generate():
        return model.get_output_embeddings()
    heads = (module.get_output_embeddings() for module in model.modules() if isinstance(module, PreTrainedModel))
    return next((head for head in heads if head is not None), None)
