"""Where the user has put hooks and functions of their own into a model."""

import inspect
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from hf_cp_trainer.compat.torch import forward_hooks
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.model.introspection import LIBRARIES, is_custom
from hf_cp_trainer.model.parts import ModelParts, decoder_modules

_KNOWN_PACKAGES = frozenset({*LIBRARIES, *sys.stdlib_module_names, "hf_cp_trainer"})


@dataclass(frozen=True)
class UsersCode:
    """What any rank has put into some modules. Logging is often on the first rank alone, but all must take one path."""

    hooked: frozenset[nn.Module] = frozenset()
    assigned: frozenset[nn.Module] = frozenset()  # a `forward`

    @classmethod
    def on_this_rank(cls, modules: Sequence[nn.Module]) -> "UsersCode":
        return cls(frozenset(filter(has_hook, modules)), frozenset(filter(_has_forward, modules)))

    @classmethod
    def on_any_rank(cls, modules: Sequence[nn.Module], group: Group) -> "UsersCode":
        """Every rank of the group must call it."""

        def on_any(has: Callable[[nn.Module], bool]) -> frozenset[nn.Module]:
            is_stock = group.all_reduce_min([not has(module) for module in modules])
            return frozenset(module for module, stock in zip(modules, is_stock, strict=True) if not stock)

        return cls(on_any(has_hook), on_any(_has_forward))

    def digest(self, modules: Sequence[nn.Module]) -> int:
        """Return a hash that is equal between ranks that have code in the same of these modules."""
        return zlib.crc32(bytes((module in self.hooked) + 2 * (module in self.assigned) for module in modules))

    def hooks(self, modules: Iterable[nn.Module]) -> bool:
        return not self.hooked.isdisjoint(modules)

    def replaces(self, modules: Iterable[nn.Module]) -> bool:
        """Whether one is of the user's class, or was assigned a `forward` of theirs."""
        return any(x in self.assigned or is_custom(x) for x in modules)


def runs_users_code(function: Any) -> bool:
    """It looks through wrappers, both the user's around a library's function and ours around the user's."""
    if isinstance(function, partial):
        inner = [function.func, *(x for x in function.args if inspect.isroutine(x) or isinstance(x, partial))]
        return any(map(runs_users_code, inner))
    package = getattr(function, "__globals__", {}).get("__name__", "").split(".")[0]
    return package not in _KNOWN_PACKAGES or (
        hasattr(function, "__wrapped__") and runs_users_code(function.__wrapped__)
    )


def has_users_code_inside(parts: ModelParts) -> bool:
    """Whether this rank has a hook, an assigned `forward` or a class of the user's in the decoder or a tower."""
    modules = [*parts.find(decoder_modules), *parts.find(ModelParts.tower_modules)]
    return any(has_hook(x) or _has_forward(x) or is_custom(x) for x in modules)


def has_hook(module: nn.Module) -> bool:
    return any(runs_users_code(hook) for hooks in forward_hooks(module).values() for hook in hooks.values())


def _has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and runs_users_code(module.forward)
