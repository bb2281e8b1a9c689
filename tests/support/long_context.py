"""Tiny models whose layers do more along the row than dense attention, convolutions and known scans.

`topk` promises no order among ties, so an indexer with a ReLU has 16 heads: a score is zero only if all of theirs are.
"""

# ruff: noqa: C408 - the config tables read better as keywords
from dataclasses import replace

import torch
from zoo import _GDN, _MLA, _MOE, HIDDEN, IMAGE, PATCH, VOCAB, WINDOW, Family, _family, _mrope, _text


class HashRouted(Family):
    def build(self, *args, **kwargs):
        """Its initial table would send every token to expert 0."""
        model = super().build(*args, **kwargs)
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):
                table.copy_((torch.arange(VOCAB)[:, None] + torch.arange(table.shape[1])) % 4)
        return model


class CrossAttending(Family):
    """Its `media` is unset, because only its text can be packed."""

    def batch(self, seed, length, media=True):
        batch = Family.batch(replace(self, media=_tiled_images), seed, length, media)
        if media:  # a token sees the real tiles of the latest image
            latest = (batch["input_ids"] == IMAGE).cumsum(1) * batch["attention_mask"]
            sees = latest[..., None] == torch.arange(1, 3)
            batch["cross_attention_mask"] = sees[..., None] * batch["aspect_ratio_mask"][:, None]
        return batch


def _tiled_images(randn):  # (rows, images, tiles, ...)
    tiles = torch.tensor([[[1, 0], [1, 1]], [[1, 1], [1, 1]]])
    return ([[IMAGE], [IMAGE]], [[IMAGE], [IMAGE]]), {
        "pixel_values": randn(2, 2, 2, 3, 8, 8) * tiles[..., None, None, None],
        "aspect_ratio_ids": torch.tensor([[1, 2], [3, 2]]),
        "aspect_ratio_mask": tiles,
    }


# fmt: off
_INDEX = dict(index_n_heads=16, index_head_dim=16, index_topk=8)
SPARSE = {
    "deepseek_v32": _family("DeepseekV32ForCausalLM", "", _text(**_MLA, **_INDEX | dict(index_head_dim=24))),
    "glm_moe_dsa": _family("GlmMoeDsaForCausalLM", "", _text(
        **_MLA, **_INDEX, num_hidden_layers=3, indexer_types=["full", "shared", "full"])),
    "qwen4": _family("Qwen4ForCausalLM", "", _text(**_GDN | dict(
        num_hidden_layers=2, layer_types=["linear_attention", "indexed_attention"], hc_lowrank=8, indexer_n_heads=16,
        indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=9, indexer_compress_ratio=3,
        rope_parameters=_mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5)))),
    "deepseek_v4": HashRouted(**vars(_family("DeepseekV4ForCausalLM", "", _text(
        **_MOE, **_INDEX | dict(index_topk=3), intermediate_size=32, num_hidden_layers=3, num_key_value_heads=1,
        layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        compress_rates=dict(compressed_sparse_attention=3, heavily_compressed_attention=7), sliding_window=WINDOW,
        mlp_layer_types=["hash_moe", "moe", "moe"], n_routed_experts=4, head_dim=16, partial_rotary_factor=0.5,
        q_lora_rank=32, o_groups=2, o_lora_rank=16, hc_sinkhorn_iters=4)))),
    "minimax_m3": _family("MiniMaxM3VLForCausalLM", "", _text(
        layer_types=["full_attention", "indexed_attention"], head_dim=16, rotary_dim=8, index_n_heads=2,
        index_head_dim=16, index_block_size=5, index_topk_blocks=3, mlp_layer_types=["dense", "dense"],
        dense_intermediate_size=96)),
}
LONG_CONTEXT = SPARSE | {
    "inkling": _family("InklingForConditionalGeneration", "", dict(  # it makes the masks outside its decoder
        text_config=_text(
            **_MOE, layer_types=["hybrid_sliding", "hybrid"], head_dim=16, swa_head_dim=16, swa_num_attention_heads=4,
            swa_num_key_value_heads=2, sliding_window_size=WINDOW, rel_extent=19, log_scaling_n_floor=6,
            n_routed_experts=4, route_scale=1.0, intermediate_size=32),
        vision_config=dict(text_hidden_size=HIDDEN, patch_size=PATCH, num_hidden_layers=2),
        audio_config=dict(text_hidden_size=HIDDEN, n_mel_bins=4, mel_vocab_size=8))),
    "inkling2": _family("Inkling2ForCausalLM", "", _text(
        **_MOE, num_hidden_layers=3, layer_types=["hybrid_sliding", "hybrid", "hybrid_sliding"], head_dim=16,
        swa_head_dim=16, swa_num_attention_heads=4, swa_num_key_value_heads=2, sliding_window_size=WINDOW, d_rel=16,
        rel_extent=19, log_scaling_n_floor=6, log_scaling_alpha=0.5, n_routed_experts=4, route_scale=1.0,
        unpadded_vocab_size=VOCAB - 8, intermediate_size=32, n_layers_per_attn_res_block=2)),
    "zaya": _family("ZayaForCausalLM", "", _text(
        layer_types=["hybrid", "hybrid_sliding"], sliding_window=WINDOW, head_dim=16, num_experts=4,
        moe_intermediate_size=32, router_hidden_size=16)),
    "minimax": _family("MiniMaxForCausalLM", "", _text(
        layer_types=["linear_attention", "full_attention"], block_size=7, num_local_experts=4, intermediate_size=32)),
    "recurrent_gemma": _family("RecurrentGemmaForCausalLM", "", _text(
        num_hidden_layers=3, attention_window_size=WINDOW, num_key_value_heads=1)),
    "mllama": CrossAttending(**vars(_family("MllamaForConditionalGeneration", "", dict(
        text_config=_text(num_hidden_layers=3, cross_attention_layers=[1]), image_token_index=IMAGE,
        vision_config=dict(
            hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_global_layers=1, attention_heads=2,
            image_size=8, patch_size=PATCH, max_num_tiles=2, supported_aspect_ratios=[[1, 1], [1, 2], [2, 1]],
            intermediate_layers_indices=[0], vision_output_dim=HIDDEN))))),
}
# Its second indexer chooses from the first one's candidates, and its last layer shares that layer's choice and keys.
KOLIBRI = _family("Kolibri1_1ForCausalLM", "", _text(
    num_hidden_layers=4, layer_types=["indexed_attention", "sliding_attention", *["indexed_attention"] * 2],
    index_layers=[0, 2], kv_source_layers=[0, 1, 2, 2], head_dim=16, sliding_window=WINDOW, num_experts=4,
    num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32, mlp_only_intermediate_size=96,
    index_topk=8, index_pool_size=24, index_compression=4, index_num_heads=2, index_num_local_tokens=3,
    index_num_sink_tokens=2))
# fmt: on
