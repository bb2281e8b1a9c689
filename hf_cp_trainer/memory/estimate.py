"""Estimating the bytes that a rank holds during a step with activation checkpointing, before the job starts."""

import math
from dataclasses import dataclass

from hf_cp_trainer.config import ContextParallelConfig, Thresholds
from hf_cp_trainer.layers.attention.tiles import TILE_VALUES
from hf_cp_trainer.layers.sparse import is_sparse
from hf_cp_trainer.memory import sizes
from hf_cp_trainer.memory.allocator import NCCL_BYTES, SPENDABLE
from hf_cp_trainer.memory.vision import vision_bytes
from hf_cp_trainer.model.parts import ModelParts, config_size
from hf_cp_trainer.tensors import ceil_div

# The bytes in one value
BF16 = 2
FP32 = 4
INT32 = 4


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
    ) -> "Footprint":
        """Estimate the footprint of a model.

        Args:
            parts: The model.
            tokens: The number of tokens on this rank.
            cp: The size of the CP group.
            config: The user's options.
            trains_weights: The model's own weights are trainable, and not only adapters.
            itemsize: The bytes in one value of an activation or of a gathered weight.
        """
        head_parameters = sizes.count_parameters(parts.head)
        logits = config.loss_chunk_tokens * parts.config.vocab_size
        return cls(
            checkpoints=itemsize * tokens * parts.find(sizes.checkpoint_width),
            chosen_indices=INT32 * tokens * parts.find(sizes.chosen_indices_width),
            attention=itemsize * tokens * sum(parts.find(sizes.attention_widths).values()),
            layer=_layer_bytes(parts, tokens, cp, config, trains_weights, itemsize),
            head=itemsize * head_parameters,
            loss=itemsize * (_copies_in_backward(trains_weights) * head_parameters + logits),
        )


def peak_bytes(
    parts: ModelParts, length: int, cp: int, ranks: int, lora: bool, media: float, capacity: float
) -> dict[str, float]:
    """Estimate a rank's peak for a job in bf16 with AdamW.

    Args:
        parts: The model.
        length: The number of tokens in a replica's batch.
        cp: The size of a CP group.
        ranks: The number of ranks over which the weights are sharded.
        lora: Only LoRA adapters are trained.
        media: The fraction of the tokens that come from images.
        capacity: The bytes that tensors can have on a GPU.

    Returns:
        The peak by `"default"`, which spends what is free of the capacity; with attention's outputs `"kept"`; with them
        `"recomputed"`; and with the layers' inputs `"offloaded"` too.
    """
    trains_weights = not lora
    is_sharded = ranks > 1
    tokens = ceil_div(length, cp)
    footprint = Footprint.of(parts, tokens, cp, ContextParallelConfig(), trains_weights)
    vision = vision_bytes(parts, media * length, cp)

    local_parameters = sizes.count_parameters(parts.model) / ranks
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
    optional = max(0, _bytes_without_recomputation(parts, tokens, is_sharded) - footprint.layer)
    margin = max(footprint.layer / 2, gradients)  # FSDP2's stream keeps the gradients' memory to itself
    limit = state + SPENDABLE * (capacity - state) - margin - (NCCL_BYTES if is_sharded else 0)
    default = max(recomputed, min(kept + optional, limit))
    return {"default": default, "kept": kept, "recomputed": recomputed, "offloaded": peak(0)}


def offloaded_bytes(parts: ModelParts, length: int, cp: int) -> int:
    """Return the host memory that a rank pins for the layers' inputs. Torch rounds each up to a power of two."""
    hidden_state_bytes = BF16 * ceil_div(length, cp) * parts.width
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


def _bytes_without_recomputation(parts: ModelParts, tokens: int, is_sharded: bool) -> int:
    """Estimate what all layers hold until backward if none is recomputed, and their weights stay gathered."""
    parameter_counts = parts.find(sizes.layer_parameter_counts)
    activations = tokens * sum(sizes.saved_width(parts, layer) for layer in parameter_counts)
    weights = sum(parameter_counts.values()) if is_sharded else 0
    return BF16 * (activations + weights)


def _layer_bytes(
    parts: ModelParts, tokens: int, cp: int, config: ContextParallelConfig, trains_weights: bool, itemsize: int
) -> int:
    """Estimate one layer's peak, in forward or in backward."""
    num_hidden_states = sizes.num_residual_streams(parts) + max(sizes.residual_stack_sizes(parts))
    residual = tokens * parts.width * num_hidden_states
    # Twelve tensors of the input's size, or ten once the stages of Ulysses take turns.
    activations = max(12 * min(residual, Thresholds.exchanged_query_values), 10 * residual)

    expert_size = config_size(parts.config, "moe_intermediate_size") or config_size(parts.config, "intermediate_size")
    routed_width = (expert_size + parts.width) * config_size(parts.config, "num_experts_per_tok")
    mlp_width = (7 * parts.find(sizes.widest_projection) + 3 * routed_width) // 2
    mlp_bytes = itemsize * mlp_width * min(tokens, config.mlp_chunk_tokens)

    tile_bytes = 0
    key_bytes = 0
    if parts.find(is_sparse):
        tile_bytes = FP32 * TILE_VALUES
        key_bytes = (itemsize + FP32) * tokens * cp * sizes.gathered_keys_width(parts)  # with their gradient

    largest, *others = sorted(parts.find(sizes.layer_parameter_counts).values(), reverse=True)
    prefetched = max(others, default=0)
    forward = itemsize * 2 * largest + tile_bytes  # the weights are also in the all-gather's buffer
    backward_weights = itemsize * (_copies_in_backward(trains_weights) * largest + prefetched)
    backward = backward_weights + key_bytes + max(mlp_bytes, tile_bytes)
    return itemsize * activations + max(forward, backward)
