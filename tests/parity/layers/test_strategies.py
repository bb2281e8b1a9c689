"""The ring, its mix with all-to-all, and meshes with more axes."""

import os

import pytest
import torch
from accelerate import ParallelismConfig
from harness import check, make_trainer, on_ranks, pack, repeat, text
from scenarios import check_scenario
from zoo import FAMILIES

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.attention.transformer_engine import ThdLayout
from hf_cp_trainer.plan.boundaries import read_segments
from hf_cp_trainer.plan.shard_plan import ShardPlan


@pytest.mark.parametrize("movement", ["alltoall", "allgather"])
@pytest.mark.parametrize("cp", [3, repeat(2), repeat(4)])
@on_ranks()
def test_ring(cp, movement):
    os.environ["PARALLELISM_CONFIG_CP_COMM_STRATEGY"] = movement
    for name, scenario in (("llama", "left"), ("mistral", "packed"), ("gemma3", "padded"), ("gpt_oss", "accumulate")):
        check_scenario(name, scenario, options={"strategy": "ring"})


@pytest.mark.parametrize(("cp", "ranks_per_node", "group_sizes"), [(4, 2, (2, 2)), repeat(8, 8, (4, 2))])
@on_ranks()
def test_auto_adds_a_ring_across_nodes_or_past_the_head_count(cp, ranks_per_node, group_sizes):
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks_per_node)
    trainer = make_trainer(FAMILIES["llama"].build(), [text(9)])
    ulysses, ring = trainer.sharded_model.job.attention_groups(trainer.sharded_model.parts)
    assert (ulysses.size, ring.size) == group_sizes
    check_scenario("gpt_oss", "packed")
    check_scenario("gemma3", "accumulate")


@on_ranks(2)
def test_odd_head_counts():
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "hidden_size": 72}
    check(lambda attention: FAMILIES["llama"].build(attention, **heads), [text(61)])


@on_ranks(2)
def test_transformer_engine_must_be_installed_and_on_a_gpu():
    with pytest.raises(ValueError, match="Transformer Engine"):
        make_trainer(FAMILIES["llama"].build(), [text(9)], options={"strategy": "transformer_engine"})


@on_ranks(3)
def test_tokens_move_to_transformer_engines_layout_and_back():
    cp = Group.of(torch.distributed.group.WORLD, torch.device("cpu"))
    lengths = [1, 2, 7, 33]
    packed, _ = pack(lengths)
    plan = ShardPlan.of(cp, read_segments(packed, (1, sum(lengths))))
    thd = ThdLayout(plan)
    assert thd.cu_seqlens.tolist() == [0, 6, 12, 24, 60]

    tokens = torch.arange(1.0, sum(lengths) + 1)
    expected = []
    for document in tokens.split(lengths):
        chunks = torch.nn.functional.pad(document, (0, -len(document) % 6)).chunk(6)
        expected += [chunks[cp.rank], chunks[5 - cp.rank]]
    local = plan.layout.shard(tokens[None], fill=0).T
    assert thd.route(local)[:, 0].equal(torch.cat(expected))
    assert thd.route.adjoint(thd.route(local)).equal(local)


@pytest.mark.full
@on_ranks(8)
def test_hybrid_sharding():
    mesh = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2, cp_size=2)
    batches = [FAMILIES["qwen3_vl"].batch(seed, 61, media=seed % 4 == 1) for seed in range(8)]
    check("qwen3_vl", batches, dp=4, args={"parallelism_config": mesh})
