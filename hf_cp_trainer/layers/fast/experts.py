"""transformers' grouped experts, with fewer passes over memory.

The two grouped products run on all `Assignments`, sorted by expert.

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
from hf_cp_trainer.layers.assignments import Assignments
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import maybe_fused
from hf_cp_trainer.layers.fast.guards import are_plain_tensors, context_for_fused_form
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts


class Experts(nn.Module):
    """For type checking: the attributes of a module that uses transformers' interface for experts."""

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
    assignments = Assignments.of(top_k_experts, context.fuses)
    ends = assignments.ends(len(up))
    hidden = grouped_linear(assignments.select(x), up, ends, is_transposed=module.is_transposed)
    router_weights = assignments.weights(top_k_weights)
    hidden = maybe_fused(context, _activate, (0, 0, 0), hidden, router_weights, assignments.experts, up_bias, module)
    out = assignments.sum(grouped_linear(hidden, down, ends, is_transposed=module.is_transposed))
    if down_bias is not None:
        dense_weights = top_k_weights.new_zeros(len(x), len(up)).scatter_add(1, top_k_experts, top_k_weights)
        out = torch.addmm(out, dense_weights.to(out.dtype), down_bias.to(out.dtype))
    return out.to(x.dtype)


def _activate(hidden: Tensor, router_weights: Tensor, experts: Tensor, bias: Tensor | None, module: Experts) -> Tensor:
    """Apply the bias, the activation and the router's weight to each assignment."""
    biased = hidden if bias is None else hidden + bias[experts]
    activated = apply_gate(module, biased) if module.has_gate else module.act_fn(biased)
    return (activated * router_weights[:, None]).to(hidden.dtype)
