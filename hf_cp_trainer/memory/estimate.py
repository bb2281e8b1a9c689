"""Estimating the bytes that a rank holds during a step with activation checkpointing, before the job starts."""

import math
from dataclasses import dataclass

from hf_cp_trainer.config import ContextParallelConfig, Thresholds
from hf_cp_trainer.layers.attention.tiles import TILE_VALUES
from hf_cp_trainer.layers.sparse import is_sparse
from hf_cp_trainer.memory import sizes
from hf_cp_trainer.memory.allocator import NCCL_BYTES, SPENDABLE
from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.memory.vision import vision_bytes
from hf_cp_trainer.model.parts import ModelParts, config_size

# The bytes in one value
BF16 = 2
FP32 = 4
INT32 = 4

ONE_RANK = Sharding()


@dataclass(frozen=True)
class Footprint:
    """The parts of a step's memory in bytes, apart from the sharded weights and the optimizer's state.

    Args:
        checkpoints: The inputs of all layers.
        chosen_indices: The choices of all indexers, which are always kept.
        attention: The outputs of attention, if all are kept.
        layer: One layer at its peak, with its gathered weights and their gradients.
        head: The head's gathered weights.
        loss: One chunk of logits, and the head's weights and gradients in the loss.
    """

    checkpoints: int
    chosen_indices: int
    attention: int
    layer: int
    head: int
    loss: int

    @classmethod
    def of(
        cls,
        parts: ModelParts,
        tokens: int,
        cp: int,
        config: ContextParallelConfig,
        trains_weights: bool = True,
        itemsize: int = BF16,
        sharding: Sharding = ONE_RANK,
    ) -> "Footprint":
        """Estimate the footprint of a model.

        Args:
            parts: The model.
            tokens: The number of tokens that this rank holds between the layers.
            cp: The size of the CP group.
            config: The user's options.
            trains_weights: The model's own weights are trainable, and not only adapters.
            itemsize: The bytes in one value of an activation or of a gathered weight.
            sharding: The division of the weights.
        """
        head_parameters = sizes.count_parameters(parts.head)
        logits = config.loss_chunk_tokens * parts.config.vocab_size
        return cls(
            checkpoints=itemsize * tokens * parts.find(sizes.checkpoint_width),
            chosen_indices=INT32 * tokens * sharding.token_split * parts.find(sizes.chosen_indices_width),
            attention=itemsize * tokens * _kept_attention_width(parts, sharding),
            layer=_layer_bytes(parts, tokens, cp, config, trains_weights, itemsize, sharding),
            head=itemsize * head_parameters,
            loss=itemsize * (_copies_in_backward(trains_weights) * head_parameters + logits),
        )


def peak_bytes(
    parts: ModelParts, length: int, cp: int, sharding: Sharding, lora: bool, media: float, capacity: float
) -> dict[str, float]:
    """Estimate a rank's peak for a job in bf16 with AdamW.

    Args:
        parts: The model.
        length: The number of tokens in a replica's batch.
        cp: The size of a CP group.
        sharding: The division of the weights.
        lora: Only LoRA adapters are trained.
        media: The fraction of the tokens that come from images.
        capacity: The bytes that tensors can have on a GPU.

    Returns:
        The peak by `"default"`, which spends what is free of the capacity; with attention's outputs `"kept"`; with them
        `"recomputed"`; and with the layers' inputs `"offloaded"` too.
    """
    trains_weights = not lora
    is_sharded = sharding.ranks > 1
    tokens = sharding.tokens(length, cp)
    footprint = Footprint.of(parts, tokens, cp, ContextParallelConfig(), trains_weights, sharding=sharding)
    vision = vision_bytes(parts, media * length, cp * sharding.token_split)

    local_parameters = sizes.count_parameters(parts.model) / sharding.ranks
    # A trainable weight is stored in fp32, and has two moments.
    state = (3 * FP32 if trains_weights else BF16) * local_parameters
    gradients = FP32 * local_parameters if trains_weights else 0
    gathered = footprint.head + _tower_weight_bytes(parts) if is_sharded or trains_weights else 0

    def peak(saved: int) -> float:
        start_of_backward = saved + footprint.chosen_indices + vision.kept + max(footprint.loss, footprint.layer)
        end_of_backward = gradients + gathered + vision.features + max(vision.kept + footprint.layer, vision.chunk)
        return state + gathered + max(start_of_backward, end_of_backward)

    kept = peak(footprint.checkpoints + footprint.attention)
    recomputed = peak(footprint.checkpoints)

    # The planner can also spend memory on recomputing nothing. The last layer's part of that is in the peak already.
    optional = max(0, _bytes_without_recomputation(parts, tokens, sharding) - footprint.layer)
    margin = max(footprint.layer / 2, gradients)  # FSDP2's stream keeps the gradients' memory to itself
    if sharding.ep > 1:  # room is left for uneven routing
        margin += BF16 * min(tokens, ContextParallelConfig.mlp_chunk_tokens) * parts.find(sizes.overload_width)
    limit = state + SPENDABLE * (capacity - state) - margin - (NCCL_BYTES if is_sharded else 0)
    default = max(recomputed, min(kept + optional, limit))
    return {"default": default, "kept": kept, "recomputed": recomputed, "offloaded": peak(0)}


