"""transformers' grouped experts, with fewer passes over memory.

An *assignment* is one token with one of its top-k experts. The two grouped products run on all assignments, sorted by
expert. Both ways between tokens and assignments are gathers.

The router's weights scale the narrow activations, not the wide outputs. So the outputs are not saved for backward, and
a recomputation stops before the second product.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.liger import is_liger_code
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.transformers import apply_gate, grouped_experts_wrapped, grouped_linear, is_expert_parallel
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import compiled_for_all_lengths, maybe_fused
from hf_cp_trainer.layers.fast.guards import are_plain_tensors, context_for_fused_form
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts

GatherFunction = Callable[[Tensor, Tensor], Tensor]  # takes a tensor and an index


class Experts(nn.Module):
    """For type checking: the attributes of a module that uses transformers' interface for experts."""

    num_experts: int
    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_transposed: bool
    act_fn: Callable[[Tensor], Tensor]


class _Weights(NamedTuple):
    """The stacked weights of all experts."""

    up: Tensor  # with the gate's, if there is a gate
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None


def stacked_experts(parts: ModelParts) -> list[nn.Module]:
    """Return the modules that use transformers' interface for experts."""
    return [module for module in parts.layers.modules() if {"has_gate", "is_transposed"} <= vars(module).keys()]


def fuse_experts(*_: object) -> Undoable:
    """Wrap transformers' function for grouped experts. Calls by other models and other threads pass through.

    Only a call of that function shows what a module computes: its `forward` may be a user's, or run FP8 experts.
    """
    return grouped_experts_wrapped(_forward)


def liger_experts(parts: ModelParts) -> list[nn.Module]:
    """Return the experts whose `forward` Liger has replaced."""
    return [module for module in parts.find(stacked_experts) if is_liger_code(module.forward)]


def restore_class_forward(module: nn.Module, _: object) -> Undoable:
    """Make a module run its class's `forward`, instead of one that was set on the instance."""
    return patched(module, "forward", MethodType(type(module).forward, module))


def _forward(original: Callable[..., Tensor], module: Experts, *args: Tensor, **kwargs: Any) -> Tensor:
    """Run the experts, on `mlp_chunk_tokens` tokens at a time."""
    context = context_for_fused_form(needs_compiler=False)
    if context is None or kwargs or not _is_supported(module):
        return original(module, *args, **kwargs)
    context.kernels["experts"].add("grouped products")
    chunk_size = context.config.mlp_chunk_tokens
    weights = _read_weights(module)
    x, top_k_experts, top_k_weights = args
    if len(x) <= chunk_size:
        return _run_experts(context, module, x, top_k_experts, top_k_weights, *weights)
    chunks = zip(*(tensor.split(chunk_size) for tensor in args), strict=True)
    outputs = [checkpoint(_run_experts, context, module, *chunk, *weights, use_reentrant=False) for chunk in chunks]
    return torch.cat(outputs)


def _read_weights(module: Experts) -> _Weights:
    """Read the weights during the module's call. PEFT adds its adapter only then, not when a chunk is recomputed."""
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    names = (up_name, "down_proj")
    up_bias, down_bias = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)
    up, down = (getattr(module, name) for name in names)
    return _Weights(up, down, up_bias, down_bias)


def _is_supported(module: Experts) -> bool:
    """Whether all experts are on this rank as plain tensors, with no norm and no trainable activation."""
    if not are_plain_tensors(*module.parameters()) or is_expert_parallel(module) or module.has_post_expert_norm:
        return False
    activation = getattr(module, "act_fn", None)
    return not (isinstance(activation, nn.Module) and trainable(activation))


def _run_experts(
    context: ShardContext,
    module: Experts,
    x: Tensor,
    top_k_experts: Tensor,
    top_k_weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    """Return the weighted sum of each token's experts, for an `x` of `[tokens, hidden]`.

    The router's `top_k_experts` and `top_k_weights` are `[tokens, k]`. The last four arguments are the `_Weights`.
    """
    experts, order = top_k_experts.flatten().sort(stable=True)  # `experts` has each assignment's expert
    ends = torch.searchsorted(experts, torch.arange(module.num_experts, device=x.device), right=True, out_int32=True)
    assignments = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    assignments = assignments.view_as(top_k_experts)  # each token's
    tokens = order // top_k_experts.shape[1]  # each assignment's
    sum_assignments = compiled_for_all_lengths(_sum_assignments, (0, 0)) if context.fuses else _sum_assignments

    hidden = _Gather.apply(x, _select_tokens, tokens, sum_assignments, assignments)
    hidden = grouped_linear(hidden, up, ends, is_transposed=module.is_transposed)
    hidden = maybe_fused(
        context, _activate, (0, 0, 0), hidden, top_k_weights.flatten().gather(0, order), experts, up_bias, module
    )
    hidden = grouped_linear(hidden, down, ends, is_transposed=module.is_transposed)
    out = _Gather.apply(hidden, sum_assignments, assignments, _select_tokens, tokens)
    if down_bias is not None:
        dense_weights = top_k_weights.new_zeros(len(x), module.num_experts).scatter_add(1, top_k_experts, top_k_weights)
        out = torch.addmm(out, dense_weights.to(out.dtype), down_bias.to(out.dtype))
    return out.to(x.dtype)


def _activate(hidden: Tensor, router_weights: Tensor, experts: Tensor, bias: Tensor | None, module: Experts) -> Tensor:
    """Apply the bias, the activation and the router's weight to each assignment."""
    biased = hidden if bias is None else hidden + bias[experts]
    activated = apply_gate(module, biased) if module.has_gate else module.act_fn(biased)
    return (activated * router_weights[:, None]).to(hidden.dtype)


def _select_tokens(x: Tensor, tokens: Tensor) -> Tensor:
    """Turn `[tokens, hidden]` into `[assignments, hidden]`."""
    return x.index_select(0, tokens)


def _sum_assignments(hidden: Tensor, assignments: Tensor) -> Tensor:
    """Turn `[assignments, hidden]` into `[tokens, hidden]`, by summing each token's assignments in fp32."""
    first, *others = (hidden[index] for index in assignments.unbind(1))  # compiled, this beats a sum over an axis
    return sum(others, first.float()).to(hidden.dtype)


class _Gather(torch.autograd.Function):
    """Computes `gather(x, index)`. Its backward is another gather, `adjoint(grad, adjoint_index)`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gather: GatherFunction, index: Tensor, adjoint: GatherFunction, adjoint_index: Tensor
    ) -> Tensor:
        ctx.adjoint = adjoint
        ctx.adjoint_index = adjoint_index.int()  # `save_for_backward` would make a recomputation run this far
        return gather(x.detach(), index.int())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(grads[0], ctx.adjoint_index), None, None, None, None
