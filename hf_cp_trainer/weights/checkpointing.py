"""The activation checkpointing that an FSDP config asks for, without wrappers that would rename the modules."""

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
    """Which modules are recomputed in the backward pass.

    Args:
        modules: Those modules.
        offload: Keep their inputs on the host until then.
    """

    modules: Sequence[nn.Module] = ()
    offload: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Checkpoint the modules' calls until the block ends."""
        checkpoint_fn = partial(checkpoint_on_host if self.offload else checkpoint, use_reentrant=False)
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(patched(module, "checkpoint_fn", checkpoint_fn))
                stack.enter_context(patched(module, "forward", _checkpointed_forward(module)))
            yield


def _checkpointed_forward(module: nn.Module) -> Callable[..., object]:
    """Return the module's `forward` inside its `checkpoint_fn`. Each call looks that up, since a step wraps it."""
    stock_forward = module.forward

    @wraps(stock_forward)
    def forward(*args: Any, **kwargs: Any) -> object:
        return vars(module)["checkpoint_fn"](stock_forward, *args, **kwargs)

    return forward
