"""Each family's loss and gradients equal one process's."""

import pytest
from harness import on_ranks, repeat
from scenarios import check_scenario
from zoo import FAMILIES

# The default run has these cases, and `-m full` has the others.
QUICK = {
    "padded": "llama qwen3 qwen3_vl_moe llama4_text llava mistral3",
    "packed": "llama qwen3_moe gemma2 deepseek_v3 phi3 nemotron_h falcon_h1 qwen3_next mistral4 llava_onevision "
    "qwen2_5_vl qwen3_5 gemma4 internvl nemotron_h_omni kimi_k25 qwen2_5_omni_thinker",
    "left": "qwen3_moe mistral granitemoehybrid smolvlm phi4_multimodal",
    "accumulate": "gpt_oss bamba qwen3_vl nemotron_h_omni_video",
    "lora": "deepseek_v3 gpt2 lfm2 gemma3 qwen2_audio",
}


def test_the_default_run_has_every_family():
    assert {name for names in QUICK.values() for name in names.split()} == set(FAMILIES)


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        (name, scenario) if name in quick.split() else repeat(name, scenario)
        for name in FAMILIES
        for scenario, quick in QUICK.items()
    ],
)
@on_ranks(2)
def test_two_ranks(name, scenario):
    check_scenario(name, scenario)


@pytest.mark.parametrize(("cp", "dp"), [(1, 1), (3, 1), (2, 2), repeat(4, 1)])
@pytest.mark.parametrize("name", [name if name == "qwen3_5" else repeat(name) for name in FAMILIES])
@on_ranks()
def test_other_sizes(name, cp, dp):
    check_scenario(name, "accumulate", dp)
    check_scenario(name, "packed", dp)
