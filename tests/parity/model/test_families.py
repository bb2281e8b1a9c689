"""Each family's loss and gradients equal one process's."""

import pytest
from harness import on_ranks, repeat
from scenarios import check_scenario
from zoo import FAMILIES

SCENARIOS = ("padded", "packed", "left", "accumulate", "lora")


# By default each family runs one scenario, and every other family a packed row too.
@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        pytest.param(name, scenario, marks=() if j in (1, (0, 2, 3, 4)[i // 2 % 4])[i % 2 :] else pytest.mark.full)
        for i, name in enumerate(FAMILIES)
        for j, scenario in enumerate(SCENARIOS)
    ],
)
@on_ranks(2)
def test_two_ranks(name, scenario):
    check_scenario(name, scenario)


@pytest.mark.parametrize(("cp", "dp"), [(1, 1), (3, 1), (2, 2), repeat(4, 1)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qwen3_5" else pytest.mark.full) for name in FAMILIES]
)
@on_ranks()
def test_other_sizes(name, cp, dp):
    check_scenario(name, "accumulate", dp)
    check_scenario(name, "packed", dp)
