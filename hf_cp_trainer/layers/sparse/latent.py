"""Multi-head latent attention, with its keys and values left latent.

Expanded, a whole row's would be some 70 times as large. The expansion is linear, so it folds into the queries and the
output. Its matrix is what the model's own function makes of the identity, so adapters and quantized weights count.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.layers.context import ShardContext


@dataclass(frozen=True)
class Latent:
    """What the model passes to attention as both keys and values."""

    expand: Callable[..., tuple[Tensor, Tensor]]
    parts: tuple[Tensor, ...]  # [rows, 1, tokens, dim]: the latent, and the rotated key that all heads share

    @property
    def shape(self) -> torch.Size:
        return self.parts[0].shape

    def expanded(self) -> tuple[Tensor, Tensor]:
        return self.expand(*self.parts)

    def folded(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the one latent head, and the `[heads, its dim, dim]` matrices that make keys and values of it."""
        latent = torch.cat(self.parts, -1)
        identity = torch.eye(latent.shape[-1], dtype=self.parts[0].dtype, device=latent.device)[None, None]
        to_keys, to_values = self.expand(*identity.split([x.shape[-1] for x in self.parts], -1))
        return latent, to_keys[0], to_values[0, :, : self.shape[-1]]


def left_latent(module: nn.Module, context: ShardContext, expand: Callable[..., Any], *parts: Tensor) -> Any:
    """Stand in for the module's `expand_kv`."""
    projection = getattr(module, "kv_b_proj", module)
    if not _stays_linear(projection):
        warn_once(
            "`kv_b_proj` has a bias, or an adapter other than LoRA and DoRA, so sparse attention gathers its keys "
            "expanded. That takes far more memory. Leave it out of the adapter's `target_modules`."
        )
        return expand(*parts)
    if any(isinstance(x, nn.Dropout) and x.p and x.training for x in projection.modules()):
        warn_once("In sparse attention, an adapter's dropout on `kv_b_proj` draws one mask for all of a rank's tokens.")
    latent = Latent(expand, parts)
    if context.probing:
        _check_linear(latent)
    return latent, latent


def _stays_linear(projection: nn.Module) -> bool:
    """No trial can tell, because a bias or an adapter may be zero for now."""
    adapted: list[Any] = [x for x in projection.modules() if "base_layer" in dict(x.named_children())]
    is_lora = all(hasattr(x, "use_dora") and all(map(x.use_dora.get, x.lora_variant)) for x in adapted)
    return is_lora and not any("bias" in name for name, _ in projection.named_parameters())


def _check_linear(latent: Latent) -> None:
    keys, *matrices = latent.folded()
    for want, matrix in zip(latent.expanded(), matrices, strict=True):
        if (keys[0, ..., : matrix.shape[1]].float() @ matrix.float() - want[0]).norm() > 0.05 * want[0].float().norm():
            raise UnsupportedError(
                "`kv_b_proj` is not linear, so sparse attention cannot keep its keys latent. Leave it out of the "
                "adapter's `target_modules`, or take the hook off it."
            )
