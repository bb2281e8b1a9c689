"""Compiling transformers' norms and rotary embedding, which it writes as several passes over memory in fp32."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from hf_cp_trainer.compat.liger import is_liger_code
from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.compat.torch import tree_map_only
from hf_cp_trainer.layers.fast.fusion import run_fused
from hf_cp_trainer.layers.fast.guards import context_for_fused_form
from hf_cp_trainer.layers.patch import Function, Undoable
from hf_cp_trainer.model.parts import ModelParts, decoder_files

T = TypeVar("T")
ROTARY_FUNCTION = "apply_rotary_pos_emb"


def plain_norms(parts: ModelParts) -> list[nn.Module]:
    """Return the decoder's norms that run transformers' own code: they have an epsilon, and only vectors as weights."""
    return [
        module
        for module in parts.decoder.modules()
        if ("eps" in vars(module) or "variance_epsilon" in vars(module))
        and defining_module(module.forward).startswith("transformers.models.")
        and not any(module.children())
        and {parameter.ndim for parameter in module.parameters()} == {1}
    ]


def fused_norm_forward(norm: nn.Module, _: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run the `forward` of one of `plain_norms` as one kernel."""
    return _call_fused("norms", type(norm).forward, norm, *args, **kwargs)


def rope_files(parts: ModelParts) -> list[ModuleType]:
    """Return those of the decoder's modeling files that have transformers' rotary embedding."""
    files = parts.find(decoder_files)
    return [file for file in files if file.__name__.startswith("transformers.") and vars(file).get(ROTARY_FUNCTION)]


def fuse_rope(file: ModuleType, _: object) -> Undoable:
    """Patch one of `rope_files` to run its rotary embedding as one kernel."""
    rotate = vars(file)[ROTARY_FUNCTION]
    is_patched = defining_module(rotate) == __name__  # for another model of the step
    if is_patched or is_liger_code(rotate):
        return nullcontext()
    return patched(file, ROTARY_FUNCTION, partial(_call_fused, "RoPE", rotate))


def _call_fused(layer_kind: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function that treats each token alone, compiled if the guard allows. `layer_kind` names it in the log."""
    context = context_for_fused_form(needs_compiler=True)
    if context is None or not args:
        return function(*args, **kwargs)
    context.kernels[layer_kind].add("fused")
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    token_axes = [_token_axis(x) for x in tensors]
    batch_size, length = context.plan.layout.local_shape
    if batch_size == 1 or not all(_can_join_sequences(x, batch_size, length) for x in tensors):
        return run_fused(function, token_axes, *args, **kwargs)
    # The compiler makes different kernels for one sequence and for several. So it is always given one.
    args, kwargs = tree_map_only(Tensor, _join_sequences, (args, kwargs))
    outputs = run_fused(function, token_axes, *args, **kwargs)
    return tree_map_only(Tensor, partial(_split_sequences, batch_size), outputs)


def _token_axis(x: Tensor) -> int:
    """Return the longest axis before the features. A shard that is fused has more tokens than heads or sequences."""
    return max(range(x.ndim - 1), key=x.size, default=0)


def _can_join_sequences(x: Tensor, batch_size: int, length: int) -> bool:
    """Whether `x` has `batch_size` sequences of `length` tokens, which follow each other in memory."""
    axis = _token_axis(x)
    has_shape = axis > 0 and len(x) == batch_size and x.shape[axis] == length
    return has_shape and x.stride(0) == length * x.stride(axis)


def _join_sequences(x: Tensor) -> Tensor:
    """View the sequences as one, with the tokens on the same axis."""
    axis = _token_axis(x)
    return x.movedim(axis, 1).flatten(0, 1)[None].movedim(1, axis)


def _split_sequences(batch_size: int, x: Tensor) -> Tensor:
    """Undo `_join_sequences`."""
    axis = _token_axis(x)
    return x.movedim(axis, 1).squeeze(0).unflatten(0, (batch_size, -1)).movedim(1, axis)
