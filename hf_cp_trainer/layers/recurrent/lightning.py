"""MiniMax's lightning attention, whose scan is a loop in the middle of its `forward`."""

from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function
from hf_cp_trainer.layers.recurrent.scan import run_scan
from hf_cp_trainer.layers.recurrent.signatures import Scan

if TYPE_CHECKING:
    from transformers.models.minimax.modeling_minimax import MiniMaxLightningAttention

DECAYS = ("slope_rate", "query_decay", "key_decay", "diagonal_decay")  # its buffers, with values for each head
_SCAN = Scan(positional=("qkv",), value="qkv", per_token=("qkv",), per_head=DECAYS)


def is_lightning_attention(module: nn.Module) -> bool:
    return set(DECAYS) <= {name for name, _ in module.named_buffers(recurse=False)}


def lightning_attention(
    module: "MiniMaxLightningAttention",
    context: ShardContext,
    original: Function,
    hidden_states: Tensor,
    position_embeddings: object,
    attention_mask: Tensor | None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """Replace the layer's `forward`. The projections and the norm, which span all heads, run on this rank's tokens."""
    qkv = module.act_fn(module.qkv_proj(hidden_states))
    if attention_mask is not None:
        qkv = qkv * attention_mask[..., None].to(qkv.dtype)
    decays = {name: getattr(module, name) for name in DECAYS}
    decays["diagonal_decay"] = module.diagonal_decay[0]  # so that its first axis is the heads too
    out = run_scan(_SCAN, context, partial(_run_loop, module), qkv.unflatten(-1, (-1, 3 * module.head_dim)), **decays)
    out = module.norm(out[..., : module.head_dim].flatten(2))  # in the probe, the scan returns all of `qkv`
    return module.out_proj(module.output_gate(hidden_states).sigmoid() * out), None


def _run_loop(module: "MiniMaxLightningAttention", qkv: Tensor, diagonal_decay: Tensor, **decays: Tensor) -> Tensor:
    """Run the model's own `forward` on `[batch, length, some heads, 3 * dim]`, with only its loop in effect."""
    identity = nn.Identity()
    stand_in = SimpleNamespace(
        qkv_proj=identity,
        act_fn=identity,
        norm=identity,
        out_proj=identity,
        output_gate=_open_gate,
        num_attention_heads=qkv.shape[2],
        head_dim=module.head_dim,
        block_size=module.block_size,
        diagonal_decay=diagonal_decay[None],
        **decays,
    )
    out = type(module).forward(stand_in, qkv.flatten(2), None, None)[0]
    return out.unflatten(-1, (-1, module.head_dim))


def _open_gate(x: Tensor) -> Tensor:
    """Return the logit whose sigmoid is 1."""
    return x.new_full((), torch.inf)
