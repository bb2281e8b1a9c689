"""Building a small random model from a config, with every kind of layer that the real one has.

The size of a head stays as it is, and so does all that describes RoPE. The number of heads, the widths that follow
from it, the vocabulary, the experts and the depth shrink. So do windows and top-k budgets, so that a short
sequence exceeds them.

Models name their settings differently, so the rules go by patterns in the names. They work on the config as a dict, in
which each nested config, such as a tower's, is a *section*.
"""

import copy
import re
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.loading import from_config, skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.ports import ConfigFields

NUM_HEADS = 4
VOCABULARY_SIZE = 512
FIRST_SPECIAL_TOKEN = 256  # the special tokens are renumbered from here
MLP_WIDTH = 64
NUM_EXPERTS = 4
WINDOW_SIZE = 8
CODEBOOK_SIZE = 32
NUM_MAMBA_HEADS = 8
NUM_INDEXER_HEADS = 16  # a ReLU's zeros would tie among fewer, and `topk` promises no order
TOWER_DEPTH = 2
DECODER_DEPTHS = (2, 4, 6, 8, 12, 16)  # the first that keeps every kind of layer is taken
MAX_PARAMETERS = 3e8
# So that a short sequence has more keys than a query may choose, and several groups, bands and blocks.
SPARSE_SIZES = {
    "index_topk": 8, "indexer_budget": 8, "index_kpool": 4, "index_topk_blocks": 3, "index_block_size": 5,
    "index_pool_size": 24, "index_compression": 4, "index_num_local_tokens": 4, "index_num_sink_tokens": 2,
    "index_num_heads": 1, "heavily_compressed_attention": 7, "rel_extent": 19, "log_scaling_n_floor": 6,
    "block_size": 7, "n_layers_per_attn_res_block": 2, "loop_layer_index_start": 2, "loop_layer_index_end": 4,
}  # fmt: skip

WIDTH_KEYS = ("embed_dim", "hidden_size", "d_model", "n_embd", "emb_dim", "embedding_dim")
HEAD_KEYS = ("num_attention_heads", "num_heads", "n_head", "n_heads", "decoder_attention_heads", "attention_heads")
MAMBA_HEAD_KEYS: tuple[str, ...] = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
DEPTH_KEYS = (
    "num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "decoder_layers", "num_blocks", "encoder_layers",
)  # fmt: skip


def small_model(config: PreTrainedConfig, max_heads: int = NUM_HEADS) -> PreTrainedModel:
    """Return a seeded random model for a shrunken copy of the config. Raise `ValueError` if it stays too large."""
    small_config = _shorten_decoder(type(config), _narrow(config, max_heads))
    num_parameters = skeleton(small_config).num_parameters()
    if num_parameters > MAX_PARAMETERS:
        raise ValueError(f"The config does not shrink below {num_parameters / 1e6:.0f}M parameters. Use `--weights`.")
    torch.manual_seed(0)
    model = from_config(small_config)
    _randomize(model)
    return model


def _sections(fields: ConfigFields) -> list[ConfigFields]:
    """Return the config and all the dicts inside it, each before those that it contains."""
    sections = [fields]
    for value in fields.values():
        if isinstance(value, dict):
            sections += _sections(value)
    return sections


def _first_int(section: ConfigFields, keys: tuple[str, ...]) -> int | None:
    return next((section[key] for key in keys if type(section.get(key)) is int), None)


# Widths


