"""A gated MLP, `down(act(gate(x)) * up(x))`, whose three projections run in FP8.

Its widest matrices are the activation and the gradients of `gate` and `up`. They are computed and cast in the same
kernels. As in `layers.fast.gated_mlp`, the activation is not saved, and backward computes it again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from hf_cp_trainer.compat.torch import has_hooks, without_saving_hooks
from hf_cp_trainer.layers.checkpointing import SavedInputs, SaveOthersEarly, keep_through_checkpoint
from hf_cp_trainer.layers.context import Budget
from hf_cp_trainer.layers.fast.gated_mlp import GatedMLP, activate, output_budget
from hf_cp_trainer.layers.fast.guards import context_for_fused_form
from hf_cp_trainer.layers.fp8.linear import Fp8Linear, as_plain_fp8, needs_gradient
from hf_cp_trainer.layers.fp8.products import Caster, Casts, Scaled, by_columns, by_rows, cast_tokens, product


@torch.compiler.disable
def fp8_mlp_forward(
    module: GatedMLP, original: Callable[..., Tensor], is_normed: bool, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Run one of `gated_mlps` in the fused form. Where that cannot be, `original` calls its projections one by one."""
    projections = [] if kwargs else _fusable_projections(module, args[0])
    if not projections:
        return original(*args, **kwargs)
    (x,) = args
    caster = projections[0].caster
    weights = [projection.layer.weight for projection in projections]
    budget = None
    if context := context_for_fused_form(needs_compiler=False):
        context.kernels["MLPs"].add("fused FP8")
        budget = output_budget(context, is_normed)
    casts = projections[0].inputs.of(x, columns=needs_gradient(weights[0]))
    gate, up = (product(casts.rows, caster.of_weight(by_rows, w), caster.dtype, is_forward=True) for w in weights[:2])
    tokens = SaveOthersEarly.apply(x.flatten(0, -2), *weights, gate, up, *casts.columns or ())
    out = _ActivateAndProject.apply(caster, module.act_fn, budget, tokens.grad_fn, gate, up, tokens, *weights)
    return out.unflatten(0, x.shape[:-1])


def _fusable_projections(module: GatedMLP, x: Tensor) -> list[Fp8Linear]:
    """Return gate, up and down, if they run in FP8 with no bias and no hook, and are all trained or all frozen."""
    forms = filter(None, map(as_plain_fp8, (module.gate_proj, module.up_proj, module.down_proj)))
    usable: list[Fp8Linear] = [form for form in forms if form.takes(x) and form.layer.bias is None]
    are_alike = len({form.layer.weight.requires_grad for form in usable}) == 1
    return usable if len(usable) == 3 and are_alike and not has_hooks(module.act_fn) else []


def _cast_activation(gate: Tensor, up: Tensor, activation: nn.Module) -> Scaled:
    return by_rows(activate(gate, up, activation))


def _cast_gradients(
    gate: Tensor, up: Tensor, dactivated: Tensor, activation: nn.Module, rows: bool, columns: bool
) -> tuple[Casts, Casts, Casts]:
    """Return the casts of the activation, and of the gradients of `gate` and `up`."""
    activated, backward = torch.func.vjp(lambda gate, up: activate(gate, up, activation), gate, up)[:2]
    dgate, dup = backward(dactivated)
    return cast_tokens(activated, False, columns), cast_tokens(dgate, rows, columns), cast_tokens(dup, rows, columns)


class _ActivateAndProject(torch.autograd.Function):
    """Computes `down(act(gate) * up)`. Its backward is that of the whole MLP, whose input is `x`.

    `saved` has the three weights, `gate`, `up`, and if the weights are trained, the columns of `x`.
    The output is kept through a checkpoint if `budget` has room for it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        caster: Caster,
        activation: nn.Module,
        budget: Budget | None,
        saved: SavedInputs,
        gate: Tensor,
        up: Tensor,
        x: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        ctx.caster = caster
        ctx.activation = activation
        ctx.saved = saved

        def project() -> tuple[Tensor, None]:
            rows = caster.of_tokens(_cast_activation, gate, up, activation)
            return product(rows, caster.of_weight(by_rows, weights[2]), caster.dtype, is_forward=True), None

        out, _ = project() if budget is None else keep_through_checkpoint(project, budget.spend)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        caster: Caster = ctx.caster
        *constants, needs_dx, are_trained, _, _ = ctx.needs_input_grad
        gate_weight, up_weight, down_weight, gate, up, *columns = ctx.saved.saved_tensors

        def input_gradient(dout: Casts, weight: Tensor) -> Tensor:
            return product(dout.rows, caster.of_weight(by_columns, weight), caster.dtype)

        dout = caster.of_tokens(cast_tokens, grads[0], True, are_trained)
        with without_saving_hooks():  # such as those of an offload around the whole step
            activated, dgate, dup = caster.of_tokens(
                _cast_gradients, gate, up, input_gradient(dout, down_weight), ctx.activation, needs_dx, are_trained
            )
        dx = input_gradient(dgate, gate_weight).add_(input_gradient(dup, up_weight)) if needs_dx else None
        dweights: list[Tensor | None] = [None] * 3
        if are_trained:
            x = Scaled(*columns)
            operands = [(dgate.columns, x), (dup.columns, x), (dout.columns, activated.columns)]
            dweights = [product(a, b, caster.dtype) for a, b in operands]
        return *[None] * len(constants), dx, *dweights
