"""What a rank holds during a step with activation checkpointing, in bytes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from hf_cp_trainer.config import CHUNK_VALUES, ContextParallelConfig
from hf_cp_trainer.layers.attention.ulysses import MOST_AT_ONCE
from hf_cp_trainer.model.parts import ModelParts, config_size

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
        layer_weights = (2 + 2 * learning) * max(parts.find(layer_sizes).values())
        return cls(
            checkpoints=size * tokens * parts.width * len(layers),
            attention=size * tokens * parts.find(_attention_width),
            layer=size * (_layer_values(parts, tokens, options) + layer_weights),
            head=size * head,
            loss=size * (head * (1 + 2 * learning) + options.loss_chunk_tokens * config.vocab_size),
        )


def peak_bytes(
    parts: ModelParts, length: int, cp: int, ranks: int, lora: bool, media: float, capacity: float
) -> dict[str, float]:
    """Estimate a job's peak in bf16 with AdamW, with attention `kept` or `recomputed`, or activations `offloaded`.

    By `default` it spends what is free of a GPU's `capacity`. `media` is the share of the tokens that come from images.
    """
    learning, tokens = not lora, -(-length // cp)
    need = Footprint.of(parts, tokens, ContextParallelConfig(), learning)
    shard = count_parameters(parts.model) / ranks
    state = (12 if learning else 2) * shard  # a trained weight has an fp32 copy and two moments
    gradients = 4 * learning * shard
    towers = sum(map(count_parameters, parts.towers().values()))
    root = 2 * (towers + count_parameters(parts.embedding)) if towers else 0
    gathered = need.head + root if ranks > 1 or learning else 0
    tower = _media_bytes(parts, media * length, cp)

    def peak(saved: int) -> float:
        start_of_backward = saved + tower.kept + max(need.loss, need.layer)
        end_of_backward = gradients + gathered + tower.features + max(tower.kept + need.layer, tower.chunk)
        return state + gathered + max(start_of_backward, end_of_backward)

    kept, recomputed = peak(need.checkpoints + need.attention), peak(need.checkpoints)
    extras = sum(2 * (tokens * _saved_values(parts, x) + size * (ranks > 1)) for x, size in layer_sizes(parts).items())
    extras -= need.layer  # the last layer's is in both
    default = max(recomputed, min(kept + max(0, extras), state + SPENDABLE * (capacity - state)))
    return {"default": default, "kept": kept, "recomputed": recomputed, "offloaded": peak(0)}


def offloaded_bytes(parts: ModelParts, length: int, cp: int) -> int:
    """The host memory that a rank pins for the layers' inputs. Torch rounds each up to a power of two."""
    return len(layer_sizes(parts)) * 2 ** math.ceil(math.log2(2 * -(-length // cp) * parts.width))


def layer_sizes(parts: ModelParts) -> dict[nn.Module, int]:
    return {layer: count_parameters(layer) for layer in parts.layers.children()}


def count_parameters(module: nn.Module | None) -> int:
    return sum(parameter.numel() for parameter in module.parameters()) if module is not None else 0


def _layer_values(parts: ModelParts, tokens: int, options: ContextParallelConfig) -> int:
    """Estimate the 16-bit values that one layer holds at the peak of its backward."""
    config, hidden, inner = parts.config, parts.width, parts.find(_widest_product)
    expert = config_size(config, "moe_intermediate_size") or config_size(config, "intermediate_size")
    routed = (expert + hidden) * config_size(config, "num_experts_per_tok")
    streams = max(12 * min(tokens * hidden, MOST_AT_ONCE), 10 * tokens * hidden)  # fewer once Ulysses takes turns
    return streams + (7 * inner + 3 * routed) // 2 * min(tokens, options.mlp_chunk_tokens)


def _attention_width(parts: ModelParts) -> int:
    """The values that all attention layers put out for a token: what their last projections take."""
    attentions = [module for module in parts.layers.modules() if "is_causal" in vars(module)]
    linears: list[list[Any]] = [
        [x for x in module.children() if getattr(x, "out_features", None) == parts.width] for module in attentions
    ]
    return sum(max((x.in_features for x in own), default=parts.width) for own in linears)


def _widest_product(parts: ModelParts) -> int:
    return max((x.out_features for x in parts.layers.modules() if isinstance(x, nn.Linear)), default=4 * parts.width)


def _saved_values(parts: ModelParts, layer: nn.Module) -> int:
    """Estimate what a layer that is not recomputed saves for each token: about the results of its products."""
    linears = [module for module in layer.modules() if isinstance(module, nn.Linear)]
    experts = sum(x[0].numel() // parts.width for x in layer.parameters() if x.ndim == 3 and parts.width in x.shape[1:])
    dense = sum(x.out_features for x in linears) + max((x.in_features for x in linears), default=0) + parts.width
    return dense + config_size(parts.config, "num_experts_per_tok") * experts * 2 // 3


class _Media(NamedTuple):
    chunk: float = 0  # the vision tower's checkpoints for one chunk
    kept: float = 0  # the same, if the only chunk is kept through the decoder
    features: float = 0  # this rank's, or their gradients


def _media_bytes(parts: ModelParts, tokens: float, cp: int) -> _Media:
    outer = parts.outer.config
    if (vision := getattr(outer, "vision_config", None)) is None:
        return _Media()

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
    values = 3 * patch**2 * (first(vision, "temporal_patch_size") or 1)
    at_once = min(patches / cp, CHUNK_VALUES / values)
    chunk = 2 * at_once * (values + width * depth)
    return _Media(chunk, chunk * (at_once == patches / cp), 2 * tokens / cp * parts.width * streams)
