"""The activation checkpointing that an FSDP config asks for, with no wrapper that would rename a module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.python import patched


@dataclass(frozen=True)
class Checkpointing:
    modules: Sequence[nn.Module] = ()
    offload: bool = False  # keep their inputs on the host

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(patched(module, "checkpoint_fn", partial(checkpoint, use_reentrant=False)))
                stack.enter_context(patched(module, "forward", self._forward(module, device)))
            yield

    def _forward(self, module: Any, device: torch.device) -> Callable[..., Any]:
        forward = module.forward

        @wraps(forward)
        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            with (
                save_on_cpu(pin_memory=device.type != "cpu", device_type=device.type) if self.offload else nullcontext()
            ):
                return module.checkpoint_fn(forward, *args, **kwargs)

        return checkpointed
