"""The sizes of a decoder that its memory depends on, read from its modules and its config.

A *width* is a number of values for each token.
"""

from functools import partial

from torch import nn

from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.layers.fast.gated_mlp import normed_mlps
from hf_cp_trainer.layers.parallel.experts import MAX_LOAD, splittable_experts
from hf_cp_trainer.layers.parallel.tensor import splittable_blocks
from hf_cp_trainer.layers.sparse import indexers
from hf_cp_trainer.model.loading import lora_targets
from hf_cp_trainer.model.parts import ModelParts, config_size
from hf_cp_trainer.tensors import ceil_div


def count_parameters(module: nn.Module | None) -> int:
    return 0 if module is None else sum(parameter.numel() for parameter in module.parameters())


def quantizable_parameters(parts: ModelParts) -> int:
    """Return the number of weights in the linear layers that `--load_in_4bit` quantizes."""
    return sum(count_parameters(parts.outer.get_submodule(name)) for name in lora_targets(parts.outer, parts.decoder))


def layer_parameter_counts(parts: ModelParts) -> dict[nn.Module, int]:
    return {layer: count_parameters(layer) for layer in parts.layers.children()}


def large_parameter_counts(parts: ModelParts) -> dict[nn.Module, int]:
    """Return, for each layer, the number of parameters in weights that are large enough to be gathered in place."""
    return {
        layer: sum(x.numel() for x in layer.parameters() if x.numel() >= Thresholds.in_place_gather_values)
        for layer in parts.layers.children()
    }


# The layers' inputs, which checkpoints save


def checkpoint_width(parts: ModelParts) -> int:
    """Return the total width of all the layers' inputs."""
    stack_sizes = residual_stack_sizes(parts)
    num_layers = len(stack_sizes)
    return parts.width * (num_residual_streams(parts) * num_layers + sum(set(stack_sizes)))


def num_residual_streams(parts: ModelParts) -> int:
    """Return how many hidden states a token has between layers. With hyper-connections and AltUp there are several."""
    return max(1, *(config_size(parts.config, name) for name in ("hc_mult", "hc_count", "altup_num_inputs")))


def residual_stack_sizes(parts: ModelParts) -> list[int]:
    """Return, for each layer, how many outputs of earlier blocks of layers it also takes, as attention residuals.

    The layers that take the same number share one stacked tensor.
    """
    num_layers = len(parts.find(layer_parameter_counts))
    layers_per_block = config_size(parts.config, "n_layers_per_attn_res_block")
    if not layers_per_block:
        return [0] * num_layers
    return [ceil_div(layer, layers_per_block) for layer in range(num_layers)]


# The outputs that may be kept through a checkpoint


def attention_widths(parts: ModelParts) -> dict[nn.Module, int]:
    """Return, for each layer, the width of its attention's output: what the output projection takes."""

    def width(attention: nn.Module) -> int:
        projections = [child for child in attention.children() if getattr(child, "out_features", None) == parts.width]
        return max((getattr(child, "in_features", 0) for child in projections), default=parts.width)

    return {
        layer: sum(width(module) for module in layer.modules() if "is_causal" in vars(module))
        for layer in parts.layers.children()
    }


def mlp_widths(parts: ModelParts) -> dict[nn.Module, int]:
    """Return, for each layer, the width of those of its MLPs' outputs that are worth keeping."""
    normed = set(parts.find(normed_mlps))
    return {layer: parts.width * len(normed.intersection(layer.children())) for layer in parts.layers.children()}


# The insides of a layer


def widest_projections(parts: ModelParts) -> tuple[int, int]:
    """Return the largest output width of the layers' linear modules that stay whole, and of the `colwise` ones."""
    columns = parts.find(colwise_projections)
    whole = [linear.out_features for linear in _linears(parts.layers) if linear not in columns]
    return max(whole, default=4 * parts.width), max((linear.out_features for linear in columns), default=0)


