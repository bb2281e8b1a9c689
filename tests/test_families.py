"""Each family's loss and gradients equal one process's."""

import pytest
import torch
from harness import check, on_ranks, pack, with_lora
from zoo import FAMILIES

TOKEN_KEYS = ("input_ids", "labels", "token_type_ids", "mm_token_type_ids")
SCENARIOS = ("padded", "packed", "left", "accumulate", "lora")


def flatten(batch):
    real = batch["attention_mask"].bool()
    row = {key: x[real][None] if key in TOKEN_KEYS else x for key, x in batch.items()}
    row["position_ids"] = (row.pop("attention_mask").cumsum(1) - 1)[real][None]
    by_row = ("pixel_values", "pixel_attention_mask") if "pixel_attention_mask" in row else ()
    return row | {key: row[key].flatten(0, 1)[None] for key in by_row}


def check_scenario(name, scenario, dp=1, **kwargs):
    family = FAMILIES[name]
    batches = [
        family.batch(seed, 61 + 9 * seed, scenario != "left") for seed in range(dp * (1 + (scenario == "accumulate")))
    ]
    build, apart = family.build, None
    if scenario in ("accumulate", "lora"):
        kwargs["args"] = {"activation_checkpointing": True} | kwargs.get("args", {})
    if scenario == "lora":
        build = lambda attention: with_lora(family.build(attention))  # noqa: E731
    elif scenario == "left":
        batches = [{key: torch.stack([x[0], x[1].roll(11)]) for key, x in family.batch(0, 61, False).items()}] * dp
    elif scenario == "packed" and family.media:
        batches, apart = [flatten(batch) for batch in batches], batches
    elif scenario == "packed":
        row, apart = pack([2, 7, 23, 1, 55])
        batches = [row] * dp
    check(build, batches, apart, dp=dp, **kwargs)


# Each family runs two scenarios by default, and every scenario meets every kind of layer.
@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        pytest.param(name, scenario, marks=() if j in (1, (0, 2, 3, 4)[i % 4]) else pytest.mark.full)
        for i, name in enumerate(FAMILIES)
        for j, scenario in enumerate(SCENARIOS)
    ],
)
@on_ranks(2)
def test_two_ranks(name, scenario):
    check_scenario(name, scenario)


@pytest.mark.parametrize(("cp", "dp"), [(1, 1), (3, 1), (2, 2), pytest.param(4, 1, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("qwen3_5", "llama") else pytest.mark.full) for name in FAMILIES]
)
@on_ranks()
def test_other_sizes(name, cp, dp):
    check_scenario(name, "accumulate", dp)
    check_scenario(name, "packed", dp)
