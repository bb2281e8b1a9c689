"""Estimating the bytes that a rank holds during a step with activation checkpointing, before the job starts."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.config import ContextParallelConfig, Thresholds
from hf_cp_trainer.layers.attention.tiles import TILE_VALUES
from hf_cp_trainer.layers.mlp import small_chunk_tokens
from hf_cp_trainer.layers.sparse import is_sparse
from hf_cp_trainer.memory import sizes
from hf_cp_trainer.memory.allocator import NCCL_BYTES, SPENDABLE
from hf_cp_trainer.memory.demand import USABLE, Demand, first_movable_layer
from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.memory.vision import vision_bytes
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts, config_size

# The bytes in one value
BF16 = 2
FP32 = 4
INT32 = 4

SCALE_BITS = 0.25  # for each quantized weight, its part of its block's scale: 0.13 with double quantization, or 0.5

OUTSIDE_ATTENTION = 4  # of a layer's tensors: the two norms' results, the sum between the blocks, and its gradient

ONE_RANK = Sharding()


@dataclass(frozen=True)
class Recipe:
    """What a job trains, and on what. It runs in bf16, with AdamW and activation checkpointing.

    Args:
        length: The number of tokens in a replica's batch.
        lora: Only LoRA adapters are trained.
        media: The fraction of the tokens that come from images.
        quantized_bits: The bits in a weight of the decoder's linear layers, if bitsandbytes has quantized those.
    """

    length: int
    lora: bool = False
    media: float = 0
    quantized_bits: int | None = None


@dataclass(frozen=True)
class Peaks:
    """A rank's estimated peak in bytes, in each way of running a step.

    Args:
        default: As the planner runs it: it spends what is free, or offloads what does not fit.
        kept: With attention's outputs kept.
        recomputed: With nothing kept.
        offloaded: With as many of the layers' inputs offloaded as the host has room for, and small chunks.
        host: The host memory that those take.
        default_offloaded_layers: How many inputs the planner offloads.
    """

    default: float
    kept: float
    recomputed: float
    offloaded: float
    host: float
    default_offloaded_layers: int


@dataclass(frozen=True)
class Footprint:
    """The parts of a step's memory in bytes, apart from the sharded weights and the optimizer's state.

    Args:
        num_layers: The number of layers.
        checkpoints: The inputs of all layers.
        chosen_indices: The choices of all indexers, which are always kept.
        attention: The outputs of attention, if all are kept.
        layer: One layer at its peak beyond its input, with its gathered weights and their gradients.
        layer_in_small_chunks: The same, if its dense MLP runs in small chunks.
        head: The head's gathered weights.
        loss: One chunk of logits, and the head's weights and gradients in the loss.
    """

    num_layers: int
    checkpoints: int
    chosen_indices: int
    attention: int
    layer: int
    layer_in_small_chunks: int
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
        weight_size: float | None = None,
        residual_itemsize: int | None = None,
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
            weight_size: The mean bytes in a layer's gathered weight, if that differs because some are quantized.
            residual_itemsize: The bytes in one value between the layers, if that differs. Autocast alone leaves
                those in the embedding's type.
        """

        residual_itemsize = residual_itemsize or itemsize
        wider_residuals = OUTSIDE_ATTENTION * (residual_itemsize - itemsize) * tokens * parts.width

        def layer_bytes(dense_chunk_tokens: int) -> int:
            mlp_values = _mlp_values(
                parts, tokens, config.mlp_chunk_tokens, dense_chunk_tokens, trains_weights, sharding
            )
            return wider_residuals + _layer_bytes(
                parts, tokens, cp, mlp_values, trains_weights, itemsize, weight_size or itemsize, sharding
            )

        chunk_tokens = config.mlp_chunk_tokens
        can_shrink_chunks = tokens > chunk_tokens and sharding.splits.tp == 1
        head_parameters = sizes.count_parameters(parts.head)
        logits = config.loss_chunk_tokens * config_size(parts.config, "vocab_size")
        return cls(
            num_layers=len(parts.find(sizes.layer_parameter_counts)),
            checkpoints=residual_itemsize * tokens * parts.find(sizes.checkpoint_width),
            chosen_indices=INT32 * tokens * sharding.token_split * parts.find(sizes.chosen_indices_width),
            attention=itemsize * tokens * _kept_attention_width(parts, sharding),
            layer=layer_bytes(chunk_tokens),
            layer_in_small_chunks=layer_bytes(small_chunk_tokens(chunk_tokens) if can_shrink_chunks else chunk_tokens),
            head=itemsize * head_parameters,
            loss=itemsize * (_copies_in_backward(trains_weights, sharding) * head_parameters + logits),
        )

    def demand(self, trains_weights: bool) -> Demand:
        """Return what a step that keeps nothing needs as its backward begins."""
        working_bytes = self.chosen_indices + max(self.loss, self.layer)
        input_bytes = max(1, self.checkpoints // self.num_layers)  # a config may state no width
        chunk_saving = max(self.loss, self.layer) - max(self.loss, self.layer_in_small_chunks)
        return Demand(working_bytes, input_bytes, self.num_layers, first_movable_layer(trains_weights), chunk_saving)


def estimate_peaks(
    parts: ModelParts, recipe: Recipe, cp: int, sharding: Sharding, capacity: float, host_room: float
) -> Peaks:
    """Estimate a rank's peaks.

    Args:
        parts: The model.
        recipe: The job.
        cp: The size of a CP group.
        sharding: The division of the weights.
        capacity: The bytes that tensors can have on a GPU.
        host_room: The bytes that a rank may offload.
    """
    trains_weights = not recipe.lora
    is_sharded = sharding.ranks > 1
    tokens = sharding.tokens(recipe.length, cp)
    weight_size = BF16 - _quantization_saving(parts, recipe) / sizes.count_parameters(parts.layers)
    residual_itemsize = FP32 if trains_weights and not is_sharded else BF16
    footprint = Footprint.of(
        parts, tokens, cp, ContextParallelConfig(), trains_weights, BF16, sharding, weight_size, residual_itemsize
    )
    vision = vision_bytes(parts, recipe.media * recipe.length, cp * sharding.token_split)

    state = state_bytes(parts, recipe) / sharding.ranks
    gradients = FP32 * sizes.count_parameters(parts.model) / sharding.ranks if trains_weights else 0
    gathered = footprint.head + _tower_weight_bytes(parts) if is_sharded or trains_weights else 0
    demand = footprint.demand(trains_weights).plus(gathered + vision.kept)

    def peak(offloaded: int = 0, kept_bytes: int = 0, has_small_chunks: bool = False) -> float:
        saving = demand.chunk_saving if has_small_chunks else 0
        start_of_backward = demand.device_bytes(offloaded) + kept_bytes - saving
        layer_or_tower = max(vision.kept + demand.input_bytes + footprint.layer - saving, vision.chunk)
        end_of_backward = gradients + (2 if trains_weights else 1) * gathered + vision.features + layer_or_tower
        return state + max(start_of_backward, end_of_backward)

    # The planner can also spend memory on recomputing nothing. The last layer's part of that is in the peak already.
    kept = peak(kept_bytes=footprint.attention)
    optional = max(0, _bytes_without_recomputation(parts, tokens, sharding) - footprint.layer)
    margin = max(footprint.layer / 2, gradients)  # FSDP2's stream keeps the gradients' memory to itself
    if sharding.splits.ep > 1:  # room is left for uneven routing
        margin += BF16 * min(tokens, ContextParallelConfig.mlp_chunk_tokens) * parts.find(sizes.overload_width)
    nccl_bytes = NCCL_BYTES if is_sharded else 0
    limit = state + SPENDABLE * (capacity - state) - margin - nccl_bytes

    device_room = USABLE * (capacity - state) - nccl_bytes
    offloaded_layers = demand.layers_to_offload(device_room, host_room)
    needed = peak(offloaded_layers, has_small_chunks=demand.needs_small_chunks(device_room, host_room))
    most_offloaded = demand.most_offloaded(host_room)
    return Peaks(
        default=max(needed, min(kept + optional, limit)),
        kept=kept,
        recomputed=peak(),
        offloaded=peak(most_offloaded, has_small_chunks=True),
        host=demand.host_bytes(most_offloaded),
        default_offloaded_layers=offloaded_layers,
    )


def state_bytes(parts: ModelParts, recipe: Recipe) -> float:
    """Estimate the weights and the optimizer's state, over all ranks. Adapters count as nothing."""
    if not recipe.lora:
        return training_state_bytes(parts.model)
    return BF16 * sizes.count_parameters(parts.model) - _quantization_saving(parts, recipe)


def _quantization_saving(parts: ModelParts, recipe: Recipe) -> float:
    """Return the bytes by which the quantized weights are smaller than in bf16."""
    if recipe.quantized_bits is None:
        return 0
    return parts.find(sizes.quantizable_parameters) * (BF16 - (recipe.quantized_bits + SCALE_BITS) / 8)


def training_state_bytes(model: nn.Module, optimizer: Optimizer | None = None) -> int:
    """Return the size of the trainable weights and the optimizer's state, as it would be on one host.

    Before there is an optimizer, it is that of weights in fp32 with AdamW's two moments.
    """
    weights = trainable(model)
    if optimizer is None:
        return 3 * FP32 * sum(x.numel() for x in weights)
    state = tree_leaves(list(optimizer.state.values()))
    return sum(x.numel() * x.element_size() for x in (*weights, *state) if isinstance(x, Tensor))


def _copies_in_backward(trains_weights: bool, sharding: Sharding) -> int:
    """Return how many tensors of a weight's size backward makes: a gathered or cast one, and two for its gradient."""
    if trains_weights:
        return 3
    return 1 if sharding.ranks > 1 else 0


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
    mlp_values: int,
    trains_weights: bool,
    itemsize: int,
    weight_size: float,
    sharding: Sharding,
) -> int:
    """Estimate one layer's peak, in forward or in backward."""
    tile_bytes = 0
    key_bytes = 0
    if parts.find(is_sparse):
        length = tokens * sharding.token_split * cp
        tile_bytes = FP32 * TILE_VALUES
        key_bytes = (itemsize + FP32) * length * sizes.gathered_keys_width(parts)  # with their gradient

    layers = sharding.gathered(parts)
    largest, *others = sorted((layer.total for layer in layers), reverse=True)
    prefetched = max(others, default=0)
    gathering = max(layer.total + sharding.buffered(layer) for layer in layers)
    if sharding.ranks == 1:  # nothing is gathered
        prefetched = gathering = 0
    forward = weight_size * gathering + tile_bytes
    backward_weights = weight_size * (_copies_in_backward(trains_weights, sharding) * largest + prefetched)
    backward = backward_weights + key_bytes + max(itemsize * mlp_values, tile_bytes)
    in_attention = itemsize * _attention_values(parts, tokens, sharding) + backward_weights
    return int(max(itemsize * _activation_values(parts, tokens, cp, sharding) + max(forward, backward), in_attention))


