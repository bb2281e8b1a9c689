"""Layers that carry state along the sequence, recognised by the functions that they call.

Each of transformers' modeling files has its own copy of these functions and looks them up at call time. During a step,
the copies in the decoder's files are wrapped. A layer that mixes tokens in any other way is refused by the probe.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function, Replacement, Undoable, when_sharded
from hf_cp_trainer.layers.recurrent.convolution import convolve, convolve_as_module, is_causal_convolution
from hf_cp_trainer.layers.recurrent.lightning import is_lightning_attention, lightning_attention
from hf_cp_trainer.layers.recurrent.scan import run_scan
from hf_cp_trainer.layers.recurrent.signatures import SCANS
from hf_cp_trainer.model.introspection import is_running
from hf_cp_trainer.model.parts import ModelParts, decoder_files, layer_modules


def _skip_mixer_kernel(*args: object, **kwargs: object) -> None:
    """Replace a kernel that runs Mamba's convolution and scan at once, and so would skip their communication.

    On getting `None`, the layer calls the two separately.
    """


def _mask_padding(context: ShardContext, original: Function, hidden_states: Tensor, attention_mask: object) -> Tensor:
    """Replace the function that zeroes padding tokens. The layout's own padding comes last, so no token reads it."""
    has_padding = context.once("has padding", lambda: not context.plan.segments.non_padding.all())
    return original(hidden_states, attention_mask if has_padding else None)


# What replaces a function of a modeling file or a method of a module, by its name.
FUNCTIONS: dict[str, Function] = {
    "apply_mask_to_padding_states": _mask_padding,
    "causal_conv1d_fn": convolve,
    "mamba2_split_conv1d_scan_combined": _skip_mixer_kernel,
    "mamba_inner_fn": _skip_mixer_kernel,
    **{name: partial(run_scan, scan) for name, scan in SCANS.items()},
}

# What replaces the `forward` of a module that calls no such function, by the test that recognises it.
MODULES: dict[Callable[[nn.Module], bool], Function] = {
    is_causal_convolution: convolve_as_module,
    is_lightning_attention: lightning_attention,
}


def scan_functions(parts: ModelParts) -> list[Replacement]:
    """Return replacements for the decoder's convolutions and scans, in its modeling files and in its modules."""
    modules = parts.find(layer_modules)
    namespaces = {file: vars(file) for file in parts.find(decoder_files)} | {x: vars(type(x)) for x in modules}
    found = []
    for owner, namespace in namespaces.items():
        for name, function in FUNCTIONS.items():
            if namespace.get(name):
                found.append(Replacement(owner, name, function))
    for module in modules:
        for matches, forward in MODULES.items():
            if matches(module):
                found.append(Replacement(module, "forward", partial(forward, module)))
    return found


def scans_take_state(parts: ModelParts) -> bool:
    """Whether each of the model's scans, if it has any, can continue from the state at the end of a shared prefix."""
    scans = [SCANS[x.name] for x in parts.find(scan_functions) if x.name in SCANS]
    return all(scan.initial_state for scan in scans) and not any(map(is_lightning_attention, parts.find(layer_modules)))


def exchange_between_ranks(replacement: Replacement, decoder: nn.Module) -> Undoable:
    """Install one of `scan_functions`. Calls by other models and other threads still run the original."""
    owner, name, function = replacement
    previous = getattr(owner, name)

    def without_context(*args: Any, **kwargs: Any) -> object:
        if in_backward() and is_running(decoder.modules()):
            raise UnsupportedError(
                "A recurrent layer is recomputed by a checkpoint that context parallelism does not know. Use "
                "`activation_checkpointing` in `TrainingArguments` or in the FSDP config instead."
            )
        return previous(*args, **kwargs)

    vars(without_context)["original"] = getattr(previous, "original", previous)  # which `when_sharded` looks for
    return patched(owner, name, when_sharded(function, otherwise=without_context))
