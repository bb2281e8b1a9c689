"""Gated MLPs, `down(act(gate(x)) * up(x))`, with a fused activation.

The down projection would save that product, a quarter of all that a layer saves. Here backward makes it again.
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
from hf_cp_trainer.layers.context import Budget, context_for_fused_kernels
from hf_cp_trainer.layers.fast.fusion import compiled_for_all_lengths, run_fused
from hf_cp_trainer.layers.fast.linear import are_plain_operands, is_plain_linear
from hf_cp_trainer.layers.keeping import kept_through_checkpoint
from hf_cp_trainer.layers.mlp import SavedEarly, mlps
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.introspection import is_custom
from hf_cp_trainer.model.parts import ModelParts


def gated_mlps(parts: ModelParts) -> list[nn.Module]:
    """transformers' own, unless someone other than Liger has replaced their `forward`."""
    return [
        module
        for module in parts.find(mlps)
        if (_has_own_forward(module) or is_liger_code(module.forward))
        and _is_gated(type(module).forward)
        and _is_plain_activation(getattr(module, "act_fn", None))
    ]


def normed_mlps(parts: ModelParts) -> list[nn.Module]:
    """Those whose output a norm saves, as in Gemma. A recomputation takes their last product, unless that was kept."""
    gated, norms = set(parts.find(gated_mlps)), ("post_feedforward", "post_mlp")
    layers = [x for x in parts.layers.children() if any(name.startswith(norms) for name, _ in x.named_children())]
    found: list[Any] = [module for layer in layers for module in layer.children() if module in gated]
    return [module for module in found if type(module.down_proj) is nn.Linear]


@cache
def _is_gated(forward: Callable[..., Any]) -> bool:
    """Run it on symbols. A `forward` that reads anything else of its module, or does anything more, fails."""
    names = ("gate_proj", "up_proj", "act_fn", "down_proj")
    module, x = SimpleNamespace(**{name: partial(_Symbol, name) for name in names}), _Symbol("x")
    wanted = module.down_proj(module.act_fn(module.gate_proj(x)) * module.up_proj(x))
    try:
        return defining_module(forward).startswith("transformers.models.") and forward(module, x).text == wanted.text
    except Exception:
        return False


class _Symbol:
    def __init__(self, name: str, *operands: "_Symbol") -> None:
        self.text: str = f"{name}({', '.join(x.text for x in operands)})"

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol("product", self, other)


def _has_own_forward(module: nn.Module) -> bool:
    """Where it has no kernel from the hub, `from_pretrained` binds the class's `forward` to the module."""
    return getattr(module.forward, "__func__", None) is type(module).forward


def _is_plain_activation(act: Any) -> bool:
    is_stock = isinstance(act, nn.Module) and not is_custom(act) and _has_own_forward(act)
    return is_stock and not (act.state_dict() or isinstance(act, nn.RReLU) or getattr(act, "inplace", False))


def fuse_gated_mlp(module: nn.Module, parts: ModelParts) -> Undoable:
    if not _is_gated(type(module).forward):  # its class has been patched since it was found
        return nullcontext()
    return patched(module, "forward", partial(_forward, module, module.forward, module in parts.find(normed_mlps)))


def _forward(module: Any, stock: Callable[..., Tensor], is_normed: bool, /, *args: Any, **kwargs: Any) -> Tensor:
    context = context_for_fused_kernels()
    if context is None or not context.fuses or kwargs or has_hooks(module.act_fn):
        return stock(*args, **kwargs)
    context.kernels["MLPs"].add("fused")
    (x,) = args
    gate = module.gate_proj(x).flatten(0, -2)
    up = module.up_proj(x).flatten(0, -2)
    down = module.down_proj
    saves_its_input = is_plain_linear(down) and down.weight.requires_grad and down.bias is None
    if not (saves_its_input and are_plain_operands(gate, up, down.weight)):
        return down(run_fused(_activate, (0, 0), gate, up, module.act_fn).unflatten(0, x.shape[:-1]))
    gate = SavedEarly.apply(gate, up, down.weight)
    budget = context.budget if is_normed and context.budget.covers_mlps else Budget()
    return _Down.apply(module.act_fn, budget, gate.grad_fn, gate, up, down.weight).unflatten(0, x.shape[:-1])


def _activate(gate: Tensor, up: Tensor, act: nn.Module) -> Tensor:
    return (type(act).forward(act, gate) * up).to(up.dtype)


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, act: nn.Module, budget: Budget, saver: Any, *tensors: Tensor) -> Tensor:
        gate, up, weight = (x.detach() for x in tensors)
        ctx.activate = partial(compiled_for_all_lengths(_activate, (0, 0)), act=act)
        ctx.saver = saver
        return kept_through_checkpoint(lambda: (F.linear(ctx.activate(gate, up), weight), None), budget.spend)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        *inputs, weight = ctx.saver.saved_tensors
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            product = ctx.activate(*inputs)
        edges: list[Any] = [get_gradient_edge(product)]
        dweight = grads[0].T @ product
        del product  # before its gradient is made
        return None, None, None, *torch.autograd.grad(edges, inputs, [grads[0] @ weight]), dweight
