"""Verify every causal-LM and image-text-to-text model type of transformers, and write docs/models.md.

It takes about 30 minutes on 2 cores, and needs `scipy` and `timm` for some towers. Given model types as arguments, it
checks only those, and the others keep their results in outputs/sweep.
"""

import copy
import gc
import importlib
import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from hf_cp_trainer.verification.from_config import verify_config
from hf_cp_trainer.verification.ranks import RankError, run_ranks

ROOT = Path(__file__).parents[1]
TYPES = sorted(
    {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)
_EXPERTS = {"num_experts_per_tok": 2}
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_GLM = {"text_config": {"num_attention_heads": 32, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}}}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [24, 20, 20]}}}
_INDEXER = {
    "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}  # fmt: skip
_TWO_INDEXERS_IN_A_ROW = ["linear_attention"] * 3 + ["indexed_attention"] * 2
_PICTURE_TOKENS = {"<image>": 300, "<|extra_200|>": 301, "IMGIMGAZ": 302, "<|visual token 000000|>": 303}
COMPLETIONS: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model", "image_size": 224, "patch_size": 14}},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": _PICTURE_TOKENS},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": _EXPERTS | {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1},
    "emu3": {"vocabulary_map": _PICTURE_TOKENS},
    "glm46v": _GLM,
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glm5_next": {"text_config": {"num_hidden_layers": 5, "layer_types": _TWO_INDEXERS_IN_A_ROW}},
    "glmga": _GLM,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4},
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": _ROPE | {"mrope_section": [16] * 4}}},
    "idefics3": {"vision_config": {"image_size": 256}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"vision_config": {"vision_output_dim": 4096}},
    "minicpm_ocr": {"image_token_id": 300},
    "minicpmv4_6": {"image_token_id": 300},
    "minicpmv4_7": {"image_token_id": 300, "image_start_id": 301, "image_end_id": 302, "slice_start_id": 303},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h_omni": {"image_token_id": 18},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 151652},
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "reformer": {"is_decoder": True},
    "smolvlm": {"vision_config": {"image_size": 256}},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "xmod": {"default_language": "en_XX"},
}
# Kinds of layer that a default config leaves off. A text config that has the first field gets the others.
OPTIONAL_LAYERS: dict[str, Callable[[int], dict[str, Any]]] = {
    "use_sliding_window": lambda _: {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 1},
    "num_kv_shared_layers": lambda depth: {"num_kv_shared_layers": depth // 2},
    "enable_moe_block": lambda _: {
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64,
    },
    "use_shared_attention_adapter": lambda _: {"use_shared_attention_adapter": True},
    "log_scaling_n_floor": lambda _: {"log_scaling_n_floor": 8192},
    "ple_layer_ids": lambda _: {"ple_layer_ids": [2], "eos_token_id": 2},
    "index_block_size": lambda depth: {"layer_types": ["full_attention", *["indexed_attention"] * (depth - 1)]},
    "indexer_types": lambda depth: {"indexer_types": ["full"] * 4 + ["shared"] * (depth - 4)},
}  # fmt: skip
NOTES = {
    "deepseek_v4": "Every rank gathers the narrow projection that a compressor pools, and pools the full sequence.",
    "kolibri1_1": "Its keys and values are rounded to 4 bits. Without that, the tests find it exact. Pad on the left.",
    "mllama": "Examples that have images must be padded, not packed.",
    "recurrent_gemma": "Its scan is transformers' Python loop over the tokens, which is slow on long sequences.",
}
INTRODUCTION = """\
# Models

`python tools/sweep_models.py` writes this page. It runs `hf-cp-trainer verify` on the default config of each of the
{total} model types in the causal-LM and image-text-to-text mappings of transformers {version}: a small random model
with every kind of layer, in fp32, on two CPU ranks, with activation checkpointing, once padded and once packed. Where
a default config is incomplete or contradicts itself, the script completes it. It also turns on the kinds
of layer that a default leaves off, such as windows, sparse attention, n-grams and shared keys.

**{exact} are exact, {refused} are refused, {unchecked} could not be checked, and {wrong} are silently wrong.**

A checkpoint can turn on features that the default config lacks, so [verify yours](commands.md) before a long run.
"""


def default_config(model_type: str) -> transformers.PreTrainedConfig:
    """The default config, with what it leaves for a checkpoint to fill in or to turn on."""
    kind, fields = transformers.CONFIG_MAPPING[model_type], copy.deepcopy(COMPLETIONS.get(model_type, {}))
    config = kind(**copy.deepcopy(fields))
    text = config.get_text_config()
    if more := [turn_on(text.num_hidden_layers) for name, turn_on in OPTIONAL_LAYERS.items() if name in vars(text)]:
        given = fields if text is config else fields.setdefault("text_config", text.to_dict())
        given |= {"layer_types": None} if "use_sliding_window" in vars(text) and "layer_types" in vars(text) else {}
        given |= {key: value for each in more for key, value in each.items()}
        config = kind(**fields)
    for name in {"vision_config", "audio_config"} & config.sub_configs.keys():  # optional towers
        if getattr(config, name, None) is None and config.sub_configs[name] is not transformers.AutoConfig:
            setattr(config, name, config.sub_configs[name]())
    return config


def check(model_type: str) -> dict[str, Any]:
    config = default_config(model_type)
    reports, media = verify_config(config, packed=(False, True), timeout=180)
    padded, packed = reports
    verdict = "wrong" if packed.verdict == "wrong" else padded.verdict
    worst = max(((error, name) for report in reports for name, error in report.errors.items()), default=None)
    return {
        "verdict": verdict,
        "reason": padded.reason,
        "packed": packed.reason,
        "media": media,
        "shared": padded.shared,
        "worst": worst,
    }


def first_sentence(reason: str) -> str:
    reason = reason.removeprefix("The unmodified model fails on one process. ").removeprefix(
        "The model could not be built. "
    )
    sentence = reason.split(". ")[0].rstrip(".").replace("|", "\\|")
    return sentence if len(sentence) < 240 else f"{sentence[:236]} ..."


def shared(result: dict[str, Any]) -> str:
    kinds = [kind for kind in result["media"] if kind in result["shared"]]
    return "yes" if kinds == result["media"] else ", ".join(kinds) or "no"


def page(results: dict[str, dict[str, Any]]) -> str:
    def named(verdict: str) -> dict[str, dict[str, Any]]:
        return {name: result for name, result in results.items() if result["verdict"] == verdict}

    def table(head: str, rows: dict[str, str]) -> str:
        return "\n".join(
            [
                f"| Model type | {head} |",
                "|---" * (2 + head.count("|")) + "|",
                *(f"| `{name}` | {x} |" for name, x in rows.items()),
            ]
        )

    def reasons(verdict: str) -> str:
        return table("Reason", {name: first_sentence(result["reason"]) for name, result in named(verdict).items()})

    counts, exact = Counter(result["verdict"] for result in results.values()), named("exact")
    listed = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    takes_images = {name for name in listed if transformers.CONFIG_MAPPING[name].sub_configs}
    with_media = {name: result for name, result in exact.items() if result["media"]}
    sharing = sum(shared(result) == "yes" for result in with_media.values())
    text_only = [name for name, result in exact.items() if not result["media"]]
    unpacked = {name: first_sentence(result["packed"]) for name, result in exact.items() if result["packed"]}
    totals = {"unchecked": counts["not checkable"]} | {key: counts[key] for key in ("exact", "refused", "wrong")}
    sections = [
        INTRODUCTION.format(total=len(results), version=transformers.__version__, **totals).rstrip(),
        "## Exact, checked with media",
        f"The ranks share the work of all the towers that were checked for {sharing} of these {len(with_media)}. Any "
        "other tower runs in full on every rank; see [Media](media.md#sharing-a-towers-work).",
        table("Media | Shared", {name: f"{', '.join(x['media'])} | {shared(x)}" for name, x in with_media.items()}),
        "## Exact, checked with text",
        ", ".join(f"`{name}`" for name in text_only if name not in takes_images),
        "These also take media, in a layout that `verify` cannot make from a config.",
        ", ".join(f"`{name}`" for name in text_only if name in takes_images),
        *(["## Exact, but not with packed sequences", table("Reason", unpacked)] if unpacked else []),
        "## Notes",
        table("Note", NOTES),
        "## Refused",
        "The trainer raises before the first update.",
        reasons("refused"),
        "## Not checkable",
        "The default config, once shrunk, does not give a model that trains on one plain process.",
        reasons("not checkable"),
        *(["## Silently wrong", reasons("wrong")] if counts["wrong"] else []),
    ]
    return "\n\n".join(sections) + "\n"


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    importlib.import_module("torch.distributed.tensor.experimental")  # once, and not in each fork
    gc.freeze()
    folder = ROOT / "outputs" / "sweep"
    folder.mkdir(parents=True, exist_ok=True)
    for model_type in sys.argv[1:] or TYPES:
        try:
            (result,) = run_ranks(1, partial(check, model_type), timeout=400)
        except RankError as error:
            result = {"verdict": "not checkable", "reason": error.summary}
        (folder / f"{model_type}.json").write_text(json.dumps(result))
        print(model_type, *result.values(), sep=" | ", flush=True)
    results = {name: json.loads(file.read_text()) for name in TYPES if (file := folder / f"{name}.json").exists()}
    if len(results) == len(TYPES):
        (ROOT / "docs" / "models.md").write_text(page(results))
    return any(result["verdict"] == "wrong" for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