def saved_width(parts: ModelParts, layer: nn.Module, split: int = 1) -> int:
    """Estimate the width of all that a layer saves if it is not recomputed: about the results of its products.

    `split` divides the widths between a `colwise` and a `rowwise` projection.
    """
    columns = parts.find(colwise_projections)
    rows = parts.find(rowwise_projections)
    inputs = [linear.in_features // (split if linear in rows else 1) for linear in _linears(layer)]
    outputs = [linear.out_features // (split if linear in columns else 1) for linear in _linears(layer)]
    dense_width = sum(outputs) + max(inputs, default=0) + parts.width
    stacked_weights = [x for x in layer.parameters() if x.ndim == 3 and parts.width in x.shape[1:]]
    expert_width = sum(weight[0].numel() // parts.width for weight in stacked_weights)
    # Of an expert's three projections, two have their results saved.
    return dense_width + config_size(parts.config, "num_experts_per_tok") * expert_width * 2 // 3


def _linears(module: nn.Module) -> list[nn.Linear]:
    return [linear for linear in module.modules() if isinstance(linear, nn.Linear)]


# What expert parallelism splits


def expert_parameter_counts(parts: ModelParts) -> dict[nn.Module, int]:
    """Return, for each layer, the number of parameters in its stacked experts."""
    return _parameter_counts_among(parts, {experts.base for experts in parts.find(splittable_experts)})


def exchanged_width(parts: ModelParts) -> int:
    """Return the width that travels to a layer's experts: a row for each of a token's top-k, which may be latent."""
    return _top_k(parts) * _row_width(parts)


def overload_width(parts: ModelParts) -> int:
    """Return the width that a rank's experts hold at their peak, if it gets as many rows as it ever does at once."""
    row_width = _row_width(parts)
    layers = parts.find(splittable_experts)
    inner_width = max((count_parameters(x.base) // x.num_experts // row_width for x in layers), default=0)
    # A row lies in four buffers on its way in and out, and the products' results have gradients.
    return MAX_LOAD * _top_k(parts) * (4 * row_width + 2 * inner_width)


def _top_k(parts: ModelParts) -> int:
    size = partial(config_size, parts.config)
    return size("num_experts_per_tok") or size("top_k_experts") or size("moe_topk") or size("moe_k") or 1


def _row_width(parts: ModelParts) -> int:
    return config_size(parts.config, "moe_latent_size") or parts.width


# What tensor parallelism splits


def colwise_projections(parts: ModelParts) -> set[nn.Linear]:
    """Return the linear modules whose outputs are split."""
    return {
        linear for block in parts.find(splittable_blocks) for column in block.columns for linear in _linears(column)
    }


def rowwise_projections(parts: ModelParts) -> set[nn.Linear]:
    """Return the linear modules whose inputs are split."""
    return {linear for block in parts.find(splittable_blocks) for linear in _linears(block.row)}


def split_parameter_counts(parts: ModelParts) -> dict[nn.Module, int]:
    """Return, for each layer, the number of parameters in its split projections."""
    return _parameter_counts_among(parts, {*parts.find(colwise_projections), *parts.find(rowwise_projections)})


def split_blocks(parts: ModelParts) -> set[nn.Module]:
    """Return the attention modules and MLPs that are split. Each ends in a `rowwise` projection."""
    return {block.module for block in parts.find(splittable_blocks)}


def layers_with_split_attention(parts: ModelParts) -> set[nn.Module]:
    attention = {block.module for block in parts.find(splittable_blocks) if not block.is_tokenwise}
    return {layer for layer in parts.layers.children() if not attention.isdisjoint(layer.modules())}


def _parameter_counts_among(parts: ModelParts, modules: set[nn.Module]) -> dict[nn.Module, int]:
    """Return, for each layer, the number of parameters in those of the modules that it holds."""
    layers = parts.layers.children()
    return {layer: sum(map(count_parameters, modules.intersection(layer.modules()))) for layer in layers}


# Sparse attention


def chosen_indices_width(parts: ModelParts) -> int:
    """Return the number of indices that all the indexers choose for a token."""
    size = partial(config_size, parts.config)
    per_indexer = size("index_topk") or size("indexer_budget") or size("index_topk_blocks") * size("index_n_heads")
    return len(indexers(parts)) * per_indexer


def gathered_keys_width(parts: ModelParts) -> int:
    """Return the width of the keys and values that sparse attention gathers."""
    size = partial(config_size, parts.config)
    if size("kv_lora_rank"):  # they stay latent
        return size("kv_lora_rank") + size("qk_rope_head_dim")
    return 2 * size("num_key_value_heads") * size("head_dim")


# Generation


def cache_values(parts: ModelParts, length: int) -> int:
    """Return the size of the cache that the layers with full attention keep for a sequence, or 0 if it is unknown."""
    size = partial(config_size, parts.config)
    widths = attention_widths(parts).values()
    usual_type = "sliding_attention" if size("sliding_window") else "full_attention"
    layer_types = getattr(parts.config, "layer_types", None) or [usual_type] * len(widths)
    query_width = sum(width for kind, width in zip(layer_types, widths, strict=False) if kind == "full_attention")
    if size("kv_lora_rank") or not size("num_attention_heads"):  # a latent cache is far narrower
        return 0
    key_heads = size("num_key_value_heads") or size("num_attention_heads")
    return 2 * length * query_width * key_heads // size("num_attention_heads")
