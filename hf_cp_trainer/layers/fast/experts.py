"""transformers' grouped experts, with fewer passes over the `[tokens x top k, hidden]` rows.

The router's weights scale the narrow activations, not the outputs. So those are not saved, and a recomputation stops
before the second product. Both ways between tokens and rows are gathers.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.liger import is_liger_code
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.transformers import apply_gate, grouped_experts_wrapped, grouped_linear, is_expert_parallel
from hf_cp_trainer.layers.context import ShardContext, context_for_fused_kernels
from hf_cp_trainer.layers.fast.fusion import compiled_for_all_lengths, fused
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts


def stacked_experts(parts: ModelParts) -> list[nn.Module]:
    """Those that use transformers' interface for experts."""
    return [module for module in parts.layers.modules() if {"has_gate", "is_transposed"} <= vars(module).keys()]


def fuse_experts(*_: object) -> Undoable:
    return grouped_experts_wrapped(_experts)


def liger_experts(parts: ModelParts) -> list[nn.Module]:
    return [module for module in parts.find(stacked_experts) if is_liger_code(module.forward)]


def restore_class_forward(module: nn.Module, _: object) -> Undoable:
    return patched(module, "forward", MethodType(type(module).forward, module))


def _experts(stock: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
    context = context_for_fused_kernels()
    if context is None or context.probing or kwargs or not _is_plain(module):
        return stock(module, *args, **kwargs)
    context.kernels["experts"].add("grouped products")
    size, parameters = context.config.mlp_chunk_tokens, _parameters(module)
    if len(args[0]) <= size:
        return _run(context, module, *args, *parameters)
    chunks = zip(*(x.split(size) for x in args), strict=True)
    return torch.cat([checkpoint(_run, context, module, *chunk, *parameters, use_reentrant=False) for chunk in chunks])


def _parameters(module: Any) -> list[Any]:
    """Read during the module's call: PEFT adds an adapter to the weights only then, not when a chunk is recomputed."""
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    return [*(getattr(module, name) for name in names), *biases]


def _is_plain(module: Any) -> bool:
    has_weights_in_activation = (
        hasattr(module, "act_fn") and isinstance(module.act_fn, nn.Module) and trainable(module.act_fn)
    )
    is_local = all(type(x) in (Tensor, nn.Parameter) for x in module.parameters()) and not is_expert_parallel(module)
    return is_local and not (module.has_post_expert_norm or has_weights_in_activation)


def _run(context: ShardContext, module: Any, x: Tensor, chosen: Tensor, weights: Tensor, *parameters: Any) -> Tensor:
    """`x` is `[tokens, hidden]`. The `chosen` experts and their `weights` are `[tokens, top k]`."""
    up, down, up_bias, down_bias = parameters
    experts, order = chosen.flatten().sort(stable=True)  # a row for each choice, by expert
    ends = torch.searchsorted(experts, torch.arange(module.num_experts, device=x.device), right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device)).view_as(chosen)
    tokens = order // chosen.shape[1]
    add = compiled_for_all_lengths(_sum_rows, (0, 0)) if context.fuses else _sum_rows

    rows = _Gather.apply(x, _take_rows, tokens, add, places)
    rows = grouped_linear(rows, up, ends, is_transposed=module.is_transposed)
    rows = fused(context, _activate, (0, 0, 0), rows, weights.flatten().gather(0, order), experts, up_bias, module)
    rows = grouped_linear(rows, down, ends, is_transposed=module.is_transposed)
    out = _Gather.apply(rows, add, places, _take_rows, tokens)
    if down_bias is not None:
        shares = weights.new_zeros(len(x), module.num_experts).scatter_add(1, chosen, weights)
        out = torch.addmm(out, shares.to(out.dtype), down_bias.to(out.dtype))
    return out.to(x.dtype)


def _activate(rows: Tensor, weights: Tensor, experts: Tensor, bias: Tensor | None, module: Any) -> Tensor:
    biased = rows if bias is None else rows + bias[experts]
    activated = apply_gate(module, biased) if module.has_gate else module.act_fn(biased)
    return (activated * weights[:, None]).to(rows.dtype)


def _take_rows(x: Tensor, tokens: Tensor) -> Tensor:
    return x.index_select(0, tokens)


def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    first, *others = (rows[index] for index in places.unbind(1))  # compiled, this is faster than a sum over an axis
    return sum(others, first.float()).to(rows.dtype)


class _Gather(torch.autograd.Function):
    """A gather whose adjoint is another."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, apply: Callable, index: Tensor, adjoint: Callable, adjoint_index: Tensor
    ) -> Tensor:
        ctx.adjoint, ctx.index = adjoint, adjoint_index.int()  # saving it would make a recomputation run this far
        return apply(x.detach(), index.int())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.adjoint(grads[0], ctx.index), None, None, None, None
