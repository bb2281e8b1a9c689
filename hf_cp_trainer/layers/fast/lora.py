"""LoRA with no extra pass over the activations: the base layer's product is added in place onto the adapter's.

It needs no `ShardContext`. So it also runs where none is active, as in the backward of a chunked MLP.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from hf_cp_trainer.compat.python import defining_module
from hf_cp_trainer.compat.torch import in_selective_checkpoint
from hf_cp_trainer.layers.checkpointing import SavedInputs, SaveEarly
from hf_cp_trainer.layers.fast.guards import are_plain_operands, are_plain_tensors, is_plain_linear
from hf_cp_trainer.layers.fp8.linear import as_plain_fp8
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer


def lora_linears(parts: ModelParts) -> list[nn.Module]:
    """Return PEFT's LoRA layers that wrap an `nn.Linear`."""
    return [
        module
        for module in parts.layers.modules()
        if defining_module(module.forward) == "peft.tuners.lora.layer" and type(module.base_layer) is nn.Linear
    ]


def fused_lora_forward(
    module: "LoraLayer", stock: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Return `base(x) + scale * lora_B(lora_A(dropout(x)))`. Where that cannot be fused, call the `stock` forward."""
    if torch.compiler.is_compiling() or args or kwargs:
        return stock(x, *args, **kwargs)
    adapter = _fusable_adapter(module, x)
    if adapter is None:
        return stock(x)
    base = module.base_layer
    lora_a = module.lora_A[adapter]
    scale = module.scaling[adapter]
    after_dropout = module.lora_dropout[adapter](x)
    tokens = x.flatten(0, -2)
    b_weight = module.lora_B[adapter].weight.to(x.dtype)  # as autocast would: PEFT keeps adapters in fp32

    can_skip_lora_a = is_plain_linear(lora_a) and lora_a.bias is None and lora_a.weight.requires_grad
    if (fp8 := as_plain_fp8(base)) and fp8.takes(x):  # an FP8 product cannot be added onto another, so it comes first
        low_rank = (lora_a(after_dropout) * scale).flatten(0, -2)
        out = fp8.project(x).addmm_(low_rank, b_weight.T)
    elif after_dropout is x and can_skip_lora_a and not trainable(base):
        a_weight = lora_a.weight.to(x.dtype)
        low_rank = F.linear(tokens.detach(), a_weight.detach()) * scale
        tokens = SaveEarly.apply(tokens, low_rank, a_weight, b_weight, base.weight)
        out = _FusedLora.apply(tokens.grad_fn, scale, base.bias, tokens, low_rank, a_weight, b_weight, base.weight)
    else:
        low_rank = (lora_a(after_dropout) * scale).flatten(0, -2)
        out = _sum_of_products(tokens, low_rank, b_weight, base.weight, base.bias)
    return out.unflatten(0, x.shape[:-1])


def _fusable_adapter(module: "LoraLayer", x: Tensor) -> str | None:
    """Return the active adapter's name, if there is just one, and the base layer and `lora_B` need not be called."""
    if in_selective_checkpoint():  # it may keep a product, and raises if that is then changed in place
        return None
    adapters = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or len(adapters) != 1:
        return None
    (adapter,) = adapters
    if adapter in module.lora_variant:  # such as DoRA
        return None
    base = module.base_layer
    lora_b = module.lora_B[adapter]
    if not ((is_plain_linear(base) or as_plain_fp8(base)) and is_plain_linear(lora_b) and lora_b.bias is None):
        return None
    adapter_weights = (module.lora_A[adapter].weight, lora_b.weight)
    if torch.is_autocast_enabled(x.device.type):
        is_plain = are_plain_operands(x, base.weight) and are_plain_tensors(*adapter_weights)
    else:
        is_plain = are_plain_operands(x, base.weight, *adapter_weights)
    return adapter if is_plain else None


def _sum_of_products(x: Tensor, low_rank: Tensor, b_weight: Tensor, base_weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `low_rank @ b_weight.T + x @ base_weight.T + bias`, with no separate addition."""
    return F.linear(low_rank, b_weight, bias).addmm_(x, base_weight.T)


class _FusedLora(torch.autograd.Function):
    """LoRA on a frozen base layer, without dropout. Both products then read one input, so backward fuses them too.

    Its tensors are those that `SaveEarly` has saved: the input, its scaled product with A, and the three weights.
    """

    @staticmethod
    def forward(ctx: Any, saved: SavedInputs, scale: float, bias: Tensor | None, *tensors: Tensor) -> Tensor:
        ctx.saved = saved
        ctx.scale = scale
        x, low_rank, _, b_weight, base_weight = tensors
        return _sum_of_products(x, low_rank, b_weight, base_weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dout,) = grads
        x, low_rank, a_weight, b_weight, base_weight = ctx.saved.saved_tensors
        x_requires_grad, _, _, b_requires_grad, _ = ctx.saved.needs_input_grad
        dlow_rank = dout @ b_weight * ctx.scale
        dx = _sum_of_products(dout, dlow_rank, a_weight.T, base_weight.T, None) if x_requires_grad else None
        da_weight = dlow_rank.T @ x
        db_weight = dout.T @ low_rank if b_requires_grad else None
        return None, None, None, dx, None, da_weight, db_weight, None
