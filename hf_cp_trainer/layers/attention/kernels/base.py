"""The interface of an attention kernel, and the tensor layouts that several kernels need.

Queries, keys, values and outputs are `[tokens, heads, dim]`. The log-sum-exp (`lse`) is `[heads, tokens]`, in fp32.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.tensors import ceil_div

Gradients = tuple[Tensor, ...]  # of the queries, the keys and the values


@dataclass(frozen=True)
class Scores:
    """How the dot products of queries and keys become attention weights.

    Args:
        scale: The factor on the dot products.
        softcap: If given, a scaled product `s` becomes `softcap * tanh(s / softcap)`.
        dropout: The probability with which a weight is dropped.
    """

    scale: float
    softcap: float | None = None
    dropout: float = 0.0


class KernelOutput(NamedTuple):
    """The result of a kernel's forward pass."""

    out: Tensor
    lse: Tensor
    state: Any = None  # whatever else that kernel's backward needs, such as the seed of its dropout


class Kernel(Protocol):
    """Attention of some queries to some keys, under a mask that the kernel was built with."""

    @property
    def name(self) -> str:
        """The name that users see in the log."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        """Attend, outside autograd."""

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        """Return this kernel's part of the gradients.

        `result` has this kernel's state, but the output and the log-sum-exp of the *complete* softmax.
        That may also cover other keys, and a sink.
        """


def heads_first(*tensors: Tensor) -> list[Tensor]:
    """View each `[tokens, heads, dim]` tensor as `[1, heads, tokens, dim]`."""
    return [x.transpose(0, 1)[None] for x in tensors]


def tokens_first(x: Tensor) -> Tensor:
    """View `[1, heads, tokens, dim]` as `[tokens, heads, dim]`."""
    return x[0].transpose(0, 1)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def pad_head_dims(*tensors: Tensor) -> list[Tensor]:
    """Pad the tensors to one head dimension, a multiple of 8. The zeros change neither scores nor outputs."""
    dim = round_up(max(x.shape[-1] for x in tensors), 8)
    return [x if x.shape[-1] == dim else F.pad(x, (0, dim - x.shape[-1])) for x in tensors]


def aligned(x: Tensor) -> Tensor:
    """Return `x` if a kernel can read it in place, and otherwise a contiguous copy.

    `x` is often a view of the all-to-all's buffer. Each token must begin on 16 bytes, and offsets must fit 32 bits.
    """
    has_dense_tokens = x.stride()[1:] == (x.shape[2], 1)
    is_aligned = x.stride(0) % 8 == 0 and x.storage_offset() % 8 == 0
    fits_32_bits = len(x) * x.stride(0) < 2**31
    return x if has_dense_tokens and is_aligned and fits_32_bits else x.contiguous()
