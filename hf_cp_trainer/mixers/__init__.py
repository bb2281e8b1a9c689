"""Layers that carry state along the sequence, recognised by the functions that they call.

Each of transformers' modeling files has its own copy of these functions and looks them up at call time. During a step,
the copies in the decoder's files are wrapped. A layer that mixes tokens in any other way is refused by the guard.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import upstream
from ..anatomy import modeling_files
from ..errors import UnsupportedError
from ..plan import Active, Plan
from .convolution import convolve
from .scan import SCANS, run_scan


def _declined(plan: Plan, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """A whole-mixer kernel would skip the exchange. `None` sends the layer down its step-by-step path."""


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": convolve,
    "mamba2_split_conv1d_scan_combined": _declined,
    "mamba_inner_fn": _declined,
    **{name: partial(run_scan, scan) for name, scan in SCANS.items()},
}


@contextmanager
def exchanging(decoder: nn.Module) -> Iterator[None]:
    """Make the decoder's convolutions and scans communicate. Calls by any other model pass through."""
    with ExitStack() as stack:
        for file in modeling_files(decoder):
            for name, replacement in REPLACEMENTS.items():
                original = vars(file).get(name)
                if original is not None and not hasattr(original, "is_exchanging"):
                    stack.enter_context(upstream.patched(file, name, _wrap(original, replacement)))
        yield


def _wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if Active.plan is not None:
            return replacement(Active.plan, original, *args, **kwargs)
        if upstream.in_backward():
            raise UnsupportedError(
                "A recurrent layer is recomputed by a checkpoint that context parallelism does not know. Use "
                "`activation_checkpointing` in `TrainingArguments` or in the FSDP config instead."
            )
        return original(*args, **kwargs)

    wrapped.is_exchanging = True  # type: ignore[attr-defined]
    return wrapped
