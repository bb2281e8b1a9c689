"""Layers that carry state along the sequence, recognised by the functions that they call.

Each of transformers' modeling files has its own copy of these functions and looks them up at call time. During a step,
the copies in the decoder's files are wrapped. A layer that mixes tokens in any other way is refused by the probe.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Replacement, Undoable, when_sharded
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


def scan_functions(parts: ModelParts) -> list[Replacement]:
    """Return the decoder's convolutions and scans: functions of its modeling files, and methods of its modules."""
    modules = parts.find(layer_modules)
    attributes = {file: vars(file) for file in parts.find(decoder_files)} | {x: vars(type(x)) for x in modules}
    found = []
    for owner, names in attributes.items():
        found += [Replacement(owner, name, new) for name, new in REPLACEMENTS.items() if names.get(name)]
    for module in modules:
        found += [
            Replacement(module, "forward", partial(new, module)) for is_one, new in MODULES.items() if is_one(module)
        ]
    return found


def exchange_between_ranks(replacement: Replacement, decoder: nn.Module) -> Undoable:
    """Make one of `scan_functions` communicate. Calls by any other model or thread pass through."""
    owner, name, function = replacement
    before = getattr(owner, name)

    def without_context(*args: Any, **kwargs: Any) -> Any:
        if in_backward() and is_running(decoder.modules()):
            raise UnsupportedError(
                "A recurrent layer is recomputed by a checkpoint that context parallelism does not know. Use "
                "`activation_checkpointing` in `TrainingArguments` or in the FSDP config instead."
            )
        return before(*args, **kwargs)

    vars(without_context)["original"] = getattr(before, "original", before)
    return patched(owner, name, when_sharded(function, otherwise=without_context))
