"""Layers that carry state along the sequence, recognised by the functions that they call.

Each of transformers' modeling files has its own copy of these functions and looks them up at call time. During a step,
the copies in the decoder's files are wrapped. A layer that mixes tokens in any other way is refused by the probe.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.context import ShardContext, in_shard
from hf_cp_trainer.layers.recurrent.convolution import convolve, convolve_as_module, is_causal_convolution
from hf_cp_trainer.layers.recurrent.lightning import is_lightning_attention, lightning_attention
from hf_cp_trainer.layers.recurrent.scan import SCANS, run_scan
from hf_cp_trainer.model.introspection import is_running
from hf_cp_trainer.model.parts import ModelParts, decoder_files, layer_modules


def _declined(context: ShardContext, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """A whole-mixer kernel would skip the exchange. `None` sends the layer down its step-by-step path."""


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": convolve,
    "mamba2_split_conv1d_scan_combined": _declined,
    "mamba_inner_fn": _declined,
    **{name: partial(run_scan, scan) for name, scan in SCANS.items()},
}


MODULES: dict[Callable[[nn.Module], bool], Callable[..., Any]] = {  # whose `forward` calls no such function
    is_causal_convolution: convolve_as_module,
    is_lightning_attention: lightning_attention,
}


def scan_functions(parts: ModelParts) -> list[tuple[Any, str, Callable[..., Any]]]:
    """What to wrap: a modeling file or a module, the name of its function, and the replacement."""
    files, modules = parts.find(decoder_files), parts.find(layer_modules)
    names = {file: vars(file) for file in files} | {module: vars(type(module)) for module in modules}
    functions = [(owner, name, new) for owner in names for name, new in REPLACEMENTS.items() if names[owner].get(name)]
    return functions + [
        (x, "forward", partial(new, x)) for x in modules for is_one, new in MODULES.items() if is_one(x)
    ]


@contextmanager
def exchanging(parts: ModelParts) -> Iterator[None]:
    """Make the decoder's convolutions and scans communicate. Calls by any other model or thread pass through."""
    with ExitStack() as stack:
        for owner, name, replacement in parts.find(scan_functions):
            stack.enter_context(patched(owner, name, _wrap(getattr(owner, name), replacement, parts.decoder)))
        yield


def _wrap(before: Callable[..., Any], replacement: Callable[..., Any], decoder: nn.Module) -> Callable[..., Any]:
    def outside(*args: Any, **kwargs: Any) -> Any:
        if in_backward() and is_running(decoder.modules()):
            raise UnsupportedError(
                "A recurrent layer is recomputed by a checkpoint that context parallelism does not know. Use "
                "`activation_checkpointing` in `TrainingArguments` or in the FSDP config instead."
            )
        return before(*args, **kwargs)

    outside.original = getattr(before, "original", before)  # type: ignore[attr-defined]
    return in_shard(outside, replacement)
