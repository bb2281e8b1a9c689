"""How much memory a step can spare, and giving back what it no longer needs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import upstream
from .anatomy import Anatomy
from .chunks import trainable
from .config import ContextParallelConfig
from .session import Session

UNLIMITED = 2**62
USABLE = 0.85  # the rest is left for fragmentation and communication buffers


def spare_bytes(session: Session, anatomy: Anatomy, tokens: int) -> int:
    """Estimate what is left at the peak of a checkpointed step, for attention outputs to stay in."""
    keep, device = session.config.keep_attention, session.mesh.cp.device
    if keep is not None or device.type != "cuda":
        return 0 if keep is False else UNLIMITED
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    size = 2 if session.mesh.accelerator.mixed_precision != "no" else next(anatomy.layers.parameters()).element_size()
    config, layers = anatomy.config, list(anatomy.layers.children())
    activations = tokens * len(layers) * config.hidden_size + layer_values(config, tokens, session.config)
    weights = 4 * (config.vocab_size * config.hidden_size + max(map(count_parameters, layers)))
    return max(0, int(USABLE * free) - session.reserved_bytes - size * (activations + weights))


def layer_values(config: Any, tokens: int, options: ContextParallelConfig) -> int:
    """Estimate the 16-bit values that one layer holds at the peak of its backward."""
    hidden, inner = config.hidden_size, _width(config, "intermediate_size") or 4 * config.hidden_size
    routed = ((_width(config, "moe_intermediate_size") or inner) + hidden) * _width(config, "num_experts_per_tok")
    return tokens * (20 * hidden + 6 * routed) + 5 * inner * min(tokens, options.mlp_chunk_tokens)


def count_parameters(module: nn.Module | None) -> int:
    return sum(parameter.numel() for parameter in module.parameters()) if module is not None else 0


def optimizer_bytes(model: nn.Module, optimizer: Any, holds_whole_gradients: bool) -> int:
    """Estimate what gradients and Adam's two moments will add to what is allocated now."""
    learning = trainable(model)
    local = sum(getattr(parameter, "to_local", parameter.detach)().nbytes for parameter in learning)
    moments = 0 if getattr(optimizer, "state", None) else 2
    return (1 + moments) * local + holds_whole_gradients * sum(2 * parameter.numel() for parameter in learning)


def release(tensors: Iterable[Tensor]) -> None:
    """Free tensors that a caller's frame still names, but will not read. A read would give NaN, not a wrong number."""
    for tensor in tensors:
        for x in (tensor, upstream.view_base(tensor)):
            if x is not None and x.is_floating_point():
                x.data = x.new_full((), torch.nan).expand(x.shape)


def _width(config: Any, name: str) -> int:
    value = getattr(config, name, None) or 0
    return max(value) if isinstance(value, list | tuple) else value
