"""A small random model from a config, with every kind of layer that the real one has.

The size of a head stays as it is, and so does all that describes RoPE. The number of heads, the widths that follow
from it, the vocabulary, the experts and the depth shrink. So do windows and top-k budgets, so that a short
row exceeds them.
"""

import copy
import re
from itertools import product
from typing import Any

import torch
from torch import nn

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.loading import from_config, skeleton
from hf_cp_trainer.model.parts import ModelParts

HEADS, VOCABULARY, FIRST_SPECIAL, MLP, EXPERTS, WINDOW, CODEBOOK = 4, 512, 256, 64, 4, 8, 32
# So that a short row has more keys than a query may choose, and several groups, bands and blocks.
SPARSE_SIZES = {
    "index_topk": 8, "indexer_budget": 8, "index_kpool": 4, "index_topk_blocks": 3, "index_block_size": 5,
    "index_pool_size": 24, "index_compression": 4, "index_num_local_tokens": 4, "index_num_sink_tokens": 2,
    "index_num_heads": 1, "heavily_compressed_attention": 7, "rel_extent": 19, "log_scaling_n_floor": 6,
    "block_size": 7, "n_layers_per_attn_res_block": 2, "loop_layer_index_start": 2, "loop_layer_index_end": 4,
}  # fmt: skip
INDEX_HEADS = 16  # a ReLU's zeros would tie among fewer, and `topk` promises no order
MOST_PARAMETERS = 3e8
WIDTH_KEYS = ("embed_dim", "hidden_size", "d_model", "n_embd", "emb_dim", "embedding_dim")
HEAD_KEYS = ("num_attention_heads", "num_heads", "n_head", "n_heads", "decoder_attention_heads", "attention_heads")
DEPTH_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "decoder_layers", "num_blocks")
Fields = dict[str, Any]


def small_model(config: Any, heads: int = HEADS) -> Any:
    fields = config.to_dict()
    fields.pop("quantization_config", None)
    sections = _sections(fields)
    widths = {old: new for section in sections[::-1] for old, new in _new_width(section, heads).items()}
    text = config.get_text_config()
    widths |= _new_width(text.to_dict(), heads)
    vocabulary = getattr(text, "vocab_size", None) or 0
    specials = {token: token for token in range(vocabulary)} if vocabulary <= VOCABULARY else {}
    for section in sections:
        _narrow(section, widths, specials, heads)
    _place_codebooks(fields)
    for section, text_width in product(sections, _new_width(text.to_dict(), heads).values()):
        section |= {
            key: text_width for key in ("out_hidden_size", "text_hidden_size", "output_dim") if section.get(key)
        }
    for section in sections:
        if section.get("model_type") != text.model_type:
            _shorten(section, 2)
    chosen = type(config).from_dict(copy.deepcopy(fields))
    kinds = _layer_kinds(chosen)
    for depth in (2, 4, 6, 8, 12, 16):
        shorter = copy.deepcopy(fields)
        for section in _sections(shorter):
            _shorten(section, depth)
        try:
            if _layer_kinds(candidate := type(config).from_dict(shorter)) >= kinds:
                chosen = candidate
                break
        except Exception:  # this depth contradicts another field
            continue
    if (count := skeleton(chosen).num_parameters()) > MOST_PARAMETERS:
        raise ValueError(f"The config does not shrink below {count / 1e6:.0f}M parameters. Use `--weights`.")
    torch.manual_seed(0)
    return _randomize(from_config(chosen))


def _sections(fields: Fields) -> list[Fields]:
    """The config and all the dicts inside it."""
    return [fields, *(inner for value in fields.values() if isinstance(value, dict) for inner in _sections(value))]


def _first(section: Fields, keys: tuple[str, ...]) -> int | None:
    return next((section[key] for key in keys if type(section.get(key)) is int), None)


