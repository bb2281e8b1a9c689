"""Finding the parts of a model: its decoder, the modules around that, its head and its towers."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from . import upstream
from .errors import UnsupportedError
from .families import Family, family_of

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "timm", "liger_kernel", "bitsandbytes", "torchao")


@dataclass(frozen=True)
class Anatomy:
    chain: list[nn.Module]  # from the trainer's model down to the decoder
    layers: nn.Module  # the container of the decoder's layers
    outer: PreTrainedModel  # the outermost Hugging Face model
    config: Any  # the decoder's
    family: Family
    reads_token_count: bool  # some `forward` of the chain handles `num_items_in_batch` itself

    @classmethod
    def of(cls, model: nn.Module) -> "Anatomy":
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
        reads_count = any("num_items_in_batch" in source_of(type(module).forward) for module in chain)
        return cls(chain, path[-1], outer, models[-1].config, family, reads_count)

    @property
    def model(self) -> nn.Module:
        return self.chain[0]

    @property
    def decoder(self) -> nn.Module:
        return self.chain[-1]

    @property
    def keys(self) -> Mapping[str, Any]:
        """The arguments that the Hugging Face model names."""
        return parameters(self.outer.forward)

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
        return [module for module in above if not any(c.__module__.startswith("peft.") for c in type(module).__mro__)]

    @property
    def is_language_model(self) -> bool:
        """Whether `labels` are next-token targets."""
        return self.head is not None and upstream.shifts_labels(self.outer)

    @property
    def has_standard_loss(self) -> bool:
        return self.head is not None and upstream.has_standard_loss(self.outer)

    def decoder_configs(self) -> list[Any]:
        """The configs from which the decoder's masks and attention are chosen, and no tower's."""
        configs = [self.config, self.outer.config.get_text_config()]
        configs += [vars(module).get("config") for module in self.layers.modules()]
        return list({id(config): config for config in configs if config is not None}.values())

    def towers(self) -> dict[str, nn.Module]:
        """The modules with parameters that hang off the chain, by name, apart from the text model's own."""
        text = {*self.chain, self.layers, self.head, self.embedding}
        holders = self.chain if self.family.embed else self.chain[:-1]
        children = {name: child for module in holders for name, child in module.named_children() if child not in text}
        return {name: child for name, child in children.items() if next(child.parameters(), None) is not None}


def vocabulary(table: Any) -> int:
    """The size of a head or an embedding, or 0 if unknown. Replacing its weight leaves its attributes behind."""
    shape: Any = getattr(getattr(table, "weight", None), "shape", ())
    rows = shape[0] if len(shape) == 2 and shape[1] > 1 else 0  # a quantized weight is one column
    return max(rows, getattr(table, "out_features", None) or getattr(table, "num_embeddings", 0))


def is_library_code(function: Callable[..., Any]) -> bool:
    return upstream.origin(function).split(".")[0] in LIBRARIES


def is_custom(module: nn.Module) -> bool:
    """Whether the module's `forward` is the user's."""
    return not is_library_code(type(module).forward)


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def accepts(function: Callable[..., Any], name: str) -> bool:
    found = parameters(function)
    return name in found or any(parameter.kind is parameter.VAR_KEYWORD for parameter in found.values())


def named(function: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return all the arguments by name, or `None` if some have no name."""
    names = [name for name, p in parameters(function).items() if p.kind is p.POSITIONAL_OR_KEYWORD] if args else []
    return None if len(args) > len(names) else {**dict(zip(names, args, strict=False)), **kwargs}


def _reads_text(model: nn.Module) -> bool:
    return "input_ids" in parameters(model.forward)


def _head(model: PreTrainedModel) -> nn.Module | None:
    found = (module.get_output_embeddings() for module in model.modules() if isinstance(module, PreTrainedModel))
    return next((head for head in found if head is not None), None) if model.can_generate() else next(found)


def modeling_files(module: nn.Module) -> set[ModuleType]:
    """The Python modules that define the classes in `module` and their bases."""
    classes = {base for kind in set(map(type, module.modules())) for base in kind.__mro__}
    return {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}


@cache
def source_of(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # defined in a shell: the names that its code uses are the next best thing
        code = inspect.unwrap(function).__code__
        return repr((code.co_varnames, code.co_consts))


def _layer_containers(module: nn.Module, text_type: str, path: tuple, in_text: bool) -> Iterator[tuple]:
    """Yield the path to each outermost list of modules that belongs to a text model."""
    path = (*path, module)
    if isinstance(module, PreTrainedModel):
        in_text = module.config.model_type == text_type
    if in_text and isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield path
        return
    for child in module.children():
        yield from _layer_containers(child, text_type, path, in_text)
