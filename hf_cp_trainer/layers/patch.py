"""Patches: the changes that the engine makes to a user's model for a while, as records, and their one applier."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.layers.context import active_context
from hf_cp_trainer.model.parts import ModelParts

Scope = TypeVar("Scope")  # what a patch lasts for: the model's step, or one call
Function = Callable[..., Any]
Undoable = AbstractContextManager[object]  # entering it makes a change, and leaving it undoes that


@dataclass(frozen=True)
class Patch(Generic[Scope]):
    """One named change to a model.

    Args:
        name: The name that `print(trainer.sharded_model)` shows.
        description: What it does, in one line.
        targets: Finds what to change in a model: modules, configs or modeling files.
            If it finds nothing, the patch is not needed.
        change: Changes one target.
        is_fused_kernel: It only makes a layer faster, and `fused_kernels=False` leaves it out.
        needs: It is only for a model whose weights are split in this way, or for a job in FP8.
    """

    name: str
    description: str
    targets: Callable[[ModelParts], Sequence[Any]]
    change: Callable[[Any, Scope], Undoable]
    is_fused_kernel: bool = False
    needs: Literal["tp", "ep", "sequence_parallel", "fp8"] | None = None


@contextmanager
def apply_patches(patches: Iterable[Patch[Scope]], parts: ModelParts, scope: Scope) -> Iterator[None]:
    """Apply the patches in order, and undo them in reverse when the block ends."""
    with ExitStack() as stack:
        for patch in patches:
            for target in parts.find(patch.targets):
                stack.enter_context(patch.change(target, scope))
        yield


# The usual changes


def wrap_forward(replacement: Function) -> Callable[[nn.Module, object], Undoable]:
    """Return the change that makes a module's `forward` call `replacement(module, original, ...)`."""

    def change(module: nn.Module, _: object) -> Undoable:
        return patched(module, "forward", partial(replacement, module, module.forward))

    return change


class Replacement(NamedTuple):
    """A function of the model, and what a sharded decoder calls in its place.

    Args:
        owner: The module or the modeling file that has the original function.
        name: The original's name there.
        function: Is called as `function(context, original, *args, **kwargs)`.
    """

    owner: object
    name: str
    function: Function


def replace_when_sharded(replacement: Replacement, _: object) -> Undoable:
    """Install a `Replacement`. Calls by other models and other threads still run the original."""
    owner, name, function = replacement
    return patched(owner, name, when_sharded(function, otherwise=getattr(owner, name)))


def when_sharded(replacement: Function, otherwise: Function) -> Function:
    """Return a function that calls `replacement(context, original, ...)` in a sharded decoder, and else `otherwise`."""
    original = getattr(otherwise, "original", otherwise)  # another model of the step may have wrapped it already

    @torch.compiler.disable
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        context = active_context()
        if context is None:
            return otherwise(*args, **kwargs)
        return replacement(context, original, *args, **kwargs)

    vars(wrapped)["original"] = original
    return wrapped
