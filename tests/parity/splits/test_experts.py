"""Expert parallelism equals one process, gradient by gradient."""

import peft
import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from harness import FUSED, check, make_trainer, on_ranks, rank, repeat, run, text, train_step, with_lora
from splits import check_scenarios, check_shared_prefixes, routed, split
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.loss.logits.tensor import ShardedLogits
from hf_cp_trainer.verification.shrink import small_model

MOE = FAMILIES["qwen3_moe"]
CHECKPOINTED = {"activation_checkpointing": True}


@pytest.mark.parametrize(
    ("name", "scenarios"),
    [
        ("gpt_oss", "accumulate packed"),
        ("nemotron_h_omni", "accumulate"),
        repeat("qwen3_moe", "padded accumulate packed lora"),
        repeat("qwen3_vl_moe", "accumulate packed lora"),
        repeat("nemotron_h_omni", "packed lora"),
        repeat("deepseek_v3", "accumulate"),
        repeat("qwen3_next", "packed"),
    ],
)
@on_ranks(2)
def test_two_ranks(name, scenarios):
    check_scenarios(name, scenarios, cp=2, ep=2)


@pytest.mark.parametrize("name", [repeat(name) for name in ["qwen3_moe", "nemotron_h_omni", "gpt_oss", "qwen3_vl_moe"]])
@on_ranks(4)
def test_a_group_that_spans_two_replicas(name):
    check_scenarios(name, "accumulate packed", cp=2, ep=4)


@on_ranks(4)
def test_replicas_with_other_lengths_and_media_and_fsdp_within_the_experts():
    """A replica with few tokens runs as many chunks as the others."""
    family = FAMILIES["qwen3_vl_moe"]
    batches = [family.batch(seed, 51 + 40 * (seed % 2), media=seed == 1) for seed in range(4)]
    check("qwen3_vl_moe", batches, **split(cp=2, ep=2, **CHECKPOINTED))
    check("qwen3_vl_moe", batches, **split(cp=2, ep=4, options={"mlp_chunk_tokens": 32}, **CHECKPOINTED))


@pytest.mark.full
@on_ranks(8)
def test_hybrid_sharding():
    mesh = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2, cp_size=2)
    check("qwen3_moe", [text(33, seed) for seed in range(8)], **split(cp=2, ep=2, parallelism_config=mesh))


def with_lora_on_experts(attention):
    return with_lora(MOE.build(attention), target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])


@on_ranks(2)
def test_lora_on_experts_and_shared_prefixes():
    batches = [MOE.batch(seed, 61) for seed in range(2)]
    check(with_lora_on_experts, batches, **split(ep=2))
    check(with_lora_on_experts, batches, **split(cp=2, ep=2, options={"mlp_chunk_tokens": 24}, **CHECKPOINTED))
    check_shared_prefixes("qwen3_moe", cp=2, ep=2)


@pytest.mark.parametrize("options", [{}, repeat(FUSED)])
@on_ranks(2)
def test_experts_stay_fused_and_logits_sharded_under_any_loss(options):
    class OwnLoss(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(input_ids=inputs["input_ids"]).logits
            assert isinstance(logits, ShardedLogits)
            assert "grouped products" in self.sharded_model.findings.kernels
            return torch.nn.functional.cross_entropy(logits[0, :-1], inputs["labels"][0, 1:])

    check("qwen3_moe", [text(41)], kind=OwnLoss, **split(cp=2, ep=2, options=options))


@on_ranks(2)
def test_a_rank_whose_experts_get_no_token():
    first_two = routed(lambda scores: torch.arange(2).expand(len(scores), 2))
    for options in ({}, {"fused_kernels": False}):
        check(first_two, [text(41)], **split(cp=2, ep=2, options=options, **CHECKPOINTED))


@on_ranks(4)
def test_an_overloaded_rank_gets_its_rows_in_smaller_chunks():
    rows = []

    def build(attention):
        model = routed(lambda scores: torch.arange(2).expand(len(scores), 2), num_experts=8)(attention)
        if attention is None:
            activation = model.model.layers[0].mlp.experts.act_fn
            activation.register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
        return model

    check(build, [text(160)], **split(cp=4, ep=4, **CHECKPOINTED))
    assert max(rows) == 160 if rank() == 0 else max(rows) == 1  # twice the 80 that a rank sends, and not all 320


@on_ranks(2)
def test_a_recomputed_router_that_breaks_ties_otherwise():
    """All scores are equal, and the first rank's recomputation would choose the other rank's experts."""

    def choose(scores):
        is_recomputing = torch._C._current_graph_task_id() >= 0
        return (torch.arange(2) + 2 * (is_recomputing and rank() == 0)).expand(len(scores), 2)

    def build(attention):
        model = routed(choose)(attention)
        for layer in model.model.layers:
            layer.mlp.gate.weight.requires_grad_(False).zero_()
        return model

    check(build, [text(41)], **split(cp=2, ep=2, **CHECKPOINTED))


@on_ranks(2)
def test_the_model_stays_usable_after_training():
    model = with_lora_on_experts(None)
    train_step(model, [text(41)], **split(cp=2, ep=2))
    ids = text(9 + rank(), seed=rank())["input_ids"]
    with torch.no_grad():
        logits = model(ids).logits
    tokens = model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    merged = model.merge_and_unload()
    assert not isinstance(merged, peft.PeftModel)
    torch.testing.assert_close(merged(ids).logits, logits, rtol=1e-4, atol=1e-5)
    assert merged.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False).equal(tokens)


@on_ranks(2)
def test_experts_that_only_some_ranks_call():
    """ERNIE-VL calls its experts for images only if the shard has such tokens. Here the second rank's has none."""

    def build(attention=None):
        torch.manual_seed(0)
        return small_model(transformers.Ernie4_5_VLMoeConfig())

    batch = text(24) | {"moe_mm_token_type_ids": (torch.arange(24) < 4).int()[None]}
    check(build, [batch], **split(cp=2, **CHECKPOINTED))
    with pytest.raises(ValueError, match="several sets of them"):
        make_trainer(build(), [batch], **split(cp=2, ep=2))


def refused(name, message, sizes):
    with pytest.raises(ValueError, match=message):
        make_trainer(FAMILIES[name].build(), [text(9)], **split(**sizes))


@on_ranks(3)
def test_sizes_that_cannot_work():
    refused("qwen3_moe", "`ep_size` is 2, which does not divide the 3 rank", {"ep": 2})
    refused("qwen3_moe", "does not divide the 4 experts", {"ep": 3})
    refused("llama", "no stacked, unquantized experts", {"ep": 3})


def test_one_process_has_no_room_for_a_group():
    run(1, refused, "qwen3_moe", "start more ranks", {"ep": 2})
