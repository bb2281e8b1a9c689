"""Jobs with tensor, sequence and expert parallelism."""

import random

import torch
from accelerate import ParallelismConfig
from harness import check, plain_step, train_step, world_size
from scenarios import check_scenario
from trees import padded, two_levels, watching
from zoo import FAMILIES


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


def routed(choose, **sizes):
    """Return a builder of Qwen3-MoE models whose routers give `choose(scores)` to the experts."""

    def build(attention):
        model = FAMILIES["qwen3_moe"].build(attention, **sizes)
        for layer in model.model.layers:

            def forward(x, gate=layer.mlp.gate):
                logits = x @ gate.weight.T
                scores = logits.softmax(-1)
                chosen = choose(scores)
                return logits, scores.gather(-1, chosen), chosen

            layer.mlp.gate.forward = forward
        return model

    return build


def check_bf16(name, **sizes):
    """The gradients in bf16 are at most three times as far from fp32 as those of one process in bf16."""
    family = FAMILIES[name]
    batches = [family.batch(seed, 251) for seed in range(2)]
    _, exact = plain_step(family.build("eager"), batches)

    def error(gradients):
        return torch.stack([(gradients[key].float() - x).norm() for key, x in exact.items()]).norm()

    _, rounded = plain_step(family.build("eager").bfloat16(), [in_bf16(batch) for batch in batches])
    _, gradients = train_step(family.build(), batches, **split(**sizes, bf16=True, activation_checkpointing=True))
    assert error(gradients) <= 3 * error(rounded)


def in_bf16(batch):
    return {key: x.bfloat16() if x.is_floating_point() else x for key, x in batch.items()}


BF16_JOBS = [
    (2, "qwen3_moe", {"cp": 2, "ep": 2}),
    (4, "llama", {"cp": 2, "tp": 2}),
    (4, "llava", {"cp": 2, "tp": 2, "sp": True}),
]
