"""The activation checkpointing that an FSDP config asks for, with no wrapper that would rename a module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.memory.offload import checkpoint_on_host


@dataclass(frozen=True)
class Checkpointing:
    modules: Sequence[nn.Module] = ()
    offload: bool = False  # keep their inputs on the host

    @contextmanager
    def applied(self) -> Iterator[None]:
        function = partial(checkpoint_on_host if self.offload else checkpoint, use_reentrant=False)
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(patched(module, "checkpoint_fn", function))
                stack.enter_context(patched(module, "forward", _checkpointed(module)))
            yield


def _checkpointed(module: Any) -> Callable[..., Any]:
    forward = module.forward
    return wraps(forward)(lambda *args, **kwargs: module.checkpoint_fn(forward, *args, **kwargs))
