"""The trainer runs against the benchmark's simulated peers, which answer every collective with this rank's values."""

import os

import pytest
from accelerate import ParallelismConfig
from harness import make_trainer, on_ranks, pack
from lone_rank import LoneRank
from zoo import FAMILIES


@pytest.mark.parametrize("options", [{"ep_size": 4}, {"strategy": "ring"}])
@on_ranks(1)
def test_a_step(options):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    LoneRank.start(0, 4)
    args = {"parallelism_config": ParallelismConfig(cp_size=4)}
    trainer = make_trainer(FAMILIES["qwen3_moe"].build(), [pack([5, 40, 19])[0]], options=options, args=args)
    assert trainer.train().global_step == 1 and LoneRank.bytes_received > 0
