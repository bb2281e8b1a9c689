"""Gated MLPs, `down(act(gate(x)) * up(x))`, with a fused activation.

The down projection would save its input, a quarter of all that a layer saves. Here backward computes it again.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from hf_cp_trainer.compat.liger import is_liger_code
from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.compat.torch import has_hooks
from hf_cp_trainer.layers.checkpointing import SavedInputs, SaveEarly, keep_through_checkpoint
from hf_cp_trainer.layers.context import Budget, ShardContext
from hf_cp_trainer.layers.fast.fusion import compiled_for_all_lengths, run_fused
from hf_cp_trainer.layers.fast.guards import are_plain_operands, context_for_fused_form, is_plain_linear
from hf_cp_trainer.layers.mlp import mlps
from hf_cp_trainer.layers.patch import Function, Undoable
from hf_cp_trainer.model.introspection import is_custom
from hf_cp_trainer.model.parts import ModelParts

NORMS_AFTER_MLPS = ("post_feedforward", "post_mlp")  # how their names begin


class GatedMLP(nn.Module):
    """For type checking: the children of a gated MLP."""

    gate_proj: nn.Module
    up_proj: nn.Module
    act_fn: nn.Module
    down_proj: nn.Linear


# Finding them


def gated_mlps(parts: ModelParts) -> list[nn.Module]:
    """Return transformers' gated MLPs, unless someone other than Liger has replaced their `forward`."""
    return [
        module
        for module in parts.find(mlps)
        if (_runs_class_forward(module) or is_liger_code(module.forward))
        and is_gated(type(module).forward)
        and _is_plain_activation(getattr(module, "act_fn", None))
    ]


def normed_mlps(parts: ModelParts) -> list[nn.Module]:
    """Return the gated MLPs whose output a norm saves, as in Gemma.

    A recomputation cannot skip their down projection, unless its output was kept.
    """
    gated = set(parts.find(gated_mlps))
    found = []
    for layer in parts.layers.children():
        if any(name.startswith(NORMS_AFTER_MLPS) for name, _ in layer.named_children()):
            found += [module for module in layer.children() if module in gated]
    return [module for module in found if type(module.down_proj) is nn.Linear]


@cache
def is_gated(forward: Function) -> bool:
    """Whether a `forward` of transformers computes exactly the formula above.

    It is run on symbols. One that reads anything else of its module, or does anything more, fails.
    """
    if not defining_module(forward).startswith("transformers.models."):
        return False
    names = ("gate_proj", "up_proj", "act_fn", "down_proj")
    module = SimpleNamespace(**{name: partial(_Symbol, name) for name in names})
    x = _Symbol("x")
    expected = module.down_proj(module.act_fn(module.gate_proj(x)) * module.up_proj(x))
    try:
        return forward(module, x).formula == expected.formula
    except Exception:
        return False


class _Symbol:
    """Stands in for a tensor, and records the formula that has produced it."""

    def __init__(self, name: str, *operands: "_Symbol") -> None:
        self.formula: str = f"{name}({', '.join(operand.formula for operand in operands)})"

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol("product", self, other)


def _runs_class_forward(module: nn.Module) -> bool:
    """Whether the module's `forward` is its class's. `from_pretrained` may have set that on the instance too."""
    return getattr(module.forward, "__func__", None) is type(module).forward


def _is_plain_activation(activation: object) -> bool:
    """Whether it is a library's activation that has no state, draws no random numbers and is not in place."""
    if not isinstance(activation, nn.Module) or is_custom(activation) or not _runs_class_forward(activation):
        return False
    return not (activation.state_dict() or isinstance(activation, nn.RReLU) or getattr(activation, "inplace", False))


# Running them


def fuse_gated_mlp(module: GatedMLP, parts: ModelParts) -> Undoable:
    """Patch one of `gated_mlps` to run the fused form."""
    if not is_gated(type(module).forward):  # its class has been patched since it was found
        return nullcontext()
    is_normed = module in parts.find(normed_mlps)
    return patched(module, "forward", partial(_forward, module, module.forward, is_normed))


def _forward(
    module: GatedMLP, original: Callable[..., Tensor], is_normed: bool, /, *args: Any, **kwargs: Any
) -> Tensor:
    context = context_for_fused_form(needs_compiler=True)
    if context is None or kwargs or has_hooks(module.act_fn):
        return original(*args, **kwargs)
    context.kernels["MLPs"].add("fused")
    (x,) = args
    token_shape = x.shape[:-1]
    gate = module.gate_proj(x).flatten(0, -2)
    up = module.up_proj(x).flatten(0, -2)
    down = module.down_proj
    would_save_input = is_plain_linear(down) and down.weight.requires_grad and down.bias is None
    if not (would_save_input and are_plain_operands(gate, up, down.weight)):
        return down(run_fused(activate, (0, 0), gate, up, module.act_fn).unflatten(0, token_shape))
    gate = SaveEarly.apply(gate, up, down.weight)
    budget = output_budget(context, is_normed)
    out = _ActivateAndProject.apply(module.act_fn, budget, gate.grad_fn, gate, up, down.weight)
    return out.unflatten(0, token_shape)


def output_budget(context: ShardContext, is_normed: bool) -> Budget:
    """Return the memory for keeping an MLP's output through a checkpoint. Only one of `normed_mlps` gets any."""
    return context.budget if is_normed and context.budget.covers_mlps else Budget()


def activate(gate: Tensor, up: Tensor, activation: nn.Module) -> Tensor:
    """Return the down projection's input."""
    return (type(activation).forward(activation, gate) * up).to(up.dtype)


class _ActivateAndProject(torch.autograd.Function):
    """Computes `down(act(gate) * up)` from the tensors `gate`, `up` and the weight, which `SaveEarly` has saved.

    The output is kept through a checkpoint if `budget` has room for it.
    """

    @staticmethod
    def forward(ctx: Any, activation: nn.Module, budget: Budget, saved: SavedInputs, *tensors: Tensor) -> Tensor:
        gate, up, weight = (x.detach() for x in tensors)
        ctx.activate = partial(compiled_for_all_lengths(activate, (0, 0)), activation=activation)
        ctx.saved = saved

        def project() -> tuple[Tensor, None]:
            return F.linear(ctx.activate(gate, up), weight), None

        out, _ = keep_through_checkpoint(project, budget.spend)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dout,) = grads
        *inputs, weight = ctx.saved.saved_tensors
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            activated = ctx.activate(*inputs)
        outputs: list[Any] = [get_gradient_edge(activated)]
        dweight = dout.T @ activated
        del activated  # before its gradient is allocated
        dgate, dup = torch.autograd.grad(outputs, inputs, [dout @ weight])
        return None, None, None, dgate, dup, dweight
