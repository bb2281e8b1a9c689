"""Casting matrices to FP8, and multiplying them.

A product can only have scales that are constant along the axis that it sums over. So each operand of a linear layer is
cast twice, once for each product that it is in:

    output          = by_rows(input)              · by_rows(weight)       a scale for each token
    input gradient  = by_rows(output gradient)    · by_columns(weight)    a scale for each token
    weight gradient = by_columns(output gradient) · by_columns(input)     a scale for each channel, over the tokens

Only the last depends on which tokens a rank holds. Scales are powers of two, and FP8 is a floating-point format. So
another scale rounds a value in just the same way, unless it is below 2⁻¹⁴ of its channel's largest, and underflows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import compiling_fast_exponentials, scaled_mm, tree_map_only
from hf_cp_trainer.layers.fast.fusion import compiled, compiled_for_all_lengths

T = TypeVar("T")
FP8 = torch.float8_e4m3fn
SIZE_MULTIPLE = 16  # of a weight's two sizes, for the GPU's kernels
_TOKEN_MULTIPLE = 128  # the kernels would take 16, but are faster if each row begins a cache line
_TOKEN_PARTS = 64  # a column's maximum is first taken in each, since the columns alone are too few to fill a GPU
_SMALLEST_MAXIMUM = 1e-12  # so that a row of zeros has a scale. It is torchao's.
_EXPONENT_BITS = 0x7F800000  # of fp32


class Scaled(NamedTuple):
    """The matrix `values * scales`.

    Args:
        values: `[rows, width]`, contiguous and in FP8.
        scales: `[rows, 1]`, in fp32.
    """

    values: Tensor
    scales: Tensor


class Casts(NamedTuple):
    """A `[tokens, channels]` matrix, cast for each product that needs it."""

    rows: Scaled | None
    columns: Scaled | None


def by_rows(x: Tensor) -> Scaled:
    """Cast a matrix, with a scale for each row."""
    return _cast(x, x.abs().amax(1, keepdim=True))


def by_columns(x: Tensor) -> Scaled:
    """Cast a matrix's transpose, with a scale for each of its rows."""
    return by_rows(x.T)


def cast_tokens(x: Tensor, rows: bool, columns: bool) -> Casts:
    """Cast a `[tokens, channels]` matrix in the ways that are asked for."""
    return Casts(by_rows(x) if rows else None, _by_padded_columns(x) if columns else None)


def _by_padded_columns(x: Tensor) -> Scaled:
    """Like `by_columns`, for any number of tokens. They are padded with zeros."""
    padding = _TOKEN_MULTIPLE - len(x) % _TOKEN_MULTIPLE  # never 0, for which the compiler would make other kernels
    x = F.pad(x, (0, 0, 0, padding))
    maxima = x.unflatten(0, (_TOKEN_PARTS, -1)).abs().amax(1).amax(0)
    return _cast(x.T, maxima[:, None])


def _cast(x: Tensor, maxima: Tensor) -> Scaled:
    scales = _scales_for(maxima)
    return Scaled((x.float() * scales.reciprocal()).to(FP8).contiguous(), scales)


def _scales_for(maxima: Tensor) -> Tensor:
    """Return the smallest powers of two that bring the maxima into FP8's range, which ends at 1.75 * 2⁸.

    It works on the bits, since a fused kernel repeats it in every thread.
    """
    bits = maxima.float().clamp(min=_SMALLEST_MAXIMUM).view(torch.int32)
    just_below_a_quarter = 2**21 - 1  # carries into the exponent of a mantissa above 1.75
    return ((bits + just_below_a_quarter) & _EXPONENT_BITS).view(torch.float32) * 2**-8


def product(a: Scaled | None, b: Scaled | None, dtype: torch.dtype, is_forward: bool = False) -> Tensor:
    """Return `a @ b.T`. The CPU emulates it in fp32.

    As in torchao, only the forward pass lets the GPU accumulate in its faster and less precise way.
    """
    assert a is not None and b is not None
    if a.values.is_cuda:
        return scaled_mm(a.values, b.values.T, a.scales, b.scales.T, dtype, fast_accumulation=is_forward)
    with torch.autocast("cpu", enabled=False):
        return (a.values.float() @ b.values.float().T * a.scales * b.scales.T).to(dtype)


class Caster(NamedTuple):
    """Runs the casts of a job's layers, outside autograd.

    Args:
        dtype: That of the products' results.
        compiles: Whether the casts are compiled into fused kernels.
    """

    dtype: torch.dtype
    compiles: bool

    def of_tokens(self, cast: Callable[..., T], *args: Any) -> T:
        """Call a function whose tensors are all `[tokens, channels]`. It is compiled once for all lengths."""
        token_axes = [0 for x in args if isinstance(x, Tensor)]
        if not self.compiles:
            return _call_detached(cast, *args)
        with compiling_fast_exponentials():  # an activation is computed in each pass over it
            return _call_detached(compiled_for_all_lengths(cast, token_axes), *args)

    def of_weight(self, cast: Callable[[Tensor], Scaled], weight: Tensor) -> Scaled:
        """Call `by_rows` or `by_columns` on a weight. It is compiled for each shape."""
        return _call_detached(compiled(cast, dynamic=False) if self.compiles else cast, weight)


def _call_detached(function: Callable[..., T], *args: Any) -> T:
    """Call a function in the same modes in forward and in backward, so that both use the same compiled kernels."""
    with torch.no_grad(), torch.autocast(args[0].device.type, enabled=False):
        return function(*tree_map_only(Tensor, lambda x: x.detach().contiguous(), args))
