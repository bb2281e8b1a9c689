"""Multi-head latent attention (MLA), with its keys and values left latent.

Expanded, those of a full sequence would be some 70 times as large. The expansion is linear, so it folds into the
queries and the output. Its matrix is found by expanding the identity, so it includes adapters and quantized weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.layers.context import ShardContext

ExpandFunction = Callable[..., tuple[Tensor, Tensor]]  # the model's `expand_kv`, which returns keys and values
PROBE_TOLERANCE = 0.05  # relative; it allows for 16-bit rounding


class FoldedKeys(NamedTuple):
    """Latent keys, and their expansion as matrices."""

    latent: Tensor  # [batch, 1, local_length, latent dim + rotary dim]
    to_keys: Tensor  # [heads, latent dim + rotary dim, key dim]
    to_values: Tensor  # [heads, latent dim, value dim]


@dataclass(frozen=True)
class LatentKeys:
    """What the model passes to attention as both keys and values.

    Args:
        expand_kv: The model's function.
        parts: Its `[batch, 1, local_length, dim]` arguments: the latent, and the rotary key that all heads share.
    """

    expand_kv: ExpandFunction
    parts: tuple[Tensor, ...]

    @property
    def shape(self) -> torch.Size:
        return self.parts[0].shape

    def expand(self) -> tuple[Tensor, Tensor]:
        """Return each head's keys and values."""
        return self.expand_kv(*self.parts)

    def fold(self) -> FoldedKeys:
        """Return the one latent head, and the matrices that would expand it."""
        latent = torch.cat(self.parts, -1)
        identity = torch.eye(latent.shape[-1], dtype=self.parts[0].dtype, device=latent.device)[None, None]
        to_keys, to_values = self.expand_kv(*identity.split([part.shape[-1] for part in self.parts], -1))
        latent_dim = self.shape[-1]
        return FoldedKeys(latent, to_keys[0], to_values[0, :, :latent_dim])


def keep_latent(
    module: nn.Module, context: ShardContext, original: ExpandFunction, *parts: Tensor
) -> tuple[Tensor, Tensor] | tuple[LatentKeys, LatentKeys]:
    """Replace the attention layer's `expand_kv`. It expands nothing, unless the expansion is not linear."""
    projection = getattr(module, "kv_b_proj", module)
    if not _stays_linear(projection):
        warn_once(
            "`kv_b_proj` has a bias, or an adapter other than LoRA and DoRA, so sparse attention gathers its keys "
            "expanded. That takes far more memory. Leave it out of the adapter's `target_modules`."
        )
        return original(*parts)
    if any(isinstance(x, nn.Dropout) and x.p and x.training for x in projection.modules()):
        warn_once("In sparse attention, an adapter's dropout on `kv_b_proj` draws one mask for all of a rank's tokens.")
    keys = LatentKeys(original, parts)
    if context.probing:
        _check_linear(keys)
    return keys, keys


def _stays_linear(projection: nn.Module) -> bool:
    """Whether it has no bias, and no adapter but LoRA and DoRA. No probe can tell, as those may be zero for now."""
    peft_layers: list[Any] = [x for x in projection.modules() if "base_layer" in dict(x.named_children())]
    for layer in peft_layers:
        is_lora = hasattr(layer, "use_dora")
        if not is_lora or not all(layer.use_dora.get(adapter) for adapter in layer.lora_variant):
            return False
    return not any("bias" in name for name, _ in projection.named_parameters())


def _check_linear(keys: LatentKeys) -> None:
    """Raise unless the matrices give the same keys and values as the model's function."""
    latent, *matrices = keys.fold()
    for expanded, matrix in zip(keys.expand(), matrices, strict=True):
        actual = latent[0, ..., : matrix.shape[1]].float() @ matrix.float()
        if (actual - expanded[0]).norm() > PROBE_TOLERANCE * expanded[0].float().norm():
            raise UnsupportedError(
                "`kv_b_proj` is not linear, so sparse attention cannot keep its keys latent. Leave it out of the "
                "adapter's `target_modules`, or take the hook off it."
            )