def _narrow(config: PreTrainedConfig, max_heads: int) -> ConfigFields:
    """Return the config's fields with all sizes shrunk, except the decoder's depth."""
    fields = config.to_dict()
    fields.pop("quantization_config", None)
    sections = _sections(fields)
    text_config = config.get_text_config()
    text_widths = _shrink_width(text_config.to_dict(), max_heads)

    # A section may name another's width, as a projector does. Of equal widths, the text's or the outer one decides.
    new_widths: dict[int, int] = {}
    for section in reversed(sections):
        new_widths |= _shrink_width(section, max_heads)
    new_widths |= text_widths
    vocabulary_size = getattr(text_config, "vocab_size", None) or 0
    new_tokens = {token: token for token in range(vocabulary_size)} if vocabulary_size <= VOCABULARY_SIZE else {}
    for section in sections:
        _narrow_section(section, max_heads, new_widths, new_tokens)
    _place_codebooks(fields)

    for section in sections:
        for text_width in text_widths.values():  # a tower's output must fit the decoder
            output_keys = [key for key in ("out_hidden_size", "text_hidden_size", "output_dim") if section.get(key)]
            section.update(dict.fromkeys(output_keys, text_width))
    for section in sections:
        if section.get("model_type") != text_config.model_type:
            _shorten_section(section, TOWER_DEPTH)
    return fields


def _shrink_width(section: ConfigFields, max_heads: int) -> dict[int, int]:
    """Return `{old width: new width}` for a section that has a width. The size of a head stays the same."""
    width = _first_int(section, WIDTH_KEYS)
    num_heads = _first_int(section, (*HEAD_KEYS, "encoder_attention_heads"))
    if not width:
        return {}
    if num_heads and width % num_heads == 0:
        return {width: width // num_heads * min(num_heads, max_heads)}
    return {width: min(width, 128)}


def _narrow_section(
    section: ConfigFields, max_heads: int, new_widths: dict[int, int], new_tokens: dict[int, int]
) -> None:
    """Shrink one section's sizes in place, and keep those in step that depend on each other."""
    original = {key: value for key, value in section.items() if isinstance(key, str)}
    rules = _SizeRules(original, max_heads, new_widths, new_tokens)
    section.update({key: rules.shrink(key, value) for key, value in original.items()})
    if "use_cache" in section:
        section["use_cache"] = False
    if "is_decoder" in section and not section.get("is_encoder_decoder"):
        section["is_decoder"] = section["is_decoder"] or "add_cross_attention" in section

    if width := rules.new_width:
        _fit_mamba_heads(section, width)
        if ratio := section.get("pixel_shuffle_ratio"):  # Llama 4's projector takes its input size from here
            section["intermediate_size"] = int(width / ratio**2)
        if "intermediate_layers_indices" in section:  # Llama 3.2's tower joins their outputs to the last one's
            section.update(intermediate_layers_indices=[0], vision_output_dim=2 * width, num_global_layers=1)
    tower = section.get("vision_config")
    if isinstance(tower, dict) and "mm_tokens_per_image" in section:  # Gemma 3 pools 8 by 8 patches into 4 by 4 tokens
        section["mm_tokens_per_image"] = 16
        tower["image_size"] = 8 * tower.get("patch_size", 14)


@dataclass(frozen=True)
class _SizeRules:
    """The rules for the values of one section.

    Args:
        original: The section before any change.
        max_heads: The most attention heads to keep.
        new_widths: What each section's width becomes.
        new_tokens: What each special token becomes. All sections share it, and add to it.
    """

    original: ConfigFields
    max_heads: int
    new_widths: dict[int, int]
    new_tokens: dict[int, int]

    @property
    def old_width(self) -> int | None:
        return _first_int(self.original, WIDTH_KEYS)

    @property
    def old_heads(self) -> int | None:
        return _first_int(self.original, HEAD_KEYS)

    @property
    def new_width(self) -> int | None:
        """The section's own new width if it has heads, and otherwise that of the section whose width it names."""
        widths = _shrink_width(self.original, self.max_heads) if self.old_heads else self.new_widths
        return widths.get(self.old_width or 0)

    def shrink(self, key: str, value: object) -> object:
        """Return the small model's value for a key. Only integers and lists of them change."""
        if isinstance(value, list | tuple):
            return [self.shrink(key, item) for item in value]
        if type(value) is not int:
            return value
        if re.search("feature_layer|insert_layer", key):  # it must be one of a short tower's layers
            return max(-2, min(value, 1))
        return self._shrink_size(key, value) if value > 0 else value

    def _shrink_size(self, key: str, value: int) -> int:
        """Apply the first rule that matches the key."""
        # Sparse attention
        if key in SPARSE_SIZES:
            return min(value, SPARSE_SIZES[key])
        if key in ("index_n_heads", "indexer_n_heads"):
            chooses_for_each_key_head = "index_block_size" in self.original
            return self._shrink_key_value_heads(value) if chooses_for_each_key_head else NUM_INDEXER_HEADS

        # Tokens
        if re.search(r"(token_ids|_id|_index)$", key) and "layer" not in key:
            return value if value < 3 else self.new_tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(self.new_tokens))
        if "vocab" in key and "offset" not in key:
            return min(value, VOCABULARY_SIZE)

        # Heads and windows
        if re.search(r"(key_value|kv)_heads|query_groups", key):
            return self._shrink_key_value_heads(value)
        if re.search(r"(mamba|ssm).*heads$", key) or (key == "num_heads" and "state_size" in self.original):
            return value  # `_fit_mamba_heads` sets it
        if re.search(r"(^|_)(n_head|heads)(_per_layer)?$", key):
            return min(value, 2 if "linear_num_key" in key else self.max_heads)
        if re.search(r"sliding_window(_size)?$|attention_(chunk|window)_size", key):
            return min(value, WINDOW_SIZE)

        # Experts
        if re.search(r"(num|n)_(local_|routed_)?experts$|zero_expert_num", key):
            return min(value, NUM_EXPERTS)
        if re.search(r"experts_per_tok|top_?k_experts|moe_(top_?)?k$", key):
            return min(value, 2)
        if key in ("n_group", "num_expert_group", "topk_group"):
            return 1

        # Widths
        if key in ("chunk_size", "mamba_chunk_size", "mamba_d_state", "ssm_state_size", "state_size"):
            return min(value, 16)
        if re.search(r"intermediate_size|ffn_(dim|hidden_size)|feed_forward|mlp_dim|^d_?ff$|_inner$|expert_dim", key):
            return MLP_WIDTH
        if re.search(r"lora_rank|_lowrank|^base_channels$", key):
            return min(value, 32)
        if re.search(r"(size|dim|d_model|n_embd|width)$", key) and not re.search("image|patch|window|head|pos", key):
            return self._shrink_other_width(value)
        return value

    def _shrink_key_value_heads(self, value: int) -> int:
        """Keep multi-head attention as it is, and give grouped attention two heads, or one if two do not divide."""
        if value == self.old_heads:
            return min(value, self.max_heads)
        query_heads = min(self.old_heads or self.max_heads, self.max_heads)
        return min(value, 2 if query_heads % 2 == 0 else 1)

    def _shrink_other_width(self, value: int) -> int:
        """Follow the section's width if the value is that or twice that, or another section's if it equals that."""
        if self.old_width and self.new_width and value in (self.old_width, 2 * self.old_width):
            return value // self.old_width * self.new_width
        return self.new_widths.get(value, value)


