"""What a rank holds during a step with activation checkpointing, in bytes."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.model.parts import ModelParts

UNLIMITED = 2**62
USABLE = 0.85  # of free memory; the rest is left for fragmentation and communication buffers
SPENDABLE = 0.9  # the same, once a step has been measured


@dataclass(frozen=True)
class Footprint:
    """The parts of a step's memory, apart from the sharded weights and the optimizer's state."""

    checkpoints: int  # each layer's input
    attention: int  # each attention's output, if all are kept
    layer: int  # one layer at the peak of its backward, with its gathered weights and their gradients
    head: int  # the gathered head
    loss: int  # a chunk of logits, and the head's gradient

    @classmethod
    def of(
        cls, parts: ModelParts, tokens: int, options: ContextParallelConfig, learning: bool = True, size: int = 2
    ) -> "Footprint":
        """For `tokens` on this rank, in values of `size` bytes. With adapters, the weights are not `learning`."""
        config, layers, head = parts.config, list(parts.layers.children()), count_parameters(parts.head)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
        attending = sum((kind.endswith("attention") and "linear" not in kind) or "hybrid" in kind for kind in kinds)
        heads = getattr(config, "num_attention_heads", None) or 0
        head_dim = getattr(config, "head_dim", None) or parts.width // max(1, heads)
        layer_weights = (2 + 2 * learning) * max(parts.find(layer_sizes).values())
        return cls(
            checkpoints=size * tokens * parts.width * len(layers),
            attention=size * tokens * attending * heads * head_dim,
            layer=size * (_layer_values(config, tokens, options) + layer_weights),
            head=size * head,
            loss=size * (head * (1 + 2 * learning) + options.loss_chunk_tokens * config.vocab_size),
        )


def peak_bytes(parts: ModelParts, length: int, cp: int, ranks: int, lora: bool, media: float) -> dict[str, float]:
    """Estimate a job's peak in bf16 with AdamW, with attention `kept` or `recomputed`, or activations `offloaded`.

    `media` is the share of the tokens that come from images.
    """
    learning = not lora
    need = Footprint.of(parts, -(-length // cp), ContextParallelConfig(), learning)
    shard = count_parameters(parts.model) / ranks
    state = (12 if learning else 2) * shard  # a trained weight has an fp32 copy and two moments
    gradients = 4 * learning * shard
    towers = sum(map(count_parameters, parts.towers().values()))
    root = 2 * (towers + count_parameters(parts.embedding)) if towers else 0
    gathered = need.head + root if ranks > 1 or learning else 0
    tower, whole_rows = _media_bytes(parts, media * length, cp)

    def peak(saved: int) -> float:
        before_decoder = tower + whole_rows
        start_of_backward = saved + tower + max(need.loss, need.layer)
        end_of_backward = gradients + gathered + need.layer
        return state + gathered + max(before_decoder, start_of_backward, end_of_backward)

    return {"kept": peak(need.checkpoints + need.attention), "recomputed": peak(need.checkpoints), "offloaded": peak(0)}


def layer_sizes(parts: ModelParts) -> dict[nn.Module, int]:
    return {layer: count_parameters(layer) for layer in parts.layers.children()}


def count_parameters(module: nn.Module | None) -> int:
    return sum(parameter.numel() for parameter in module.parameters()) if module is not None else 0


def _layer_values(config: Any, tokens: int, options: ContextParallelConfig) -> int:
    """Estimate the 16-bit values that one layer holds at the peak of its backward."""
    hidden, inner = config.hidden_size, _width(config, "intermediate_size") or 4 * config.hidden_size
    routed = ((_width(config, "moe_intermediate_size") or inner) + hidden) * _width(config, "num_experts_per_tok")
    return tokens * (20 * hidden + 6 * routed) + 5 * inner * min(tokens, options.mlp_chunk_tokens)


def _width(config: Any, name: str) -> int:
    value = getattr(config, name, None) or 0
    return max(value) if isinstance(value, list | tuple) else value


def _media_bytes(parts: ModelParts, tokens: float, cp: int) -> tuple[float, float]:
    """What the vision tower keeps for backward, and the whole rows that exist before they are sharded."""
    outer = parts.outer.config
    if (vision := getattr(outer, "vision_config", None)) is None:
        return 0, 0

    def first(owner: Any, *names: str) -> Any:
        return next((value for name in names if isinstance(value := getattr(owner, name, None), int | float)), None)

    side = first(vision, "spatial_merge_size", "pooling_kernel_size") or first(
        outer, "scale_factor", "spatial_merge_size"
    )
    patch, per_image = first(vision, "patch_size") or 16, first(outer, "mm_tokens_per_image", "image_seq_length")
    if side is None and per_image and (pixels := first(vision, "image_size")):
        side = pixels / patch / per_image**0.5
    patches = tokens * (side or 1 / (first(outer, "downsample_ratio") or 1)) ** 2
    width, depth = first(vision, "embed_dim", "hidden_size") or 1024, first(vision, "depth", "num_hidden_layers") or 24
    streams = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
    pixel_bytes = 2 * patches * 3 * patch**2 * (first(vision, "temporal_patch_size") or 1)
    own = patches / (cp if "get_image_features" in parts.family.towers else 1)
    return pixel_bytes + 2 * own * width * (depth + 3 * streams), 2 * tokens * parts.width * (4 + streams)
