"""LoRA with no passes of its own over the output: the base layer's product is added onto the adapter's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.layers.fast.linear import are_plain_operands, is_plain_linear
from hf_cp_trainer.model.parts import ModelParts


def lora_linears(parts: ModelParts) -> list[nn.Module]:
    return [
        module
        for module in parts.layers.modules()
        if defining_module(module.forward) == "peft.tuners.lora.layer" and type(module.base_layer) is nn.Linear
    ]


@contextmanager
def lora_in_one_pass(parts: ModelParts) -> Iterator[None]:
    with ExitStack() as stack:
        for module in parts.find(lora_linears):
            stack.enter_context(patched(module, "forward", partial(_forward, module, module.forward)))
        yield


def _forward(module: Any, stock: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if torch.compiler.is_compiling() or args or kwargs or (name := _only_plain_adapter(module, x)) is None:
        return stock(x, *args, **kwargs)
    base, up = module.base_layer, module.lora_B[name]
    low = module.lora_A[name](module.lora_dropout[name](x)) * module.scaling[name]
    out = F.linear(low.flatten(0, -2), up.weight, base.bias).addmm_(x.flatten(0, -2), base.weight.T)
    return out.unflatten(0, x.shape[:-1])


def _only_plain_adapter(module: Any, x: Tensor) -> str | None:
    """The active adapter, if there is one, and nothing depends on the calls of the two layers that are passed by."""
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or len(names) != 1 or names[0] in module.lora_variant:
        return None
    (name,) = names
    passed_by = module.base_layer, module.lora_B[name]
    if not all(map(is_plain_linear, passed_by)) or passed_by[1].bias is not None:
        return None
    return name if are_plain_operands(x, *(part.weight for part in (*passed_by, module.lora_A[name]))) else None