def _fit_mamba_heads(section: ConfigFields, width: int) -> None:
    """Make Mamba2's heads fill its inner width, if the section has any."""
    head_size_keys = ["mamba_d_head", "mamba_head_dim", "mamba_headdim"]
    heads_key = next((key for key in MAMBA_HEAD_KEYS if key in section), None)
    if heads_key is None:
        if "state_size" not in section or "num_heads" not in section:
            return
        heads_key = "num_heads"  # a model without attention uses the plain names
        head_size_keys.append("head_dim")

    inner_width = int((section.get("mamba_expand") or section.get("expand") or 2) * width)
    section[heads_key] = NUM_MAMBA_HEADS
    for key in section.keys() & head_size_keys:
        section[key] = inner_width // NUM_MAMBA_HEADS
    for key in section.keys() & {"n_groups", "mamba_n_groups"}:
        section[key] = min(section[key], 2)
    if section.get("mamba_d_ssm"):
        section["mamba_d_ssm"] = inner_width


def _place_codebooks(fields: ConfigFields) -> None:
    """For a model that turns its media into tokens, put a small range for each codebook at the vocabulary's end."""
    offset = VOCABULARY_SIZE
    for kind, tower in (("audio", "audio_config"), ("image", "vision_config")):
        if f"{kind}_token_offset" in fields:
            offset -= CODEBOOK_SIZE
            fields[f"{kind}_token_offset"] = offset
            fields[tower]["codebook_size"] = CODEBOOK_SIZE


