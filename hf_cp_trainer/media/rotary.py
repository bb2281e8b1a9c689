"""The vision towers' rotary embedding in one pass over memory, where transformers takes seven."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.liger import is_liger_code, rotate_patches
from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.layers.fast.fusion import run_fused
from hf_cp_trainer.model.introspection import modeling_files
from hf_cp_trainer.model.parts import ModelParts

ROTARY_FUNCTION = "apply_rotary_pos_emb_vision"
FUSED_VALUES = 2**23  # fewer in the queries would not repay the compiler's time


def rotary_files(parts: ModelParts) -> list[ModuleType]:
    files = dict.fromkeys(file for tower in parts.towers().values() for file in modeling_files(tower))
    return [file for file in files if file.__name__.startswith("transformers.") and ROTARY_FUNCTION in vars(file)]


@contextmanager
def fusing_rotary(parts: ModelParts) -> Iterator[None]:
    """A function that anyone but Liger has put in the place of transformers' own is left alone."""
    with ExitStack() as stack:
        for file in parts.find(rotary_files):
            stock = vars(file)[ROTARY_FUNCTION]
            if defining_module(stock) == file.__name__ or is_liger_code(stock):
                formula = rotate_patches if is_liger_code(stock) else stock
                stack.enter_context(patched(file, ROTARY_FUNCTION, partial(_rotate, stock, formula)))
        yield


def _rotate(stock: Callable[..., Any], formula: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or kwargs or not is_worth_fusing(args[0]):
        return stock(*args, **kwargs)
    return run_fused(formula, (0, 0, 0, 0), *args)


def is_worth_fusing(x: Tensor) -> bool:
    return x.is_cuda and x.numel() > FUSED_VALUES
