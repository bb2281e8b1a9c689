"""Compiling the vision towers' rotary embedding into one pass over memory, where transformers takes seven."""

from contextlib import nullcontext
from types import ModuleType

import torch
from torch import Tensor

from hf_cp_trainer.compat.liger import is_liger_code, rotate_patches
from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.layers.fast.fusion import run_fused
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.introspection import modeling_files
from hf_cp_trainer.model.parts import ModelParts

ROTARY_FUNCTION = "apply_rotary_pos_emb_vision"


def rotary_files(parts: ModelParts) -> list[ModuleType]:
    """Return those of the towers' modeling files that are transformers' and have a `ROTARY_FUNCTION`."""
    files = dict.fromkeys(file for tower in parts.towers().values() for file in modeling_files(tower))
    return [file for file in files if file.__name__.startswith("transformers.") and ROTARY_FUNCTION in vars(file)]


def fuse_rotary(file: ModuleType, config: ContextParallelConfig) -> Undoable:
    """Make a modeling file's `ROTARY_FUNCTION` run as one compiled kernel, for inputs that are large enough.

    A function that anyone but Liger has put in the place of transformers' own is left alone.
    """
    original = vars(file)[ROTARY_FUNCTION]
    if defining_module(original) != file.__name__ and not is_liger_code(original):
        return nullcontext()
    formula = rotate_patches if is_liger_code(original) else original

    def rotate(*args: Tensor, **kwargs: Tensor) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling() or kwargs:
            return original(*args, **kwargs)
        queries = args[0]
        if not config.fuses(queries.device.type, queries.numel(), config.thresholds.fused_tower_values):
            return original(*args)
        token_axes = (0, 0, 0, 0)  # of the queries, the keys, the cosines and the sines
        return run_fused(formula, token_axes, *args)

    return patched(file, ROTARY_FUNCTION, rotate)
