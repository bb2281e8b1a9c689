"""Finding the hooks, functions and classes that the user has put into a model.

The engine knows what the libraries' code does with a tensor, but not what the user's does. So the user's code gets
full, ordinary tensors where it could notice a difference, and a tower that contains it is not shared between ranks.
"""

import inspect
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

from hf_cp_trainer.compat.torch import backward_hooks, forward_hooks
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.model.introspection import LIBRARIES, is_custom
from hf_cp_trainer.model.parts import ModelParts, decoder_modules

# transformers wraps the `forward` of some of its models with `kernels`.
_KNOWN_PACKAGES = frozenset({*LIBRARIES, *sys.stdlib_module_names, "hf_cp_trainer", "kernels"})


@dataclass(frozen=True)
class UsersCode:
    """The modules in which the user has put code.

    A logging hook is often on the first rank alone, but all ranks must take the same path. So they compare their
    `digest`s, and if those differ, all use the union from `on_any_rank`.

    Args:
        with_hook: The modules with a forward hook or pre-hook of the user's.
        with_forward: The modules to which the user has assigned a `forward`.
    """

    with_hook: frozenset[nn.Module] = frozenset()
    with_forward: frozenset[nn.Module] = frozenset()

    @classmethod
    def on_this_rank(cls, modules: Sequence[nn.Module]) -> "UsersCode":
        """Find the user's code in these modules, without communication."""
        return cls(frozenset(filter(has_hook, modules)), frozenset(filter(_has_assigned_forward, modules)))

    @classmethod
    def on_any_rank(cls, modules: Sequence[nn.Module], group: Group) -> "UsersCode":
        """Find the code that any rank has in these modules. Every rank of the group must call it."""

        def union_over_ranks(has_code: Callable[[nn.Module], bool]) -> frozenset[nn.Module]:
            no_rank_has_code = group.all_reduce_min([not has_code(module) for module in modules])
            return frozenset(module for module, is_plain in zip(modules, no_rank_has_code, strict=True) if not is_plain)

        return cls(union_over_ranks(has_hook), union_over_ranks(_has_assigned_forward))

    def digest(self, modules: Sequence[nn.Module]) -> int:
        """Return a hash that is equal between ranks that have code in the same ones of these modules."""
        has_hooks = bytes(module in self.with_hook for module in modules)
        has_forwards = bytes(module in self.with_forward for module in modules)
        return zlib.crc32(has_hooks + has_forwards)

    def hooks_any(self, modules: Iterable[nn.Module]) -> bool:
        """Whether one of the modules has a hook of the user's."""
        return not self.with_hook.isdisjoint(modules)

    def replaces_any(self, modules: Iterable[nn.Module]) -> bool:
        """Whether one of the modules is of the user's class, or was assigned a `forward` of theirs."""
        return any(module in self.with_forward or is_custom(module) for module in modules)


def runs_users_code(function: Callable[..., object]) -> bool:
    """Whether calling the function runs code of the user's.

    It looks through wrappers: the user's around a library's function, and ours around the user's. It reads
    `__globals__`, because `functools.wraps` overwrites `__module__`.
    """
    if isinstance(function, partial):
        bound_functions = [x for x in function.args if inspect.isroutine(x) or isinstance(x, partial)]
        return any(map(runs_users_code, [function.func, *bound_functions]))
    file_name = getattr(function, "__globals__", {}).get("__name__", "")
    if file_name.split(".")[0] not in _KNOWN_PACKAGES:
        return True
    return hasattr(function, "__wrapped__") and runs_users_code(function.__wrapped__)


def has_users_code_inside(parts: ModelParts) -> bool:
    """Whether this rank has a hook, an assigned `forward` or a class of the user's in the decoder or a tower."""
    modules = [*parts.find(decoder_modules), *parts.find(ModelParts.tower_modules)]
    return any(has_hook(module) or _has_assigned_forward(module) or is_custom(module) for module in modules)


def has_backward_hooks_inside(parts: ModelParts) -> bool:
    """Whether this rank has a backward hook of the user's on a module of the decoder."""
    return any(runs_users_code(hook) for module in parts.find(decoder_modules) for hook in backward_hooks(module))


def has_hook(module: nn.Module) -> bool:
    """Whether the module has a forward hook or pre-hook of the user's on this rank."""
    return any(runs_users_code(hook) for hooks in forward_hooks(module).values() for hook in hooks.values())


def _has_assigned_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and runs_users_code(module.forward)
