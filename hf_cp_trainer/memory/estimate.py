"""What a rank holds during a step with activation checkpointing, in bytes."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from hf_cp_trainer.config import ContextParallelConfig, Thresholds
from hf_cp_trainer.layers.attention.tiles import TILE_VALUES
from hf_cp_trainer.layers.fast.gated_mlp import normed_mlps
from hf_cp_trainer.layers.sparse import indexers, is_sparse
from hf_cp_trainer.model.parts import ModelParts, config_size

UNLIMITED = 2**62
SPENDABLE = 0.94  # of free memory; the rest is left for fragmentation
NCCL_BYTES = 2**30  # left outside torch's cache: NCCL allocates buffers when it first uses an algorithm or a peer


@dataclass(frozen=True)
class Footprint:
    """The parts of a step's memory, apart from the sharded weights and the optimizer's state."""

    checkpoints: int  # each layer's input
    choices: int  # each indexer's, which are always kept
    attention: int  # each attention's output, if all are kept
    layer: int  # one layer at its peak, with its gathered weights and their gradients
    head: int  # the gathered head
    loss: int  # a chunk of logits, and the head's gradient

    @classmethod
    def of(
        cls,
        parts: ModelParts,
        tokens: int,
        cp: int,
        options: ContextParallelConfig,
        learning: bool = True,
        size: int = 2,
    ) -> "Footprint":
        """For `tokens` on this rank, in values of `size` bytes. With adapters, the weights are not `learning`."""
        head = count_parameters(parts.head)
        return cls(
            checkpoints=size * tokens * parts.find(checkpoint_width),
            choices=4 * tokens * parts.find(_chosen_keys),
            attention=size * tokens * sum(parts.find(attention_widths).values()),
            layer=_layer_bytes(parts, tokens, cp, options, learning, size),
            head=size * head,
            loss=size * (head * (1 + 2 * learning) + options.loss_chunk_tokens * parts.config.vocab_size),
        )


def peak_bytes(
    parts: ModelParts, length: int, cp: int, ranks: int, lora: bool, media: float, capacity: float
) -> dict[str, float]:
    """Estimate a job's peak in bf16 with AdamW, with attention `kept` or `recomputed`, or activations `offloaded`.

    By `default` it spends what is free of a GPU's `capacity`. `media` is the share of the tokens that come from images.
    """
    learning, tokens = not lora, -(-length // cp)
    need = Footprint.of(parts, tokens, cp, ContextParallelConfig(), learning)
    shard = count_parameters(parts.model) / ranks
    state = (12 if learning else 2) * shard  # a trained weight has an fp32 copy and two moments
    gradients = 4 * learning * shard
    towers = sum(map(count_parameters, parts.towers().values()))
    root = 2 * (towers + count_parameters(parts.embedding)) if towers else 0
    gathered = need.head + root if ranks > 1 or learning else 0
    tower = _media_bytes(parts, media * length, cp)

    def peak(saved: int) -> float:
        start_of_backward = saved + need.choices + tower.kept + max(need.loss, need.layer)
        end_of_backward = gradients + gathered + tower.features + max(tower.kept + need.layer, tower.chunk)
        return state + gathered + max(start_of_backward, end_of_backward)

    kept, recomputed = peak(need.checkpoints + need.attention), peak(need.checkpoints)
    extras = sum(2 * (tokens * _saved_values(parts, x) + size * (ranks > 1)) for x, size in layer_sizes(parts).items())
    extras -= need.layer  # the last layer's is in both
    margin = max(need.layer / 2, gradients)  # FSDP2's stream keeps the gradients' memory to itself
    most = state + SPENDABLE * (capacity - state) - margin - NCCL_BYTES * (ranks > 1)
    default = max(recomputed, min(kept + max(0, extras), most))
    return {"default": default, "kept": kept, "recomputed": recomputed, "offloaded": peak(0)}


def offloaded_bytes(parts: ModelParts, length: int, cp: int) -> int:
    """The host memory that a rank pins for the layers' inputs. Torch rounds each up to a power of two."""
    stream = 2 * -(-length // cp) * parts.width
    inputs = [count for stack in _stacked_blocks(parts) for count in (_residual_streams(parts), stack) if count]
    return sum(2 ** math.ceil(math.log2(count * stream)) for count in inputs)


def layer_sizes(parts: ModelParts) -> dict[nn.Module, int]:
    return {layer: count_parameters(layer) for layer in parts.layers.children()}


def checkpoint_width(parts: ModelParts) -> int:
    """The values that all the layers' inputs hold for a token."""
    stacks = _stacked_blocks(parts)
    return parts.width * (_residual_streams(parts) * len(stacks) + sum(set(stacks)))


def attention_widths(parts: ModelParts) -> dict[nn.Module, int]:
    """For each layer, the values that its attention puts out for a token: what its last projection takes."""

    def width(attention: nn.Module) -> int:
        linears: list[Any] = [x for x in attention.children() if getattr(x, "out_features", None) == parts.width]
        return max((x.in_features for x in linears), default=parts.width)

    return {
        layer: sum(width(module) for module in layer.modules() if "is_causal" in vars(module))
        for layer in parts.layers.children()
    }


def mlp_widths(parts: ModelParts) -> dict[nn.Module, int]:
    """For each layer, the values of its MLPs' outputs that are worth keeping too."""
    normed = set(parts.find(normed_mlps))
    return {layer: parts.width * len(normed.intersection(layer.children())) for layer in parts.layers.children()}


def count_parameters(module: nn.Module | None) -> int:
    return sum(parameter.numel() for parameter in module.parameters()) if module is not None else 0


def _layer_bytes(
    parts: ModelParts, tokens: int, cp: int, options: ContextParallelConfig, learning: bool, size: int
) -> int:
    """Estimate one layer's peak. In forward its weights also lie in the all-gather's buffer."""
    config, inner = parts.config, parts.find(_widest_product)
    largest, prefetched, *_ = *sorted(parts.find(layer_sizes).values(), reverse=True), 0
    residual = tokens * parts.width * (_residual_streams(parts) + max(_stacked_blocks(parts)))
    activations = max(
        12 * min(residual, Thresholds.exchanged_query_values), 10 * residual
    )  # fewer once Ulysses takes turns
    expert = config_size(config, "moe_intermediate_size") or config_size(config, "intermediate_size")
    routed = (expert + parts.width) * config_size(config, "num_experts_per_tok")
    mlp = (7 * inner + 3 * routed) // 2 * min(tokens, options.mlp_chunk_tokens)
    tile, keys = (4 * TILE_VALUES, (size + 4) * tokens * cp * _key_width(config)) if parts.find(is_sparse) else (0, 0)
    forward = size * 2 * largest + tile
    backward = size * ((1 + 2 * learning) * largest + prefetched) + keys + max(size * mlp, tile)
    return size * activations + max(forward, backward)


def _residual_streams(parts: ModelParts) -> int:
    """Hyper-connections and AltUp carry several from layer to layer."""
    return max(1, *(config_size(parts.config, name) for name in ("hc_mult", "hc_count", "altup_num_inputs")))


def _stacked_blocks(parts: ModelParts) -> list[int]:
    """For each layer, how many earlier blocks' outputs it also takes. The layers of a block share that stack."""
    each = config_size(parts.config, "n_layers_per_attn_res_block")
    return [each and -(-layer // each) for layer in range(len(parts.find(layer_sizes)))]


def _chosen_keys(parts: ModelParts) -> int:
    """The indices that all indexers keep for a token."""
    size = partial(config_size, parts.config)
    blocks = size("index_topk_blocks") * size("index_n_heads")
    return len(indexers(parts)) * (size("index_topk") or size("indexer_budget") or blocks)


def _key_width(config: Any) -> int:
    """The values that sparse attention gathers for a token of the row. Their gradient is fp32."""
    size = partial(config_size, config)
    latent = size("kv_lora_rank") and size("kv_lora_rank") + size("qk_rope_head_dim")
    return latent or 2 * size("num_key_value_heads") * size("head_dim")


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
    at_once = min(patches / cp, Thresholds.tower_chunk_values / values)
    chunk = 2 * at_once * (values + width * depth)
    return _Media(chunk, chunk * (at_once == patches / cp), 2 * tokens / cp * parts.width * streams)
