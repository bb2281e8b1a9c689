"""Where the user has put hooks and functions of their own into a model."""

import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from hf_cp_trainer.compat.torch import forward_hooks
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.model.introspection import LIBRARIES, is_custom

_KNOWN_PACKAGES = frozenset({*LIBRARIES, *sys.stdlib_module_names, "hf_cp_trainer"})


@dataclass(frozen=True)
class UsersCode:
    """What any rank has put into some modules. Logging is often on the first rank alone, but all must take one path."""

    hooked: frozenset[nn.Module] = frozenset()
    assigned: frozenset[nn.Module] = frozenset()  # a `forward`

    @classmethod
    def find(cls, modules: Iterable[nn.Module], group: Group) -> "UsersCode":
        """Every rank of the group must call it."""
        modules = list(modules)
        is_stock = iter(group.least([not has(x) for has in (has_hook, _has_forward) for x in modules]))
        hooked = frozenset(x for x in modules if not next(is_stock))
        return cls(hooked, frozenset(x for x in modules if not next(is_stock)))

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


def has_users_code(module: nn.Module) -> bool:
    """Whether this rank has a hook, an assigned `forward` or a class of the user's anywhere in the module."""
    return any(has_hook(x) or _has_forward(x) or is_custom(x) for x in module.modules())


def has_hook(module: nn.Module) -> bool:
    return any(runs_users_code(hook) for hooks in forward_hooks(module).values() for hook in hooks.values())


def _has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and runs_users_code(module.forward)