def offloaded_bytes(parts: ModelParts, tokens: int) -> int:
    """Return the host memory that a rank pins for the layers' inputs. Torch rounds each up to a power of two."""
    hidden_state_bytes = BF16 * tokens * parts.width
    num_streams = sizes.num_residual_streams(parts)
    total = 0
    for stack_size in sizes.residual_stack_sizes(parts):
        for num_hidden_states in (num_streams, stack_size):
            if num_hidden_states:
                total += 2 ** math.ceil(math.log2(num_hidden_states * hidden_state_bytes))
    return total


def _copies_in_backward(trains_weights: bool) -> int:
    """Return how many tensors of its size a gathered weight has in backward: itself, and two for its gradient."""
    return 3 if trains_weights else 1


def _tower_weight_bytes(parts: ModelParts) -> int:
    """Return the weights of the towers and of the embedding, which a model with towers keeps gathered in a step."""
    tower_parameters = sum(sizes.count_parameters(tower) for tower in parts.towers().values())
    if not tower_parameters:
        return 0
    return BF16 * (tower_parameters + sizes.count_parameters(parts.embedding))


def _kept_attention_width(parts: ModelParts, sharding: Sharding) -> int:
    """Return a rank's part of the width of all the outputs of attention."""
    split_layers = parts.find(sizes.layers_with_split_attention)
    widths = parts.find(sizes.attention_widths)
    return sum(width // (sharding.width_split if layer in split_layers else 1) for layer, width in widths.items())


def _bytes_without_recomputation(parts: ModelParts, tokens: int, sharding: Sharding) -> int:
    """Estimate what all layers hold until backward if none is recomputed, and their weights stay gathered."""
    width = sum(sizes.saved_width(parts, layer, sharding.width_split) for layer in parts.layers.children())
    block_inputs = len(parts.find(sizes.split_blocks)) * _gathered_input_values(parts, tokens, sharding)
    weights = sum(layer.total for layer in sharding.gathered(parts)) if sharding.ranks > 1 else 0
    return BF16 * (tokens * width + block_inputs + weights)


def _gathered_input_values(parts: ModelParts, tokens: int, sharding: Sharding) -> int:
    """Return the size of the input that sequence parallelism gathers for a split block, or 0 without it."""
    return tokens * sharding.token_split * parts.width if sharding.token_split > 1 else 0


def _layer_bytes(
    parts: ModelParts,
    tokens: int,
    cp: int,
    config: ContextParallelConfig,
    trains_weights: bool,
    itemsize: int,
    sharding: Sharding,
) -> int:
    """Estimate one layer's peak, in forward or in backward."""
    mlp_bytes = itemsize * _mlp_values(parts, tokens, config.mlp_chunk_tokens, sharding)

    tile_bytes = 0
    key_bytes = 0
    if parts.find(is_sparse):
        length = tokens * sharding.token_split * cp
        tile_bytes = FP32 * TILE_VALUES
        key_bytes = (itemsize + FP32) * length * sizes.gathered_keys_width(parts)  # with their gradient

    layers = sharding.gathered(parts)
    largest, *others = sorted((layer.total for layer in layers), reverse=True)
    prefetched = max(others, default=0)
    forward = itemsize * max(layer.total + sharding.buffered(layer) for layer in layers) + tile_bytes
    backward_weights = itemsize * (_copies_in_backward(trains_weights) * largest + prefetched)
    backward = backward_weights + key_bytes + max(mlp_bytes, tile_bytes)
    return itemsize * _activation_values(parts, tokens, sharding) + max(forward, backward)


def _activation_values(parts: ModelParts, tokens: int, sharding: Sharding) -> int:
    """Estimate the size of a layer's activations and of their gradients, apart from those inside its MLP."""
    num_hidden_states = sizes.num_residual_streams(parts) + max(sizes.residual_stack_sizes(parts))
    residual = tokens * parts.width * num_hidden_states
    splits_every_layer = parts.find(sizes.layers_with_split_attention) == set(parts.layers.children())
    inner = residual // sharding.width_split if splits_every_layer else residual
    # Twelve tensors of the input's size, or ten once the stages of Ulysses take turns.
    as_if_all_split = max(12 * min(inner, Thresholds.exchanged_query_values), 10 * inner)
    # Four of them lie outside attention: the two norms' results, the sum between the blocks, and its gradient.
    outside = 4 * (residual - inner)
    gathered = 2 * _gathered_input_values(parts, tokens, sharding)  # with its gradient
    return as_if_all_split + outside + gathered


def _mlp_values(parts: ModelParts, tokens: int, chunk_tokens: int, sharding: Sharding) -> int:
    """Estimate the size of what one chunk of tokens has inside the MLP and the experts, if it is routed evenly."""
    own_tokens = min(tokens, chunk_tokens)
    block_tokens = min(tokens * sharding.token_split, chunk_tokens)
    whole_width, split_width = parts.find(sizes.widest_projections)
    dense = max(own_tokens * whole_width, block_tokens * split_width // sharding.tp)

    expert_size = config_size(parts.config, "moe_intermediate_size") or config_size(parts.config, "intermediate_size")
    routed = own_tokens * (expert_size + parts.width) * config_size(parts.config, "num_experts_per_tok")
    # While the assignments' rows travel, they lie in two buffers instead of one.
    exchanged = own_tokens * parts.find(sizes.exchanged_width) if sharding.ep > 1 else 0
    return (7 * dense + 3 * routed) // 2 + exchanged
