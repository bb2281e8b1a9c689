"""bitsandbytes' 4-bit weights, which FSDP2 shards only if they are packed into a floating-point type.

Those values are no numbers. Some of them spell NaN, so they must never be converted.
"""

from typing import Any

import torch

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.parts import ModelParts


def packed_as_floats(parts: ModelParts) -> set[Any]:
    """The modules that have such a weight."""
    quantized: list[Any] = [x for x in parts.model.modules() if hasattr(x, "quant_storage")]
    return {x for x in quantized if x.weight.is_floating_point()}


def check_not_cast(parts: ModelParts, dtype: torch.dtype | None) -> None:
    """FSDP2 casts what it gathers to the `dtype` of mixed precision."""
    if dtype and (others := {x.weight.dtype for x in packed_as_floats(parts)} - {dtype}):
        raise UnsupportedError(
            f"The 4-bit weights are packed into {others.pop()}, and FSDP2 would destroy them by a cast to {dtype}. "
            f"Load the model with `bnb_4bit_quant_storage={dtype}`."
        )
