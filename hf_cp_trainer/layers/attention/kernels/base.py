"""The interface of a kernel, and the tensor layouts that several of them need.

Tensors are `[tokens, heads, dim]`, and the log-sum-exp is `[heads, tokens]` in fp32. `backward` takes the output and
log-sum-exp of the *whole* softmax, which may also cover other keys and a sink, and returns this kernel's share.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.nn import functional as F

Forward = tuple[Tensor, Tensor, Any]  # output, log-sum-exp, and what `backward` needs to redraw dropout
Gradients = tuple[Tensor, ...]


@dataclass(frozen=True)
class Scores:
    """What happens between the dot product and the weighted sum."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0


class Kernel(Protocol):
    """Attention of some queries to some keys, under a mask that the kernel was built with."""

    @property
    def name(self) -> str: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward: ...

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients: ...


def heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


def tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def widen(*tensors: Tensor) -> list[Tensor]:
    """Pad to one head size, a multiple of 8. Zeros change neither scores nor sums."""
    width = -(-max(x.shape[-1] for x in tensors) // 8) * 8
    return [x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in tensors]


def aligned(x: Tensor) -> Tensor:
    """Kernels read a view of the exchange's buffer in place, if rows begin on 16 bytes and offsets fit 32 bits."""
    dense_rows = x.stride()[1:] == (x.shape[2], 1) and x.stride(0) % 8 == x.storage_offset() % 8 == 0
    return x if dense_rows and len(x) * x.stride(0) < 2**31 else x.contiguous()
