"""Questions about modules and functions: whose code they are, and which arguments they take."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from hf_cp_trainer.compat.python import defining_module

# Code from any other package counts as the user's.
LIBRARIES = ("torch", "transformers", "accelerate", "peft", "timm", "liger_kernel", "bitsandbytes", "torchao")


def is_library_code(function: Callable[..., object]) -> bool:
    """Whether one of the `LIBRARIES` defines the function."""
    package = defining_module(function).split(".")[0]
    return package in LIBRARIES


def is_custom(module: nn.Module) -> bool:
    """Whether the `forward` of the module's class is the user's code."""
    return not is_library_code(type(module).forward)


def parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters in a function's signature, by name."""
    return inspect.signature(function).parameters


def accepts(function: Callable[..., object], name: str) -> bool:
    """Whether the function takes this keyword argument, by name or through `**kwargs`."""
    declared = parameters(function)
    return name in declared or any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())


def named(function: Callable[..., object], args: tuple, kwargs: Mapping[str, object]) -> dict[str, Any] | None:
    """Return a call's arguments as keyword arguments, or `None` if a positional one has no name."""
    if not args:
        return dict(kwargs)
    names = [name for name, x in parameters(function).items() if x.kind is x.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names):
        return None
    return {**dict(zip(names, args, strict=False)), **kwargs}


def modeling_files(module: nn.Module) -> set[ModuleType]:
    """Return the Python modules that define the classes of `module` and its submodules, and their bases."""
    classes = set(map(type, module.modules()))
    file_names = {base.__module__ for cls in classes for base in cls.__mro__}
    return {sys.modules[name] for name in file_names if name in sys.modules}


def trainable(module: nn.Module) -> list[Tensor]:
    """Return the module's parameters that require a gradient."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def is_running(modules: Iterable[nn.Module]) -> bool:
    """Whether this thread is inside a method of one of the modules."""
    callers = {id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(inspect.currentframe())}
    return any(id(module) in callers for module in modules)


def is_peft_code(module: nn.Module) -> bool:
    """Whether PEFT defines the module's class or one of its bases."""
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def is_peft_tuner(module: nn.Module) -> bool:
    """Whether the module is the wrapper with which PEFT injects adapters into a model, such as `LoraModel`."""
    return is_peft_code(module) and hasattr(type(module), "inject_adapter")


def has_active_dropout(model: nn.Module) -> bool:
    """Whether a module in training mode is a dropout, or holds a rate of one, such as `attention_dropout`."""
    for module in model.modules():
        rates = [x for name, x in vars(module).items() if "drop" in name]
        if "Dropout" in type(module).__name__:
            rates.append(vars(module).get("p"))
        if module.training and any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False
