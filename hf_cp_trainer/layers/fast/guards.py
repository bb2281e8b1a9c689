"""When a fused form may run in place of the model's own code. If a guard fails, the form calls the original."""

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import has_hooks
from hf_cp_trainer.layers.context import ShardContext, active_context, in_unbound_checkpoint


def context_for_fused_form(*, needs_compiler: bool) -> ShardContext | None:
    """Return the active context, or `None` where a layer must run the model's own code.

    That is outside a sharded decoder, in the probe, under `torch.compile`, and in a checkpoint that the model makes
    itself. The recomputation of such a checkpoint finds no context, and must save the same tensors as its first run.

    Args:
        needs_compiler: The form is faster only if it is compiled, so return `None` unless the context fuses.
    """
    if torch.compiler.is_compiling():
        return None
    context = active_context()
    if context is None or context.probing or in_unbound_checkpoint():
        return None
    if needs_compiler and not context.fuses:
        return None
    return context


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it is an `nn.Linear` with no hooks and no patch, so that its product may be taken without calling it."""
    return type(module) is nn.Linear and not has_hooks(module) and "forward" not in vars(module)


def are_plain_tensors(*tensors: Tensor) -> bool:
    """Whether none is of a subclass, such as a `DTensor` or a quantized weight."""
    return all(type(x) in (Tensor, nn.Parameter) for x in tensors)


def are_plain_operands(x: Tensor, *others: Tensor) -> bool:
    """Whether the operands of a matrix product are plain tensors of one dtype, which autocast would not change."""
    device_type = x.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
    return x.ndim > 1 and are_plain_tensors(x, *others) and all(operand.dtype == dtype for operand in (x, *others))