def _new_width(section: Fields, most_heads: int) -> dict[int, int]:
    width, heads = _first(section, WIDTH_KEYS), _first(section, (*HEAD_KEYS, "encoder_attention_heads"))
    if not width:
        return {}
    return {width: width // heads * min(heads, most_heads) if heads and width % heads == 0 else min(width, 128)}


def _narrow(section: Fields, widths: dict[int, int], specials: dict[int, int], heads: int) -> None:
    before = {key: value for key, value in section.items() if isinstance(key, str)}
    old_width, old_heads = _first(before, WIDTH_KEYS), _first(before, HEAD_KEYS)
    width = (_new_width(before, heads) if old_heads else widths).get(old_width or 0)

    def shrunk(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [shrunk(key, item) for item in value]
        if type(value) is int and re.search("feature_layer|insert_layer", key):
            return max(-2, min(value, 1))
        if type(value) is not int or value <= 0:
            return value
        if key in SPARSE_SIZES:
            return min(value, SPARSE_SIZES[key])
        if key in ("index_n_heads", "indexer_n_heads"):  # or one for each key head, if it chooses blocks for each
            return shrunk("num_key_value_heads", value) if "index_block_size" in before else INDEX_HEADS
        if re.search(r"(token_ids|_id|_index)$", key) and "layer" not in key:
            return value if value < 3 else specials.setdefault(value, FIRST_SPECIAL + len(specials))
        if "vocab" in key and "offset" not in key:
            return min(value, VOCABULARY)
        if re.search(r"(key_value|kv)_heads|query_groups", key):
            return min(value, heads) if value == old_heads else min(value, 2 - min(old_heads or heads, heads) % 2)
        if re.search(r"(mamba|ssm).*heads$", key) or (key == "num_heads" and "state_size" in before):
            return value
        if re.search(r"(^|_)(n_head|heads)(_per_layer)?$", key):
            return min(value, 2 if "linear_num_key" in key else heads)
        if re.search(r"sliding_window(_size)?$|attention_(chunk|window)_size", key):
            return min(value, WINDOW)
        if re.search(r"(num|n)_(local_|routed_)?experts$|zero_expert_num", key):
            return min(value, EXPERTS)
        if re.search(r"experts_per_tok|top_?k_experts|moe_(top_?)?k$", key):
            return min(value, 2)
        if key in ("n_group", "num_expert_group", "topk_group"):
            return 1
        if key in ("chunk_size", "mamba_chunk_size", "mamba_d_state", "ssm_state_size", "state_size"):
            return min(value, 16)
        if re.search(r"intermediate_size|ffn_(dim|hidden_size)|feed_forward|mlp_dim|^d_?ff$|_inner$|expert_dim", key):
            return MLP
        if re.search(r"lora_rank|_lowrank|^base_channels$", key):
            return min(value, 32)
        if re.search(r"(size|dim|d_model|n_embd|width)$", key) and not re.search("image|patch|window|head|pos", key):
            multiple = old_width and width and value in (old_width, 2 * old_width)
            return value // old_width * width if multiple else widths.get(value, value)  # type: ignore[operator]
        return value

    if "use_cache" in section:
        before["use_cache"] = False
    section.update({key: shrunk(key, value) for key, value in before.items()})
    if "is_decoder" in section and not section.get("is_encoder_decoder"):
        section["is_decoder"] = section["is_decoder"] or "add_cross_attention" in section
    if width:
        _narrow_mamba(section, width)
    if width and (ratio := section.get("pixel_shuffle_ratio")):  # Llama 4's adapter takes its input size from here
        section["intermediate_size"] = int(width / ratio**2)
    if width and "intermediate_layers_indices" in section:  # Llama 3.2's tower joins their outputs to the last one's
        section |= {"intermediate_layers_indices": [0], "vision_output_dim": 2 * width, "num_global_layers": 1}
    if isinstance(tower := section.get("vision_config"), dict) and "mm_tokens_per_image" in section:
        section["mm_tokens_per_image"], tower["image_size"] = 16, 8 * tower.get("patch_size", 14)


def _place_codebooks(fields: Fields) -> None:
    """A model that makes tokens of its media ends its vocabulary with a range for each codebook."""
    offset = VOCABULARY
    for kind, tower in (("audio", "audio_config"), ("image", "vision_config")):
        if f"{kind}_token_offset" in fields:
            offset -= CODEBOOK
            fields[f"{kind}_token_offset"], fields[tower]["codebook_size"] = offset, CODEBOOK


def _narrow_mamba(section: Fields, width: int) -> None:
    """Mamba2's heads must fill its inner width."""
    if heads := next(
        (key for key in ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads") if key in section), None
    ) or ("num_heads" if "state_size" in section and "num_heads" in section else None):
        inner = int((section.get("mamba_expand") or section.get("expand") or 2) * width)
        sizes = ("mamba_d_head", "mamba_head_dim", "mamba_headdim", *["head_dim"] * (heads == "num_heads"))
        section |= {heads: 8} | {key: inner // 8 for key in sizes if key in section}
        section |= {key: min(section[key], 2) for key in ("n_groups", "mamba_n_groups") if key in section}
        section |= {"mamba_d_ssm": inner} if section.get("mamba_d_ssm") else {}


def _shorten(section: Fields, depth: int) -> None:
    """Keep the first `depth` layers."""
    old = _first(section, (*DEPTH_KEYS, "encoder_layers")) or len(section.get("layers_block_type") or ())
    if old <= depth:
        return
    for key, value in section.items():
        if key in (*DEPTH_KEYS, "encoder_layers") and type(value) is int:
            section[key] = min(value, depth)
        elif isinstance(value, list | tuple) and len(value) == old:
            section[key] = value[:depth]
        elif isinstance(value, list | tuple) and re.search("layers$|ind(ex|ic)es$|idxs$|layer_ids$", key):
            if value and all(type(item) is int for item in value):
                section[key] = [item for item in value if item < depth] or [depth - 1]
        elif key == "num_kv_shared_layers" and value:
            section[key] = min(value, depth // 2)
        elif key == "per_layer_config" and value:
            section[key] = {layer: fields for layer, fields in value.items() if int(layer) < depth}


def _layer_kinds(config: Any) -> set[str]:
    """Describe each layer by its modules and their settings, apart from those that number it."""
    model = skeleton(config)
    try:
        layers = ModelParts.of(model).layers
    except UnsupportedError:
        return set()

    def describe(module: nn.Module) -> tuple:
        flags = {key: x for key, x in vars(module).items() if isinstance(x, bool | str | None) and key[0] != "_"}
        return type(module).__name__, flags, [p.shape for p in module.parameters(recurse=False)]

    types = getattr(config.get_text_config(), "layer_types", None) or ()
    return {repr([describe(module) for module in layer.modules()]) for layer in layers.children()} | set(types)


@torch.no_grad()
def _randomize(model: nn.Module) -> nn.Module:
    """The stock initialisation hides faults: it zeroes some paths, and its recurrent state dies within a token."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(0.01, 0.1).log_()
        elif name.endswith("dt_bias"):
            parameter.normal_(-1.0, 0.3)
        elif name.endswith("q_norm.weight"):  # or unscaled attention would be so sharp that rounding decides it
            parameter.normal_(0.2, 0.05)
        elif parameter.ndim > 1:
            parameter.normal_(0.0, 0.7 * (parameter.shape[-1] if parameter.ndim < 4 else parameter[0].numel()) ** -0.5)
        elif parameter.is_floating_point():
            scale = parameter.nan_to_num_(0.0, 0.0, 0.0).abs().where(parameter != 0, 1.0)
            parameter.add_(0.1 * scale * torch.randn_like(parameter))
    return model
