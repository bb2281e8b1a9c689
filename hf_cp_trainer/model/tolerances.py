"""The largest relative errors that still count as rounding, for the trials that are run on a user's model."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tolerance:
    """The limit of a trial that runs in the model's own precision.

    Args:
        fp32: The limit if all is computed in 32 bits or more.
        low_precision: The limit under autocast, or with narrower tensors.
    """

    fp32: float
    low_precision: float

    def limit(self, device: torch.device, tensors: Iterable[Tensor]) -> float:
        """Return the limit for a computation on `device` that involves these weights or results."""
        if torch.is_autocast_enabled(device.type) or any(x.element_size() < 4 for x in tensors):
            return self.low_precision
        return self.fp32


# The decoder's outputs, before and after the probe shuffles its tokens.
SHUFFLED_TOKENS = Tolerance(fp32=1e-4, low_precision=3e-2)

# A tower's features, for items that are encoded together and separately.
SEPARATED_ITEMS = Tolerance(fp32=1e-3, low_precision=3e-2)

# `verify`, which compares the ranks with one process in fp32.
VERIFIED_LOSS = 2e-5
VERIFIED_GRADIENT = 1e-3

# `verify --gpu --fp8`: a linear layer on two shards, and torchao's on all the tokens. It allows for a few roundings to
# bf16. FP8 itself moves the same values by 4e-2.
VERIFIED_FP8_LAYER = 1e-2

# Where rounding alone moves the gradients, as in bf16, the ranks may be off by this many times as much as one process.
NOISE_FACTOR: float = 3
FP8_NOISE_FACTOR = 1.5  # its noise is ten times as large, and is nearly all from casts that both sides make
