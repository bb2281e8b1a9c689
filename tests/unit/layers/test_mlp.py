"""Finding a model's dense MLPs by their structure."""

import pytest
from harness import with_lora
from zoo import FAMILIES

from hf_cp_trainer.layers.mlp import dense_mlps
from hf_cp_trainer.model.parts import ModelParts


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2"])
def test_the_dense_mlps_are_found_and_no_experts(name, lora):
    model = FAMILIES[name].build()
    parts = ModelParts.of(with_lora(model) if lora else model)
    by_name = [x for x in parts.layers.modules() if type(x).__name__.endswith("MLP") and not hasattr(x, "experts")]
    assert list(dense_mlps(parts.layers, parts.width)) == by_name