def _attention_values(parts: ModelParts, tokens: int, sharding: Sharding) -> int:
    """Estimate what a layer holds during the backward of dense attention. Wide or ungrouped heads make it the peak."""
    if parts.find(is_sparse):
        return 0
    queries = tokens * max(parts.find(sizes.attention_widths).values()) // sharding.width_split
    num_heads = max(1, config_size(parts.config, "num_attention_heads"))
    keys = queries * (config_size(parts.config, "num_key_value_heads") or num_heads) // num_heads
    residual = 3 * tokens * parts.width  # the norm's result, and the gradients of the layer's output and of the sum
    workspace = 3 * min(queries, Thresholds.exchanged_query_values)  # the kernel's, for the heads that it runs at once
    return residual + 4 * queries + 4 * keys + workspace  # queries, output, keys and values, each with its gradient


def _activation_values(parts: ModelParts, tokens: int, cp: int, sharding: Sharding) -> int:
    """Estimate the size of a layer's activations and of their gradients, apart from those inside its MLP."""
    num_hidden_states = sizes.num_residual_streams(parts) + max(sizes.residual_stack_sizes(parts))
    residual = tokens * parts.width * num_hidden_states
    splits_every_layer = parts.find(sizes.layers_with_split_attention) == set(parts.layers.children())
    inner = residual // sharding.width_split if splits_every_layer else residual
    further_streams = inner - inner // num_hidden_states
    if cp * sharding.splits.tp == 1:  # eight tensors of the input's size, and ten for each further stream
        as_if_all_split = 8 * inner + 2 * further_streams
    else:  # the exchanges make that twelve, or nine once the stages of Ulysses take turns
        as_if_all_split = max(12 * min(inner, Thresholds.exchanged_query_values), 9 * inner + further_streams)
    outside = OUTSIDE_ATTENTION * (residual - inner)
    gathered = 2 * _gathered_input_values(parts, tokens, sharding)  # with its gradient
    return as_if_all_split + outside + gathered


def _mlp_values(
    parts: ModelParts, tokens: int, chunk_tokens: int, dense_chunk_tokens: int, trains_weights: bool, sharding: Sharding
) -> int:
    """Estimate the size of what one chunk of tokens has inside an MLP, or inside the experts if it is routed evenly."""
    own_tokens = min(tokens, chunk_tokens)
    block_tokens = min(tokens * sharding.token_split, dense_chunk_tokens)
    whole_width, split_width = parts.find(sizes.widest_projections)
    dense = max(min(tokens, dense_chunk_tokens) * whole_width, block_tokens * split_width // sharding.splits.tp)

    expert_size = config_size(parts.config, "moe_intermediate_size") or config_size(parts.config, "intermediate_size")
    routed = own_tokens * (expert_size + parts.width) * config_size(parts.config, "num_experts_per_tok")
    # While the assignments' rows travel, they lie in two buffers instead of one.
    exchanged = own_tokens * parts.find(sizes.exchanged_width) if sharding.splits.ep > 1 else 0
    adapter_input = 0 if trains_weights else dense  # an adapter on the down projection saves the activation
    return max(7 * dense // 2 + adapter_input, 3 * routed // 2 + exchanged)