# Depth


def _shorten_decoder(config_class: type[PreTrainedConfig], fields: ConfigFields) -> PreTrainedConfig:
    """Return the shallowest config that still has every kind of layer, or the full depth if none does."""
    full_depth = config_class.from_dict(copy.deepcopy(fields))
    all_kinds = _layer_kinds(full_depth)
    for depth in DECODER_DEPTHS:
        shorter = copy.deepcopy(fields)
        for section in _sections(shorter):
            _shorten_section(section, depth)
        try:
            candidate = config_class.from_dict(shorter)
            if _layer_kinds(candidate) >= all_kinds:
                return candidate
        except Exception:  # this depth contradicts another field
            continue
    return full_depth


def _shorten_section(section: ConfigFields, depth: int) -> None:
    """Keep a section's first `depth` layers, in place. Lists with a value for each layer, or of layers, follow."""
    old_depth = _first_int(section, DEPTH_KEYS) or len(section.get("layers_block_type") or ())
    if old_depth <= depth:
        return
    for key, value in section.items():
        is_list = isinstance(value, list | tuple)
        if key in DEPTH_KEYS and type(value) is int:
            section[key] = min(value, depth)
        elif is_list and len(value) == old_depth:
            section[key] = value[:depth]
        elif is_list and re.search("layers$|ind(ex|ic)es$|idxs$|layer_ids$", key):
            if value and all(type(layer) is int for layer in value):
                section[key] = [layer for layer in value if layer < depth] or [depth - 1]
        elif key == "num_kv_shared_layers" and value:
            section[key] = min(value, depth // 2)
        elif key == "per_layer_config" and value:
            section[key] = {layer: fields for layer, fields in value.items() if int(layer) < depth}


def _layer_kinds(config: PreTrainedConfig) -> set[str]:
    """Return a description of each different layer of the config's decoder."""
    model = skeleton(config)
    try:
        layers = ModelParts.of(model).layers
    except UnsupportedError:
        return set()
    declared_kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return {"\n".join(map(_describe_module, layer.modules())) for layer in layers.children()} | set(declared_kinds)


def _describe_module(module: nn.Module) -> str:
    """Describe a module by its class, its flags and its weights' shapes. Integers are left out, as one is its index."""
    flags = {key: x for key, x in vars(module).items() if isinstance(x, bool | str | None) and not key.startswith("_")}
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    return f"{type(module).__name__} {flags} {shapes}"


# Weights


@torch.no_grad()
def _randomize(model: nn.Module) -> None:
    """Draw weights under which a fault shows.

    The stock initialization hides faults: it zeroes some paths, and its recurrent state decays within a token.
    """
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(0.01, 0.1).log_()
        elif name.endswith("dt_bias"):
            parameter.normal_(-1.0, 0.3)
        elif name.endswith("q_norm.weight"):  # or unscaled attention would be so sharp that rounding decides it
            parameter.normal_(0.2, 0.05)
        elif parameter.ndim > 1:
            fan_in = parameter.shape[-1] if parameter.ndim < 4 else parameter[0].numel()
            parameter.normal_(0.0, 0.7 * fan_in**-0.5)
        elif parameter.is_floating_point():
            parameter.nan_to_num_(0.0, 0.0, 0.0)
            scale = parameter.abs().where(parameter != 0, 1.0)
            parameter.add_(0.1 * scale * torch.randn_like(parameter))
