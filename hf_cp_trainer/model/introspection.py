"""Questions about modules and functions: whose code they are, and what they take."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from hf_cp_trainer.compat.python import defining_module

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "timm", "liger_kernel", "bitsandbytes", "torchao")


def is_library_code(function: Callable[..., Any]) -> bool:
    return defining_module(function).split(".")[0] in LIBRARIES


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


def modeling_files(module: nn.Module) -> set[ModuleType]:
    """The Python modules that define the classes in `module` and their bases."""
    classes = {base for kind in set(map(type, module.modules())) for base in kind.__mro__}
    return {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}


def trainable(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def is_running(modules: Iterable[nn.Module]) -> bool:
    """Whether this thread is inside a method of one of the modules."""
    callers = {id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(inspect.currentframe())}
    return any(id(module) in callers for module in modules)


def is_peft_code(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def is_peft_tuner(module: nn.Module) -> bool:
    """Whether it is what PEFT puts around a model to inject adapters, such as `LoraModel`."""
    return is_peft_code(module) and hasattr(type(module), "inject_adapter")
