"""transformers' norms and rotary embedding, which it spells out as several passes over memory in fp32."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from hf_cp_trainer.compat.liger import is_liger_code
from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.compat.torch import tree_map_only
from hf_cp_trainer.layers.context import context_for_fused_kernels
from hf_cp_trainer.layers.fast.fusion import run_fused
from hf_cp_trainer.layers.patch import Function, Undoable
from hf_cp_trainer.model.parts import ModelParts, decoder_files

ROTARY_FUNCTION = "apply_rotary_pos_emb"


def plain_norms(parts: ModelParts) -> list[nn.Module]:
    """transformers' modules that have an epsilon and only vectors as weights, unless someone has replaced them."""
    return [
        module
        for module in parts.decoder.modules()
        if not {"eps", "variance_epsilon"}.isdisjoint(vars(module))
        and defining_module(module.forward).startswith("transformers.models.")
        and not any(module.children())
        and {x.ndim for x in module.parameters()} == {1}
    ]


def fused_norm_forward(norm: nn.Module, _: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _run("norms", type(norm).forward, norm, *args, **kwargs)


def rope_files(parts: ModelParts) -> list[ModuleType]:
    """Return those of the decoder's modeling files that have transformers' rotary embedding."""
    files = parts.find(decoder_files)
    return [file for file in files if file.__name__.startswith("transformers.") and vars(file).get(ROTARY_FUNCTION)]


def fuse_rope(file: ModuleType, _: object) -> Undoable:
    rotate = vars(file)[ROTARY_FUNCTION]
    if _is_ours(rotate) or is_liger_code(rotate):
        return nullcontext()
    return patched(file, ROTARY_FUNCTION, partial(_run, "RoPE", rotate))


def _is_ours(function: Callable[..., Any]) -> bool:
    """Another model of the step may have wrapped it already."""
    return defining_module(function) == __name__


def _run(kind: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context = context_for_fused_kernels()
    if context is None or not context.fuses or not args:
        return function(*args, **kwargs)
    context.kernels[kind].add("fused")
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    token_axes = [_token_axis(x) for x in tensors]
    rows = context.plan.layout.batch_size
    if rows == 1 or not all(_can_join_rows(x, rows, context.plan.layout.local_length) for x in tensors):
        return run_fused(function, token_axes, *args, **kwargs)
    # The compiler has other kernels for one sequence than for several. So the sequences are shown to it as one.
    args, kwargs = tree_map_only(Tensor, _joined_rows, (args, kwargs))
    return tree_map_only(Tensor, partial(_split_rows, rows), run_fused(function, token_axes, *args, **kwargs))


def _token_axis(x: Tensor) -> int:
    """Return the longest axis before the features. A shard that is fused has more tokens than heads or sequences."""
    return max(range(x.ndim - 1), key=x.size, default=0)


def _can_join_rows(x: Tensor, rows: int, length: int) -> bool:
    """Whether `x` has `rows` sequences of `length` tokens, which follow each other in memory."""
    axis = _token_axis(x)
    return axis > 0 and (len(x), x.shape[axis]) == (rows, length) and x.stride(0) == length * x.stride(axis)


def _joined_rows(x: Tensor) -> Tensor:
    axis = _token_axis(x)
    return x.movedim(axis, 1).flatten(0, 1)[None].movedim(1, axis)


def _split_rows(rows: int, x: Tensor) -> Tensor:
    axis = _token_axis(x)
    return x.movedim(axis, 1).squeeze(0).unflatten(0, (rows, -1)).movedim(1, axis)
