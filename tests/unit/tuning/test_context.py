"""Extending a config's context."""

import copy

import pytest
import torch
import transformers
from zoo import FAMILIES

from hf_cp_trainer.options.model import LoadOptions
from hf_cp_trainer.tuning.context import Extension, extension_for, limit_of, past_the_limit

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
LLAMA31 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


def llama(limit=64, **rope):
    return transformers.LlamaConfig(**SMALL, max_position_embeddings=limit, rope_parameters={"rope_theta": 1e4} | rope)


def extended(config, length, scaling=None, theta=None):
    before = copy.deepcopy(config.to_dict())
    extension = extension_for(config, LoadOptions(scaling, theta), length)
    assert config.to_dict() == before
    return extension.applied_to(config) if extension else config


@pytest.mark.parametrize(
    ("config", "length", "scaling", "limit", "rope"),
    [
        (llama(), 129, "yarn", 192, {"rope_type": "yarn", "factor": 3, ORIGINAL: 64}),
        (llama(), 128, "linear", 128, {"rope_type": "linear", "factor": 2}),
        (llama(), 500, "llama3", 512, LLAMA31 | {ORIGINAL: 64}),
        (llama(), 100, "none", 100, {"rope_type": "default"}),
        (llama(), 64, "yarn", 64, {"rope_type": "default"}),
        (llama(), 10, '{"type": "yarn", "factor": 4}', 256, {"rope_type": "yarn", "factor": 4, ORIGINAL: 64}),
        # A model that is scaled already is scaled further.
        (llama(1024, **LLAMA31, **{ORIGINAL: 64}), 2000, "llama3", 2048, LLAMA31 | {"factor": 16, ORIGINAL: 64}),
        (llama(128, rope_type="linear", factor=2.0), 200, "linear", 256, {"rope_type": "linear", "factor": 4}),
        (llama(rope_type="yarn", factor=4.0), 300, "yarn", 512, {"rope_type": "yarn", "factor": 8, ORIGINAL: 64}),
        # The limit is a parameter of dynamic RoPE.
        (llama(rope_type="dynamic", factor=2.0), 100, "none", 64, {"rope_type": "dynamic", "factor": 2}),
    ],
)
def test_the_factor_and_the_limit(config, length, scaling, limit, rope, tmp_path):
    longer = extended(config, length, scaling)
    longer.save_pretrained(tmp_path)
    saved = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (saved.max_position_embeddings, saved.rope_parameters) == (limit, {"rope_theta": 1e4} | rope)
    assert extended(saved, length, scaling).to_dict() == saved.to_dict()


def test_theta_lifts_the_limit():
    longer = extended(llama(), 100, theta=5e5)
    assert (limit_of(longer), longer.rope_parameters) == (100, {"rope_type": "default", "rope_theta": 5e5})


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "qwen3_5", "deepseek_v3", "llava"])
def test_only_the_decoders_far_seeing_layers_are_scaled(name):
    config = FAMILIES[name].build().config
    longer = extended(config, 4 * limit_of(config), "yarn")
    before, after = (x.get_text_config().rope_parameters for x in (config, longer))
    if "sliding_attention" in before:
        assert after["sliding_attention"] == before["sliding_attention"]
        before, after = before["full_attention"], after["full_attention"]
    assert after == before | {"rope_type": "yarn", "factor": 4, ORIGINAL: limit_of(config)}
    assert getattr(longer, "vision_config", None) == getattr(config, "vision_config", None)
    model = type(FAMILIES[name].build())(longer)
    assert model(torch.arange(3, 20)[None]).logits.isfinite().all()


@pytest.mark.parametrize(
    ("config", "scaling", "said"),
    [
        (llama(), "ntk", "Give yarn, linear, llama3, none"),
        (llama(), '{"rope_type": "yarn", "factr": 2}', "`factr`"),
        (llama(), '{"rope_type": "yarn", "factor": "2"}', "Give a number"),
        (llama(), '{"rope_type": "spiral", "factor": 2}', "does not take"),
        (llama(1024, **LLAMA31, **{ORIGINAL: 64}), "yarn", "Give `--rope_scaling llama3`"),
        (transformers.GPT2Config(n_layer=1), "yarn", "no RoPE"),
        (transformers.GPT2Config(n_layer=1), "none", "cannot be extended"),
    ],
)
def test_refusals(config, scaling, said):
    with pytest.raises(ValueError, match=said):
        extended(config, 5000, scaling)


def test_the_remedy_suits_the_model():
    assert past_the_limit(llama(), 64) is None
    assert "`--rope_scaling yarn`" in past_the_limit(llama(), 65)
    assert "cannot be extended" in past_the_limit(transformers.GPT2Config(n_layer=1), 1025)
    without_rope = FAMILIES["nemotron_h"].build().config
    assert past_the_limit(without_rope, 10**7).endswith("`--rope_scaling none` goes past it.")
    assert limit_of(extended(without_rope, 10**7, "none")) == 10**7


def test_an_adapters_file_has_a_version(tmp_path):
    extension = extension_for(llama(), LoadOptions("yarn"), 100)
    extension.write(tmp_path)
    (file,) = tmp_path.iterdir()
    assert Extension.read(file) == extension
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="later release"):
        Extension.read(file)
