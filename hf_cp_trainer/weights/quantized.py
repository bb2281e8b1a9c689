"""bitsandbytes' 4-bit weights, which FSDP2 shards only if they are packed into a floating-point type.

The packed values are only bit patterns, and some read as NaN. So they must never be cast.
"""

from typing import Any

import torch
from torch import nn

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.parts import ModelParts


def packed_as_floats(parts: ModelParts) -> set[nn.Module]:
    """Return the modules whose 4-bit weight is packed into a floating-point type."""
    quantized: list[Any] = [module for module in parts.model.modules() if hasattr(module, "quant_storage")]
    return {module for module in quantized if module.weight.is_floating_point()}


def check_not_cast(parts: ModelParts, dtype: torch.dtype | None) -> None:
    """Raise if FSDP2 would cast packed weights. It casts all that it gathers to the `dtype` of mixed precision."""
    if dtype is None:
        return
    other_dtypes = {module.weight.dtype for module in packed_as_floats(parts)} - {dtype}
    if other_dtypes:
        raise UnsupportedError(
            f"The 4-bit weights are packed into {other_dtypes.pop()}, and FSDP2 would destroy them by a cast to "
            f"{dtype}. Load the model with `bnb_4bit_quant_storage={dtype}`."
        )
