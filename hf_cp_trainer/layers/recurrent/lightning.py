"""MiniMax's lightning attention, whose scan is a loop in the middle of its `forward`."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.recurrent.scan import Scan, run_scan

DECAYS = ("slope_rate", "query_decay", "key_decay", "diagonal_decay")
_SCAN = Scan(("qkv",), "qkv", ("qkv",), per_head=DECAYS, package=None)


def is_lightning_attention(module: nn.Module) -> bool:
    return set(DECAYS) <= {name for name, _ in module.named_buffers(recurse=False)}


def lightning_attention(
    module: Any,
    context: ShardContext,
    original: Callable[..., Any],
    hidden_states: Tensor,
    position_embeddings: Any,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The projections and the norm, which span all heads, run on this rank's tokens."""
    qkv = module.act_fn(module.qkv_proj(hidden_states))
    qkv = qkv if attention_mask is None else qkv * attention_mask[..., None].to(qkv.dtype)
    decays = {name: getattr(module, name) for name in DECAYS} | {"diagonal_decay": module.diagonal_decay[0]}
    out = run_scan(_SCAN, context, partial(_loop, module), qkv.unflatten(-1, (-1, 3 * module.head_dim)), **decays)
    out = module.norm(out[..., : module.head_dim].flatten(2))  # the probe's stand-in returns all of `qkv`
    return module.out_proj(module.output_gate(hidden_states).sigmoid() * out), None


def _loop(module: Any, qkv: Tensor, **decays: Tensor) -> Tensor:
    """Run the model's own `forward` for some heads, with all but its loop made the identity."""
    bare = SimpleNamespace(
        **dict.fromkeys(("qkv_proj", "act_fn", "norm", "out_proj"), nn.Identity()),
        **decays | {"diagonal_decay": decays["diagonal_decay"][None]},
        output_gate=lambda x: x.new_full((), torch.inf),
        num_attention_heads=qkv.shape[2], head_dim=module.head_dim, block_size=module.block_size,
    )  # fmt: skip
    return type(module).forward(bare, qkv.flatten(2), None, None)[0].unflatten(-1, (-1, module.head_dim))
