"""LoRA with no passes of its own over the activations: the base layer's product is added onto the adapter's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from hf_cp_trainer.compat.python import defining_module
from hf_cp_trainer.compat.torch import in_selective_checkpoint
from hf_cp_trainer.layers.fast.linear import are_plain_operands, are_plain_tensors, is_plain_linear
from hf_cp_trainer.layers.mlp import SavedEarly
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts


def lora_linears(parts: ModelParts) -> list[nn.Module]:
    return [
        module
        for module in parts.layers.modules()
        if defining_module(module.forward) == "peft.tuners.lora.layer" and type(module.base_layer) is nn.Linear
    ]


def fused_lora_forward(module: Any, stock: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if torch.compiler.is_compiling() or args or kwargs or (name := _only_plain_adapter(module, x)) is None:
        return stock(x, *args, **kwargs)
    base, down, up, scale = module.base_layer, module.lora_A[name], module.lora_B[name], module.scaling[name]
    dropped, rows = module.lora_dropout[name](x), x.flatten(0, -2)
    is_usual = is_plain_linear(down) and down.bias is None and down.weight.requires_grad and not trainable(base)
    up_weight = up.weight.to(x.dtype)  # as autocast would: PEFT keeps adapters in fp32
    if dropped is x and is_usual:
        down_weight = down.weight.to(x.dtype)
        low = F.linear(rows.detach(), down_weight.detach()) * scale
        rows = SavedEarly.apply(rows, low, down_weight, up_weight, base.weight)
        out = _Adapted.apply(rows.grad_fn, scale, base.bias, rows, low, down_weight, up_weight, base.weight)
    else:
        out = _sum_of_products(rows, (down(dropped) * scale).flatten(0, -2), up_weight, base.weight, base.bias)
    return out.unflatten(0, x.shape[:-1])


def _sum_of_products(x: Tensor, low: Tensor, up: Tensor, base: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(low, up, bias).addmm_(x, base.T)


class _Adapted(torch.autograd.Function):
    """Without dropout, both products read the same input, so backward can add one onto the other too."""

    @staticmethod
    def forward(ctx: Any, saver: Any, scale: float, bias: Tensor | None, *tensors: Tensor) -> Tensor:
        ctx.saver, ctx.scale = saver, scale
        x, low, _, up, base = tensors
        return _sum_of_products(x, low, up, base, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, low, down, up, base), (dout,) = ctx.saver.saved_tensors, grads
        wants_x, _, _, wants_up, _ = ctx.saver.needs_input_grad
        dlow = dout @ up * ctx.scale
        dx = _sum_of_products(dout, dlow, down.T, base.T, None) if wants_x else None
        return None, None, None, dx, None, dlow.T @ x, dout.T @ low if wants_up else None, None


def _only_plain_adapter(module: Any, x: Tensor) -> str | None:
    """The active adapter, if there is one, and nothing depends on the calls of the two layers that are passed by."""
    if in_selective_checkpoint():  # which may keep a product, and refuses to see it changed in place
        return None
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or len(names) != 1 or names[0] in module.lora_variant:
        return None
    (name,) = names
    passed_by = module.base_layer, module.lora_B[name]
    if not all(map(is_plain_linear, passed_by)) or passed_by[1].bias is not None:
        return None
    adapter = module.lora_A[name].weight, module.lora_B[name].weight
    if torch.is_autocast_enabled(x.device.type):
        is_plain = are_plain_operands(x, module.base_layer.weight) and are_plain_tensors(*adapter)
    else:
        is_plain = are_plain_operands(x, module.base_layer.weight, *adapter)
    return name if is_plain else None
