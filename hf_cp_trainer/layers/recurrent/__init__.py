"""Layers that carry state along the sequence, recognised by the functions that they call.

Each of transformers' modeling files has its own copy of these functions and looks them up at call time. During a step,
the copies in the decoder's files are wrapped. A layer that mixes tokens in any other way is refused by the probe.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.context import ShardContext, active_context
from hf_cp_trainer.layers.recurrent.convolution import convolve
from hf_cp_trainer.layers.recurrent.scan import SCANS, run_scan
from hf_cp_trainer.model.introspection import is_running
from hf_cp_trainer.model.parts import ModelParts, decoder_files


def _declined(context: ShardContext, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """A whole-mixer kernel would skip the exchange. `None` sends the layer down its step-by-step path."""


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": convolve,
    "mamba2_split_conv1d_scan_combined": _declined,
    "mamba_inner_fn": _declined,
    **{name: partial(run_scan, scan) for name, scan in SCANS.items()},
}


def scan_functions(parts: ModelParts) -> list[tuple[ModuleType, str]]:
    """The functions to wrap, each as its modeling file and its name."""
    return [(file, name) for file in parts.find(decoder_files) for name in REPLACEMENTS if vars(file).get(name)]


@contextmanager
def exchanging(parts: ModelParts) -> Iterator[None]:
    """Make the decoder's convolutions and scans communicate. Calls by any other model or thread pass through."""
    with ExitStack() as stack:
        for file, name in scan_functions(parts):
            stack.enter_context(patched(file, name, _wrap(vars(file)[name], REPLACEMENTS[name], parts.decoder)))
        yield


def _wrap(before: Callable[..., Any], replacement: Callable[..., Any], decoder: nn.Module) -> Callable[..., Any]:
    original = getattr(before, "original", before)  # another model of the step may have wrapped it already

    @torch.compiler.disable
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if context := active_context():
            return replacement(context, original, *args, **kwargs)
        if in_backward() and is_running(decoder.modules()):
            raise UnsupportedError(
                "A recurrent layer is recomputed by a checkpoint that context parallelism does not know. Use "
                "`activation_checkpointing` in `TrainingArguments` or in the FSDP config instead."
            )
        return before(*args, **kwargs)

    wrapped.original = original  # type: ignore[attr-defined]
    return wrapped
