"""When a linear layer's product may be taken without calling the layer."""

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import has_hooks


def is_plain_linear(module: nn.Module) -> bool:
    """Whether nothing depends on its being called."""
    return type(module) is nn.Linear and not has_hooks(module) and "forward" not in vars(module)


def are_plain_tensors(*tensors: Tensor) -> bool:
    return all(type(x) in (Tensor, nn.Parameter) for x in tensors)


def are_plain_operands(x: Tensor, *others: Tensor) -> bool:
    """Whether they are ordinary tensors of one type, which autocast would not change."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    return x.ndim > 1 and are_plain_tensors(x, *others) and all(y.dtype == dtype for y in (x, *others))
