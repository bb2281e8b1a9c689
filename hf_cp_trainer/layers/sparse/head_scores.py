"""Fusing an indexer's scores, `sum over heads of weight * relu(q . k)`, as the model's own code computes them.

That code makes `[1, queries, heads, keys]` products, and passes over them several times. Here they are a lazy tensor,
which records the scale, the ReLU and the weights. The sum over the heads then runs them all as one kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_cp_trainer.compat.torch import hollow_tensor, plain_tensor_functions
from hf_cp_trainer.model.lazy_tensor import LazyTensor, TorchFunction, operation_name

ScoreKernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # as `sum_rectified_products` in `score_kernel.py`
_METADATA = frozenset({"shape", "size", "ndim", "dim", "dtype", "device"})
_HEAD_AXIS = (2, -2)


class FusedScores(TorchFunctionMode):
    """Within this context, the product of an indexer's queries and keys is lazy.

    Args:
        kernel: Computes the sum over the heads.
        dtype: The queries and keys are rounded to this type for the kernel. The indexer has computed them in it.

    Attributes:
        num_summed: How many products the kernel has summed.
        num_formed: How many had to be formed in full, since the indexer did something else with them.
    """

    def __init__(self, kernel: ScoreKernel, dtype: torch.dtype) -> None:
        super().__init__()
        self.kernel = kernel
        self.dtype = dtype
        self.num_summed = 0
        self.num_formed = 0

    def __torch_function__(
        self, func: TorchFunction, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if operation_name(func) == "matmul" and not kwargs and _are_queries_and_keys(*args):
            return _HeadScores.of(_Formula(self, *args))
        return func(*args, **kwargs or {})


def _are_queries_and_keys(q: Tensor, k: Tensor) -> bool:
    """Whether they are `[1, queries, heads, dim]` and `[1, 1, dim, keys]`."""
    is_lazy = isinstance(q, _HeadScores) or isinstance(k, _HeadScores)
    return not is_lazy and q.ndim == k.ndim == 4 and len(q) == 1 and k.shape[:3] == (1, 1, q.shape[3])


@dataclass(frozen=True)
class _Formula:
    """`scale * (q @ k)`, then a ReLU if it `is_rectified`, then times `[1, queries, heads, 1]` weights, if any."""

    mode: FusedScores
    q: Tensor
    k: Tensor
    scale: float = 1.0
    is_rectified: bool = False
    weights: Tensor | None = None

    def in_full(self) -> Tensor:
        """Return `[1, queries, heads, keys]`."""
        self.mode.num_formed += 1
        products = (self.q[0] @ self.k[0, 0])[None] * self.scale
        products = products.relu_() if self.is_rectified else products
        return products if self.weights is None else products * self.weights

    def summed(self) -> Tensor:
        """Return the `[1, queries, keys]` sum over the heads. The formula must be rectified."""
        self.mode.num_summed += 1
        q = self.q[0].to(self.mode.dtype)
        k = self.k[0, 0].T.to(self.mode.dtype)
        weights = q.new_ones(q.shape[:2]) if self.weights is None else self.weights[0, :, :, 0]
        return self.mode.kernel(q, k, weights.float() * self.scale)[None]

    def takes_weights(self, weights: object) -> bool:
        """Whether that is a weight for each head of each query, and comes after the ReLU."""
        has_shape = type(weights) is Tensor and weights.shape == (*self.q.shape[:3], 1)
        return has_shape and self.is_rectified and self.weights is None


class _HeadScores(LazyTensor):
    """The `[1, queries, heads, keys]` values of a `_Formula`."""

    formula: _Formula
    formed: Tensor | None  # from the first operation that needs the values, which may change them in place

    @classmethod
    def of(cls, formula: _Formula) -> "_HeadScores":
        q = formula.q
        scores = hollow_tensor(cls, (*q.shape[:3], formula.k.shape[3]), q.dtype, q.device)
        scores.formula = formula
        scores.formed = None
        return scores

    def gathered(self, operation: str) -> Tensor:
        if self.formed is None:
            self.formed = self.formula.in_full()
        return self.formed

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        name = operation_name(func)
        kwargs = kwargs or {}
        if name in _METADATA:
            with plain_tensor_functions():
                return func(*args, **kwargs)
        operands = [x.formula if isinstance(x, cls) and x.formed is None else x for x in args]
        result = _record(name, operands, kwargs)
        if result is not None:
            return cls.of(result) if isinstance(result, _Formula) else result
        args, kwargs = cls.gather_all((args, kwargs), name)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: object, types: object, args: tuple = (), kwargs: object = None) -> NoReturn:  # type: ignore[override]
        """Refuse code that has bypassed `__torch_function__`, and would read memory that does not exist."""
        raise RuntimeError(f"{func} got an indexer's scores that hold no memory yet.")


def _record(name: str, operands: list[object], kwargs: dict[str, Any]) -> _Formula | Tensor | None:
    """Return a longer formula, or the sum over the heads. For any other operation, return `None`."""
    match name, *operands:
        case "relu", _Formula(weights=None) as formula if kwargs in ({}, {"inplace": False}):
            return replace(formula, is_rectified=True)
        case "mul", _Formula() as formula, float(factor) if factor > 0 and not kwargs:
            return replace(formula, scale=formula.scale * factor)
        case "mul", _Formula() as formula, Tensor() as weights if formula.takes_weights(weights) and not kwargs:
            return replace(formula, weights=weights)
        case "sum", _Formula(is_rectified=True) as formula, *axes:
            if any([*axes, *kwargs.items()] in ([axis], [("dim", axis)]) for axis in _HEAD_AXIS):
                return formula.summed()
        case "matmul", Tensor(ndim=4) as weights, _Formula() as formula if not kwargs:
            if formula.takes_weights(weights.mT):
                return replace(formula, weights=weights.mT).summed()[:, :, None]
    return None
