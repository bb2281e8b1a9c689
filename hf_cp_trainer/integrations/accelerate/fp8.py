"""Reading Accelerate's FP8 settings, and refusing those that cannot be honoured."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import AORecipeKwargs, TERecipeKwargs, is_torchao_available
from transformers import TrainingArguments

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.layers.fp8.recipe import Fp8Recipe

if TYPE_CHECKING:
    from torchao.float8 import Float8LinearConfig

_MIN_CAPABILITY = (8, 9)


def launcher_asks_for_fp8() -> bool:
    """Whether the job was launched with `mixed_precision: fp8`."""
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower() == "fp8"


def trainers_precision(args: TrainingArguments) -> str:
    """Return the `mixed_precision` of a trainer's job.

    In `TrainingArguments`, `bf16=True` overrules the launcher's FP8, and TRL sets that by default. Here FP8 stays on.
    """
    if args.mixed_precision != "fp8" and not launcher_asks_for_fp8():
        return args.mixed_precision
    if args.fp16:
        raise UnsupportedError("With FP8, all but the linear layers runs in bf16. Leave `fp16` out, or FP8.")
    return "fp8"


def fp8_recipe(arguments: Mapping[str, Any], config: ContextParallelConfig) -> Fp8Recipe | None:
    """Return the recipe if `Accelerator`'s arguments, or else the launcher, ask for FP8. Raise if it cannot run."""
    handlers = [x for x in arguments.get("kwargs_handlers") or () if isinstance(x, AORecipeKwargs | TERecipeKwargs)]
    precision = arguments.get("mixed_precision")
    is_on = str(precision).lower() == "fp8" if precision else launcher_asks_for_fp8()
    if not is_on:
        if handlers:
            raise UnsupportedError(f"`{type(handlers[0]).__name__}` is a recipe for FP8. Set `mixed_precision='fp8'`.")
        return None
    launchers_backend = os.environ.get("ACCELERATE_FP8_BACKEND", "").upper()
    if any(isinstance(x, TERecipeKwargs) for x in handlers) or (launchers_backend == "TE" and not handlers):
        raise UnsupportedError(
            "Transformer Engine's FP8 recipes share a scale among tokens, so the result would depend on how the "
            "sequence is split. Set the FP8 `backend` to `AO`, and leave `TERecipeKwargs` out."
        )
    check_fp8_available(on_gpu=torch.cuda.is_available() and not arguments.get("cpu"))
    if not handlers:
        return Fp8Recipe(config.thresholds.fp8_features)
    _check_row_wise(handlers[0].config)
    return Fp8Recipe(config.thresholds.fp8_features, handlers[0].module_filter_func)


def check_fp8_available(on_gpu: bool) -> None:
    """Raise without torchao, or if a GPU of this node has no FP8. Accelerate would switch to fp16 on such a GPU."""
    if not is_torchao_available():
        raise UnsupportedError("FP8 needs torchao. Run `pip install 'hf-cp-trainer[fp8]'`, or use bf16.")
    if not on_gpu:
        warn_once("FP8 is emulated on the CPU. That rounds as a GPU does, and is slower than bf16.")
        return
    for index in range(torch.cuda.device_count()):
        if torch.version.hip or torch.cuda.get_device_capability(index) < _MIN_CAPABILITY:
            raise UnsupportedError(
                "FP8 needs an NVIDIA GPU of compute capability 8.9 or more, such as an L40S or an H100. This job has "
                f"{torch.cuda.get_device_name(index)}. Use bf16."
            )


def _check_row_wise(config: "Float8LinearConfig") -> None:
    """Raise unless it is torchao's row-wise recipe. Padding and emulation happen wherever they are needed."""
    from torchao.float8 import Float8LinearConfig

    row_wise = Float8LinearConfig.from_recipe_name("rowwise")
    if config != replace(row_wise, pad_inner_dim=config.pad_inner_dim, emulate=config.emulate):
        raise UnsupportedError(
            "Only torchao's row-wise FP8 recipe is supported. With a scale for a whole tensor, which is the default of "
            "`AORecipeKwargs`, the result would depend on how the sequence is split. Give it "
            "`config=Float8LinearConfig.from_recipe_name('rowwise')`, or leave it out."
        )
