"""A linear layer whose three matrix products run in FP8.

It needs no `ShardContext`. So it also runs where none is active, as in the backward of a chunked MLP.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from hf_cp_trainer.compat.torch import has_hooks, tensor_version
from hf_cp_trainer.layers.checkpointing import SavedInputs, SaveOthersEarly
from hf_cp_trainer.layers.context import active_context
from hf_cp_trainer.layers.fast.guards import are_plain_tensors
from hf_cp_trainer.layers.fp8.products import (
    SIZE_MULTIPLE,
    Caster,
    Casts,
    Scaled,
    by_columns,
    by_rows,
    cast_tokens,
    product,
)


class InputCasts:
    """Casts the layers' inputs, and keeps the last result while its input lives. So Q, K and V share one cast."""

    def __init__(self, caster: Caster) -> None:
        self._caster = caster
        self._last: tuple[weakref.ref[Tensor], int, Casts] | None = None  # the input, its version, and its casts

    def of(self, x: Tensor, columns: bool) -> Casts:
        """Return the casts of `[..., channels]`: by rows, and if they are asked for, by columns."""
        if self._last is not None:
            source, version, casts = self._last
            if source() is x and version == tensor_version(x) and (casts.columns or not columns):
                return casts if columns else Casts(casts.rows, None)
        casts = self._caster.of_tokens(cast_tokens, x.flatten(0, -2), True, columns)
        if not x.is_inference():  # it has no version, by which a change would show
            self._last = weakref.ref(x, self.forget), tensor_version(x), casts
        return casts

    def forget(self, *_: object) -> None:
        self._last = None


@dataclass(frozen=True)
class Fp8Linear:
    """Its `forward` takes the place of `layer`'s. The layers of a model have the same `caster` and `inputs`."""

    layer: nn.Linear
    caster: Caster
    inputs: InputCasts

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        if not self.takes(input):
            return nn.Linear.forward(self.layer, input)
        return self.project(input).unflatten(0, input.shape[:-1])

    def project(self, x: Tensor) -> Tensor:
        """Return the output for an input that it `takes`, as a new `[tokens, channels]` matrix."""
        weight = self.layer.weight
        if context := active_context():
            context.kernels["linear layers"].add("FP8")
        casts = self.inputs.of(x, columns=needs_gradient(weight))
        tokens = SaveOthersEarly.apply(x.flatten(0, -2), weight, *casts.columns or ())
        return _Product.apply(self.caster, tokens.grad_fn, casts.rows, tokens, weight, self.layer.bias)

    def takes(self, x: Tensor) -> bool:
        """Whether the product with `x` runs in FP8.

        It does not in the probe, which tests the model's own code, or where the model asks for another precision.
        Tensor parallelism may also leave a rank a part of the weight that the kernels cannot take.
        """
        context = active_context()
        if context is not None and context.probing:
            return False
        weight = self.layer.weight
        device_type = x.device.type
        is_autocast = torch.is_autocast_enabled(device_type)
        dtypes = {torch.get_autocast_dtype(device_type)} if is_autocast else {x.dtype, weight.dtype}
        has_shape = x.ndim > 1 and x.numel() > 0 and not any(size % SIZE_MULTIPLE for size in weight.shape)
        return has_shape and dtypes == {self.caster.dtype} and are_plain_tensors(x, weight)


def as_plain_fp8(module: nn.Module) -> Fp8Linear | None:
    """Return a layer's FP8 form, if it has one and no hooks, so that its product may be taken without calling it."""
    form = getattr(module.forward, "__self__", None)
    return form if isinstance(form, Fp8Linear) and not has_hooks(module) else None


def needs_gradient(x: Tensor) -> bool:
    """Whether autograd records what is computed from `x`."""
    return x.requires_grad and torch.is_grad_enabled()


class _Product(torch.autograd.Function):
    """Computes `x @ weight.T + bias` from the rows of `x`. `saved` has the weight, and the columns if it is trained."""

    @staticmethod
    def forward(
        ctx: Any, caster: Caster, saved: SavedInputs, rows: Scaled, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.caster = caster
        ctx.saved = saved
        out = product(rows, caster.of_weight(by_rows, weight), caster.dtype, is_forward=True)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dout,) = grads
        caster: Caster = ctx.caster
        *_, needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad
        dx = dweight = None
        if needs_dx or needs_dweight:
            weight, *columns = ctx.saved.saved_tensors
            casts = caster.of_tokens(cast_tokens, dout, needs_dx, needs_dweight)
            if needs_dx:
                dx = product(casts.rows, caster.of_weight(by_columns, weight), caster.dtype)
            if needs_dweight:
                dweight = product(casts.columns, Scaled(*columns), caster.dtype)
        return None, None, None, dx, dweight, dout.sum(0) if needs_dbias else None
