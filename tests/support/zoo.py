"""Tiny random Hugging Face models and matching batches, for the tests.

    family = FAMILIES["qwen3_vl"]
    loss = family.build()(**family.batch(seed=0, length=61)).loss

Everything is built from configs: no network, no checkpoints.
Every family works at any `length >= 50`. In each row one media item lies across `length // 2`.
"""

# ruff: noqa: C408 - the config tables read better as keywords
from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

VOCAB, HIDDEN, WINDOW, PATCH, MELS, PROMPT = 256, 64, 8, 4, 16, 5
PAD, TEXT_IDS = 0, (3, 240)
BREAK, AUDIO_START, AUDIO_END, IMAGE, VIDEO, AUDIO, START, END = range(247, 255)

Config = dict[str, Any]
Span = list[int]  # the placeholder and marker tokens of one media item
Randn = Callable[..., Tensor]
Media = tuple[tuple[list[Span], list[Span]], dict[str, Tensor]]  # each row's spans, and the processor's tensors


@dataclass(frozen=True)
class Family:
    """One architecture: how to build it, and how to feed it."""

    model_class: str
    config: Config
    tags: frozenset[str]
    media: Callable[[Randn], Media] | None = None
    towers: tuple[str, ...] = ()  # names of the modules that only media pass through
    type_ids_key: str | None = None  # where the processor reports each token's modality
    eager_only: tuple[str, ...] = ()  # sub-configs whose tower has no other attention

    def build(self, attn_implementation: str | None = None, **overrides: Any) -> PreTrainedModel:
        """Return the same fp32 model every time, in train mode. `overrides` replace top-level config fields."""
        cls = getattr(transformers, self.model_class)
        config = cls.config_class(**copy.deepcopy(self.config | overrides))
        attention: Any = attn_implementation
        if attention and self.eager_only:
            attention = {key: "eager" if key in self.eager_only else attention for key in ("", *config.sub_configs)}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = cls._from_config(config, attn_implementation=attention, dtype=torch.float32)
            _randomize(model)
        return model.train()

    def batch(self, seed: int, length: int, media: bool = True) -> dict[str, Tensor]:
        """Return two rows: the first fills `length`, the second is shorter and right-padded."""
        rng = torch.Generator().manual_seed(seed)
        spans, tensors = self.media(partial(torch.randn, generator=rng)) if media and self.media else (([], []), {})
        ids = torch.randint(*TEXT_IDS, (2, length), generator=rng)
        mask = torch.arange(length) < torch.tensor([[length], [length - length // 6 - 1]])
        for row, size, items in zip(ids, mask.sum(1).tolist(), spans, strict=True):
            _place(row[:size], items, centre=(length + 1) // 2)
        ids[~mask] = PAD
        labels = ids.masked_fill(~mask | (ids >= TEXT_IDS[1]) | (torch.arange(length) < PROMPT), -100)
        if self.type_ids_key:
            tensors[self.type_ids_key] = (ids == IMAGE) + 2 * (ids == VIDEO) + 3 * (ids == AUDIO)
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels, **tensors}


@torch.no_grad()
def _randomize(model: nn.Module) -> None:
    """Replace the stock init, which hides bugs: it zeroes some projectors and its recurrent state dies in a step."""
    for name, p in model.named_parameters():
        if name.endswith("A_log"):
            p.uniform_(0.01, 0.1).log_()
        elif name.endswith("dt_bias"):
            p.normal_(-1.0, 0.3)
        elif p.ndim == 3 and p.shape[1] == 1 and "conv" in name:  # depthwise convolution
            p.normal_(0.0, 0.5)
        elif p.ndim > 1:
            p.normal_(0.0, 0.1)
        else:
            p.add_(0.1 * torch.randn_like(p))


def _place(row: Tensor, spans: list[Span], centre: int) -> None:
    """Write the middle span across `centre`, and spread the others evenly on either side of it."""
    if spans:
        k = (len(spans) - 1) // 2
        start = centre - len(spans[k]) // 2
        stop = start + len(spans[k])
        _spread(row[: max(start, 0)], spans[:k])
        _spread(row[stop:], spans[k + 1 :])
        row[start:stop] = torch.tensor(spans[k])


def _spread(row: Tensor, spans: list[Span]) -> None:
    gap = (len(row) - sum(map(len, spans))) // (len(spans) + 1)
    if gap < 1:
        raise ValueError("`length` is too short for this family's media")
    at = gap
    for span in spans:
        row[at : at + len(span)] = torch.tensor(span)
        at += len(span) + gap


# Media, with the keys and layouts that each family's processor emits.


def _span(token: int, count: int) -> Span:
    start, end = (AUDIO_START, AUDIO_END) if token == AUDIO else (START, END)
    return [start, *[token] * count, end]


def _mels(randn: Randn, lengths: Sequence[int], frames: int) -> tuple[Tensor, Tensor]:
    """Return zero-padded features (clips, frames, MELS) and their boolean mask."""
    mask = torch.arange(frames) < torch.tensor(lengths)[:, None]
    return randn(len(lengths), frames, MELS) * mask[..., None], mask


def _llava(randn: Randn) -> Media:
    return ([[IMAGE] * 9] * 2, [[IMAGE] * 9]), {"pixel_values": randn(3, 3, 12, 12)}


def _gemma3(randn: Randn) -> Media:  # 9 tokens an image: one more than the window
    return ([_span(IMAGE, 9)] * 2, [_span(IMAGE, 9)]), {"pixel_values": randn(3, 3, 24, 24)}


def _internvl(randn: Randn) -> Media:  # images of 3, 1 and 1 tiles
    return ([_span(IMAGE, 12), _span(IMAGE, 4)], [_span(IMAGE, 4)]), {"pixel_values": randn(5, 3, 16, 16)}


def _llava_onevision(randn: Randn) -> Media:  # only an image that is alone in its row is tiled
    return ([[VIDEO] * 4, [IMAGE] * 5, [IMAGE] * 5], [[IMAGE] * 14]), {
        "pixel_values": pad_sequence([randn(tiles, 3, 8, 8) for tiles in (1, 1, 3)], batch_first=True),
        "image_sizes": torch.tensor([[8, 8], [12, 10], [8, 16]]),
        "batch_num_images": torch.tensor([2, 1]),
        "pixel_values_videos": randn(1, 3, 3, 8, 8),
    }


def _smolvlm(randn: Randn) -> Media:  # (rows, images, ...); an all-zero image is padding
    mask = torch.ones(2, 2, 16, 16, dtype=torch.long)
    mask[0, 1, 8:] = mask[1, 0, :, 12:] = mask[1, 1] = 0
    pixels = randn(2, 2, 3, 16, 16) * mask[:, :, None]
    return ([_span(IMAGE, 4)] * 2, [_span(IMAGE, 4)]), {"pixel_values": pixels, "pixel_attention_mask": mask}


def _mistral3(randn: Randn) -> Media:
    sizes, pixels, spans = [(16, 24), (8, 16), (24, 16)], torch.zeros(3, 3, 24, 24), []
    for image, (h, w) in zip(pixels, sizes, strict=True):
        image[:, :h, :w] = randn(3, h, w)
        spans.append([*(([IMAGE] * (w // 8) + [BREAK]) * (h // 8))[:-1], END])
    return (spans[:2], spans[2:]), {"pixel_values": pixels, "image_sizes": torch.tensor(sizes)}


def _patches(randn: Randn, patch_shape: Sequence[int] = (3 * 2 * PATCH**2,), video: bool = True) -> dict[str, Tensor]:
    """Return packed patches: images of 6, 2 and 9 tokens, and videos of 2 x 2 and 2 x 1 tokens."""
    images, videos = torch.tensor([[1, 4, 6], [1, 4, 2], [1, 6, 6]]), torch.tensor([[2, 2, 4], [2, 2, 2]])
    out = {"pixel_values": randn(int(images.prod(1).sum()), *patch_shape), "image_grid_thw": images}
    if video:
        out |= {"pixel_values_videos": randn(int(videos.prod(1).sum()), *patch_shape), "video_grid_thw": videos}
    return out


def _patch_rows(video: Callable[[int], Span]) -> tuple[list[Span], list[Span]]:
    """Return the spans for `_patches`; `video` maps tokens per frame to the span of a two-frame video."""
    return [video(2), _span(IMAGE, 6), _span(IMAGE, 2)], [video(1), _span(IMAGE, 9)]


def _qwen2_5_vl(randn: Randn) -> Media:
    tensors = _patches(randn) | {"second_per_grid_ts": torch.tensor([1.0, 0.5])}
    return _patch_rows(lambda n: _span(VIDEO, 2 * n)), tensors


def _qwen3_vl(randn: Randn) -> Media:  # each frame is a span of its own
    return _patch_rows(lambda n: _span(VIDEO, n) * 2), _patches(randn)


def _qwen3_5(randn: Randn) -> Media:
    return ([_span(IMAGE, 6), _span(IMAGE, 2)], [_span(IMAGE, 9)]), _patches(randn, video=False)


def _kimi_k25(randn: Randn) -> Media:  # frames are pooled over time
    return _patch_rows(lambda n: _span(VIDEO, n)), _patches(randn, (3, PATCH, PATCH))


def _qwen2_audio(randn: Randn) -> Media:
    features, mask = _mels(randn, [32, 13, 22], 32)
    tensors = {"input_features": features.mT.contiguous(), "feature_attention_mask": mask.int()}
    return ([_span(AUDIO, 8), _span(AUDIO, 3)], [_span(AUDIO, 5)]), tensors


def _qwen2_5_omni(randn: Randn) -> Media:
    first, second = _patch_rows(lambda n: _span(VIDEO, 2 * n))
    features, mask = _mels(randn, [22, 13], 32)
    return ([*first, _span(AUDIO, 5)], [_span(AUDIO, 3), *second[::-1]]), _patches(randn) | {
        "video_second_per_grid": torch.tensor([1.0, 0.5]),
        "input_features": features.mT.contiguous(),
        "feature_attention_mask": mask.int(),
    }


def _gemma4(randn: Randn) -> Media:
    def padded(grids: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        xy = [torch.cartesian_prod(torch.arange(h), torch.arange(w)).flip(1) for h, w in grids]
        positions = pad_sequence(xy, batch_first=True, padding_value=-1)
        return randn(*positions.shape[:2], 3 * PATCH**2).sigmoid() * (positions[..., :1] >= 0), positions

    out = dict(zip(("pixel_values", "image_position_ids"), padded([(6, 6), (2, 4), (4, 6)]), strict=True))
    out["pixel_values_videos"], out["video_position_ids"] = padded([(2, 4)] * 2)
    out["num_frames_per_video"] = torch.tensor([2])
    out["input_features"], out["input_features_mask"] = _mels(randn, [20, 11], 20)
    first = [_span(VIDEO, 2) * 2, _span(IMAGE, 9), _span(AUDIO, 5), _span(IMAGE, 2)]
    return (first, [_span(IMAGE, 6), _span(AUDIO, 3)]), out


def _phi4(randn: Randn) -> Media:  # crops: the global view, then the tiles
    features, mask = _mels(randn, [40, 19], 40)
    patch_mask = torch.ones(3, 3, 4, 4)
    patch_mask[0, 2, :, 2:] = 0  # with no padded patch at all, sdpa makes this vision tower causal (upstream bug)
    return ([[AUDIO] * 5, [IMAGE] * 15, [IMAGE] * 13], [[IMAGE] * 13, [AUDIO] * 3]), {
        "image_pixel_values": pad_sequence([randn(crops, 3, 16, 16) for crops in (3, 2, 2)], batch_first=True),
        "image_sizes": torch.tensor([[16, 32], [16, 16], [16, 16]]),
        "image_attention_mask": patch_mask,
        "audio_input_features": features,
        "audio_embed_sizes": torch.tensor([5, 3]),
        "audio_attention_mask": mask,
    }


def _nemotron_omni(randn: Randn, video: bool = False) -> Media:
    """Videos use the image placeholder, so one batch cannot hold both. All videos have one shape."""
    out = dict(zip(("input_features", "input_features_mask"), _mels(randn, [36, 19], 37), strict=True))
    if video:
        out["pixel_values_videos"] = randn(3, 2, 6, 8, 16)
        a = b = c = _span(IMAGE, 2) * 2
    else:
        out |= {"pixel_values": randn(68, 3 * PATCH**2), "image_grid_hw": torch.tensor([[4, 6], [4, 2], [6, 6]])}
        a, b, c = (_span(IMAGE, n) for n in (6, 2, 9))
    return ([_span(AUDIO, 5), a, b], [c, _span(AUDIO, 3)]), out


# Configs.


def _text(model_type: str | None = None, **fields: Any) -> Config:
    return (
        dict(vocab_size=VOCAB, hidden_size=HIDDEN, intermediate_size=96, num_hidden_layers=2, use_cache=False)
        | dict(num_attention_heads=4, num_key_value_heads=2, pad_token_id=PAD, bos_token_id=1, eos_token_id=2)
        | ({"model_type": model_type} if model_type else {})
        | fields
    )


def _vision(model_type: str | None = None, **fields: Any) -> Config:
    base = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, patch_size=PATCH)
    return base | ({"model_type": model_type} if model_type else {}) | fields


def _mrope(*section: int, **fields: Any) -> Config:
    return dict(rope_type="default", rope_theta=100.0, mrope_section=list(section), **fields)


def _family(model_class: str, tags: str, config: Config, media: Any = None, towers: str = "", **rest: Any) -> Family:
    return Family(model_class, config, frozenset(tags.split()), media, tuple(towers.split()), **rest)


# fmt: off
_LOCAL = dict(head_dim=16, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
_MOE = dict(num_experts_per_tok=2, moe_intermediate_size=32)
_MLA = _MOE | dict(
    num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=12,
    n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1)
_HYBRID = dict(num_hidden_layers=3, layer_types=["linear_attention", "full_attention", "linear_attention"])
_MAMBA = dict(mamba_n_heads=8, mamba_n_groups=2, mamba_d_state=8, mamba_chunk_size=8)
_GDN = _HYBRID | dict(
    head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=8)
_NEMOTRON = _text(
    **_MOE, num_hidden_layers=4, layers_block_type=["linear_attention", "moe", "full_attention", "mlp"], head_dim=16,
    mamba_num_heads=8, mamba_head_dim=16, n_groups=2, ssm_state_size=8, chunk_size=8, n_routed_experts=4,
    moe_shared_expert_intermediate_size=32)
# A limit of 48 splits the ranks at length 61 with both contiguous and zigzag shards.
_LONGROPE = dict(max_position_embeddings=4096, original_max_position_embeddings=48, rope_parameters=dict(
    rope_type="longrope", rope_theta=10000.0, original_max_position_embeddings=48, short_factor=[1.0] * 8,
    long_factor=[2.0 + i for i in range(8)]))
_MISTRAL4_ROPE = dict(
    rope_type="yarn", rope_theta=10000.0, factor=256.0, original_max_position_embeddings=16, mscale=1.0,
    mscale_all_dim=1.0, beta_fast=32.0, beta_slow=1.0, llama_4_scaling_beta=0.5)
_IDS = dict(image_token_id=IMAGE, video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=END)
_QWEN_VIT = dict(hidden_size=32, intermediate_size=48, depth=2, num_heads=2, patch_size=PATCH, out_hidden_size=HIDDEN)
_QWEN2_VIT = _QWEN_VIT | dict(window_size=16, fullatt_block_indexes=[1])
_QWEN3_VIT = _QWEN_VIT | dict(num_position_embeddings=16)
_WHISPER = dict(num_mel_bins=MELS, d_model=32, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=48)
_NEMOTRON_OMNI = dict(
    text_config=_NEMOTRON, image_token_id=IMAGE, video_token_id=VIDEO, audio_token_id=AUDIO, vision_hidden_size=32,
    projector_hidden_size=48,
    vision_config=_vision("radio", image_size=16, max_img_size=32, num_registers=1, video_temporal_patch_size=2),
    audio_config=dict(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, num_mel_bins=MELS,
        subsampling_conv_channels=8, projection_hidden_size=48, projection_bias=False, dropout=0.0, layerdrop=0.0,
        activation_dropout=0.0, attention_dropout=0.0))
_NEMOTRON_TOWERS = "vision_model multi_modal_projector audio_tower embed_audio"
_LLAVA_TOWERS = "vision_tower multi_modal_projector"

FAMILIES: dict[str, Family] = {
    "llama": _family("LlamaForCausalLM", "", _text()),
    "qwen3": _family("Qwen3ForCausalLM", "", _text(head_dim=16)),
    "qwen3_moe": _family("Qwen3MoeForCausalLM", "moe", _text(**_MOE, num_experts=4)),
    "mistral": _family("MistralForCausalLM", "window", _text(sliding_window=WINDOW)),
    "gemma2": _family("Gemma2ForCausalLM", "window softcap no_sdpa", _text(
        **_LOCAL, query_pre_attn_scalar=8, attn_logit_softcapping=2.0, final_logit_softcapping=3.0)),
    "gpt_oss": _family("GptOssForCausalLM", "window sinks moe no_sdpa", _text(
        **_LOCAL, num_local_experts=4, num_experts_per_tok=2)),
    "deepseek_v3": _family("DeepseekV3ForCausalLM", "mla moe", _text(**_MLA)),
    "gpt2": _family("GPT2LMHeadModel", "learned_positions", dict(
        vocab_size=VOCAB, n_embd=HIDDEN, n_layer=2, n_head=4, n_positions=4096, resid_pdrop=0.0, embd_pdrop=0.0,
        attn_pdrop=0.0, use_cache=False, pad_token_id=PAD, bos_token_id=1, eos_token_id=2)),
    "phi3": _family("Phi3ForCausalLM", "longrope", _text(**_LONGROPE)),
    "llama4_text": _family("Llama4ForCausalLM", "chunked temperature moe", _text(
        head_dim=16, intermediate_size_mlp=96, num_local_experts=4, no_rope_layers=[1, 0], moe_layers=[1],
        attention_chunk_size=WINDOW, floor_scale=8, attn_scale=0.5)),
    "nemotron_h": _family("NemotronHForCausalLM", "mamba2 moe", _NEMOTRON),
    "granitemoehybrid": _family("GraniteMoeHybridForCausalLM", "mamba2 moe logit_scale", _text(
        **_HYBRID, **_MAMBA, num_local_experts=4, shared_intermediate_size=32, position_embedding_type="rope",
        attention_multiplier=0.3, embedding_multiplier=2.0, residual_multiplier=0.7, logits_scaling=2.0)),
    "falcon_h1": _family("FalconH1ForCausalLM", "mamba2 logit_scale", _text(
        **_MAMBA, mamba_d_ssm=128, mamba_rms_norm=True, mamba_norm_before_gate=False, lm_head_multiplier=0.5,
        ssm_multipliers=[0.9, 1.1, 0.8, 1.2, 0.7], key_multiplier=1.2)),
    "bamba": _family("BambaForCausalLM", "mamba2", _text(**_MAMBA, num_hidden_layers=3, attn_layer_indices=[1])),
    "qwen3_next": _family("Qwen3NextForCausalLM", "gdn moe", _text(
        **_GDN, **_MOE, num_experts=4, shared_expert_intermediate_size=32)),
    "lfm2": _family("Lfm2ForCausalLM", "shortconv", _text(
        num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"], block_auto_adjust_ff_dim=False)),
    "mistral4": _family("Mistral4ForCausalLM", "mla moe temperature", _text(
        **_MLA, max_position_embeddings=4096, rope_parameters=_MISTRAL4_ROPE)),
    "llava": _family("LlavaForConditionalGeneration", "image", dict(
        text_config=_text("llama"), vision_config=_vision("clip_vision_model", image_size=12),
        image_token_index=IMAGE, image_seq_length=9), _llava, _LLAVA_TOWERS),
    "llava_onevision": _family("LlavaOnevisionForConditionalGeneration", "image video", dict(
        text_config=_text("qwen2"), vision_config=_vision("siglip_vision_model", image_size=8, vision_use_head=False),
        image_token_index=IMAGE, video_token_index=VIDEO, image_grid_pinpoints=[[8, 8], [8, 16], [16, 8]]),
        _llava_onevision, _LLAVA_TOWERS),
    "smolvlm": _family("SmolVLMForConditionalGeneration", "image", dict(
        text_config=_text("llama"), vision_config=_vision(image_size=16), image_token_id=IMAGE, pad_token_id=PAD,
        use_cache=False), _smolvlm, "vision_model connector"),
    "qwen2_5_vl": _family("Qwen2_5_VLForConditionalGeneration", "image video mrope", dict(
        text_config=_text(rope_parameters=_mrope(2, 3, 3)), vision_config=_QWEN2_VIT, **_IDS),
        _qwen2_5_vl, "visual", type_ids_key="mm_token_type_ids"),
    "qwen3_vl": _family("Qwen3VLForConditionalGeneration", "image video mrope deepstack", dict(
        text_config=_text(num_hidden_layers=3, head_dim=16, rope_parameters=_mrope(4, 2, 2, mrope_interleaved=True)),
        vision_config=_QWEN3_VIT | dict(deepstack_visual_indexes=[0, 1]), **_IDS),
        _qwen3_vl, "visual", type_ids_key="mm_token_type_ids"),
    "qwen3_vl_moe": _family("Qwen3VLMoeForConditionalGeneration", "image video mrope deepstack moe", dict(
        text_config=_text(**_MOE, num_experts=4, head_dim=16, rope_parameters=_mrope(4, 2, 2, mrope_interleaved=True)),
        vision_config=_QWEN3_VIT | dict(deepstack_visual_indexes=[0]), **_IDS),
        _qwen3_vl, "visual", type_ids_key="mm_token_type_ids"),
    "qwen3_5": _family("Qwen3_5ForConditionalGeneration", "image mrope gdn", dict(
        text_config=_text(**_GDN, rope_parameters=_mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5)),
        vision_config=_QWEN3_VIT, **_IDS), _qwen3_5, "visual", type_ids_key="mm_token_type_ids"),
    "gemma3": _family("Gemma3ForConditionalGeneration", "image window bidirectional", dict(
        text_config=_text(**_LOCAL, query_pre_attn_scalar=16),
        vision_config=_vision("siglip_vision_model", image_size=24, vision_use_head=False), mm_tokens_per_image=9,
        image_token_index=IMAGE, boi_token_index=START, eoi_token_index=END),
        _gemma3, _LLAVA_TOWERS, type_ids_key="token_type_ids"),
    "gemma4": _family(
        "Gemma4ForConditionalGeneration", "image video audio window bidirectional softcap per_layer_inputs kv_sharing",
        dict(
            text_config=_text(
                num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, num_kv_shared_layers=2,
                head_dim=16, global_head_dim=32, sliding_window=WINDOW, use_bidirectional_attention="vision",
                vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=8, final_logit_softcapping=3.0),
            vision_config=_vision(
                num_key_value_heads=2, head_dim=16, pooling_kernel_size=2, position_embedding_size=8),
            audio_config=dict(
                hidden_size=32, num_hidden_layers=2, num_attention_heads=2, subsampling_conv_channels=[MELS, 8],
                output_proj_dims=32, attention_chunk_size=4, attention_context_left=5),
            image_token_id=IMAGE, video_token_id=VIDEO, audio_token_id=AUDIO, boi_token_id=START, eoi_token_id=END,
            boa_token_id=AUDIO_START, eoa_token_index=AUDIO_END),
        _gemma4, "vision_tower embed_vision audio_tower embed_audio", type_ids_key="mm_token_type_ids",
        eager_only=("audio_config",)),
    "mistral3": _family("Mistral3ForConditionalGeneration", "image", dict(
        text_config=_text("mistral", sliding_window=None), vision_config=_vision("pixtral", image_size=24),
        image_token_index=IMAGE), _mistral3, _LLAVA_TOWERS),
    "internvl": _family("InternVLForConditionalGeneration", "image", dict(
        text_config=_text("qwen2"), vision_config=_vision(image_size=16), image_token_id=IMAGE, image_seq_length=4),
        _internvl, _LLAVA_TOWERS),
    "phi4_multimodal": _family("Phi4MultimodalForCausalLM", "image audio longrope", _text(
        **_LONGROPE, vision_config=_vision(image_size=16, crop_size=16, image_token_id=IMAGE),
        audio_config=dict(
            hidden_size=32, intermediate_size=48, num_blocks=2, num_attention_heads=2, input_size=MELS,
            ext_pw_out_channel=32, depthwise_separable_out_channel=32, nemo_conv_channels=8, bias_max_distance=8,
            audio_token_id=AUDIO)), _phi4, "image_embed audio_embed"),
    "nemotron_h_omni": _family(
        "NemotronH_Omni_Reasoning_V3", "image audio mamba2 moe batchnorm", _NEMOTRON_OMNI, _nemotron_omni,
        _NEMOTRON_TOWERS),
    "nemotron_h_omni_video": _family(
        "NemotronH_Omni_Reasoning_V3", "video audio mamba2 moe batchnorm", _NEMOTRON_OMNI,
        partial(_nemotron_omni, video=True), _NEMOTRON_TOWERS),
    "kimi_k25": _family("Kimi_K25ForConditionalGeneration", "image video mla moe", dict(
        text_config=_text("deepseek_v3", **_MLA), vision_config=_vision(pos_emb_height=4, pos_emb_width=4),
        projection_hidden_size=32, **_IDS), _kimi_k25, "vision_tower mm_projector"),
    "qwen2_audio": _family("Qwen2AudioForConditionalGeneration", "audio own_loss", dict(
        text_config=_text("qwen2"), audio_config=_WHISPER | dict(max_source_positions=16), audio_token_index=AUDIO),
        _qwen2_audio, "audio_tower multi_modal_projector"),
    "qwen2_5_omni_thinker": _family("Qwen2_5OmniThinkerForConditionalGeneration", "image video audio mrope", dict(
        text_config=_text(rope_parameters=_mrope(2, 3, 3)), vision_config=_QWEN2_VIT,
        audio_config=_WHISPER | dict(max_source_positions=16, n_window=8, output_dim=HIDDEN),
        image_token_index=IMAGE, video_token_index=VIDEO, audio_token_index=AUDIO, vision_start_token_id=START,
        audio_start_token_id=AUDIO_START, audio_end_token_id=AUDIO_END, user_token_id=1, position_id_per_seconds=4),
        _qwen2_5_omni, "visual audio_tower"),
}
# fmt: on
