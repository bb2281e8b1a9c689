"""Jobs with tensor, sequence and expert parallelism."""

import random

from accelerate import ParallelismConfig
from harness import check, world_size
from scenarios import check_scenario
from trees import padded, two_levels, watching


def split(cp=1, tp=1, ep=1, sp=False, options=None, **args):
    """The arguments of `check` and `train_step` for these sizes. The remaining ranks are replicas."""
    dp = world_size() // (cp * tp)
    return {
        "dp": dp,
        "args": {"parallelism_config": ParallelismConfig(cp_size=cp, tp_size=tp, dp_shard_size=dp)} | args,
        "options": {"ep_size": ep, "sequence_parallel": sp} | (options or {}),
    }


def check_scenarios(name, scenarios, **sizes):
    """Check a family in each of `check_scenario`'s scenarios that the string names."""
    for scenario in scenarios.split():
        check_scenario(name, scenario, **split(**sizes))


def check_shared_prefixes(name, **sizes):
    batch = padded(two_levels(random.Random(0)))
    job = split(**sizes, activation_checkpointing=True)
    with watching() as (trees, _):
        check(name, [batch] * job["dp"], **job)
    assert trees
