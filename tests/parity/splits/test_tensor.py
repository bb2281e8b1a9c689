"""Tensor parallelism equals one process, gradient by gradient, with and without sequence parallelism."""

import pytest
import torch
import transformers
from harness import FUSED, check, make_trainer, on_ranks, pack, rank, repeat, text, train_step, with_lora
from splits import check_scenarios, check_shared_prefixes, split
from zoo import FAMILIES

BOTH = pytest.mark.parametrize("sp", [False, True])


@pytest.mark.parametrize(
    ("name", "scenarios", "sp"),
    [
        ("llama", "accumulate packed", False),
        ("llava", "accumulate packed", True),
        repeat("llama", "padded accumulate packed left lora", True),
        repeat("llava", "padded accumulate packed lora", False),
        repeat("gemma3", "accumulate packed", True),
        repeat("qwen3_vl", "accumulate packed", True),
        repeat("qwen3_5", "accumulate packed", True),
        repeat("mistral", "accumulate packed", True),
        repeat("deepseek_v3", "accumulate", True),
        repeat("deepseek_v3", "accumulate", False),
    ],
)
@on_ranks(4)
def test_with_context_parallelism(name, scenarios, sp):
    check_scenarios(name, scenarios, cp=2, tp=2, sp=sp)


def with_biases(attention):
    model = FAMILIES["llama"].build(attention, attention_bias=True, mlp_bias=True)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1, generator=torch.Generator().manual_seed(len(name)))
    return model


@BOTH
@on_ranks(2)
def test_lora_biases_norms_of_heads_chunks_and_prefixes(sp):
    batches = [text(37, seed, rows=2) for seed in range(2)]
    job = split(tp=2, sp=sp, options={"mlp_chunk_tokens": 16}, activation_checkpointing=True)
    check(lambda attention: with_lora(with_biases(attention)), batches, **job)
    check(with_biases, batches, **job)
    check_shared_prefixes("qwen3", tp=2, sp=sp)


@on_ranks(2)
def test_a_hook_that_only_one_rank_has():
    def build(attention):
        model = FAMILIES["llama"].build(attention)
        if rank() == 0:
            model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
        return model

    check(build, [text(37)], **split(tp=2, options={"mlp_chunk_tokens": 16}))


@pytest.mark.full
@BOTH
@on_ranks(4)
def test_replicas_experts_rings_and_fused_forms(sp):
    check_scenarios("qwen3_moe", "accumulate packed", tp=2, ep=4, sp=sp)
    check_scenarios("qwen3_moe", "lora", cp=2, tp=2, ep=2, sp=sp)
    check_scenarios("qwen3", "accumulate", cp=2, tp=2, sp=sp, options={"strategy": "ring"})
    check_shared_prefixes("qwen3_5", cp=2, tp=2, sp=sp)
    row, documents = pack([9, 30, 2, 20])
    check("qwen3", [row], documents, **split(cp=2, tp=2, sp=sp, options=FUSED, activation_checkpointing=True))


@BOTH
@on_ranks(4)
def test_what_a_rank_holds(sp):
    model = FAMILIES["llama"].build()
    layer = model.model.layers[0]
    full = layer.mlp.up_proj.weight.shape
    seen = {}
    layer.input_layernorm.register_forward_hook(lambda _, args, out: seen.update(norm=out.shape[1]))
    layer.mlp.up_proj.register_forward_hook(lambda linear, args, out: seen.update(weight=linear.weight.shape))
    train_step(model, [text(57)], **split(cp=2, tp=2, sp=sp))
    assert seen == {"norm": 64 // 4 if sp else 60 // 2, "weight": (full[0] // 2, full[1])}
    assert layer.mlp.up_proj.weight.shape == full
    assert layer.mlp.up_proj.weight.to_local().numel() == full.numel() // 4


@on_ranks(4)
def test_sizes_that_cannot_work():
    for model, message, sizes in [
        (FAMILIES["llama"].build(), "does not divide the 2 key/value heads", {"tp": 4}),
        (FAMILIES["phi3"].build(), "splits no attention layer or MLP", {"tp": 4}),
        (with_lora(FAMILIES["llama"].build(), use_dora=True), "or LoRA on those", {"tp": 4}),
        (FAMILIES["llama"].build(), "Add `tp_size`", {"cp": 4, "sp": True}),
    ]:
        with pytest.raises(ValueError, match=message):
            make_trainer(model, [text(9)], **split(**sizes))


def with_a_norm_over_all_channels(attention=None):
    """As in Gemma 3n, which compares each channel of an MLP with the mean of all."""
    model = FAMILIES["llama"].build(attention)
    model.model.layers[1].mlp.act_fn = torch.nn.Softmax(-1)
    return model


def with_a_weight_for_each_head():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
    return transformers.CohereForCausalLM(transformers.CohereConfig(**sizes, vocab_size=256, use_qk_norm=True))


def with_a_whole_layer_that_reads_split_keys():
    """DoRA keeps the last layer whole. It would attend with all of its queries to half of the shared keys."""
    model = FAMILIES["gemma4"].build()
    return with_lora(model, use_dora=True, target_modules=["language_model.layers.3.self_attn.q_proj"])


@pytest.mark.parametrize(
    ("build", "message", "sp"),
    [
        (with_a_norm_over_all_channels, "`model.layers.1.mlp` mixes them", False),
        repeat(with_a_norm_over_all_channels, "`model.layers.1.mlp` mixes them", True),
        repeat(with_a_weight_for_each_head, "q_norm`. fails on a part of them", False),
        repeat(with_a_whole_layer_that_reads_split_keys, "needs all of its heads or channels", False),
    ],
)
@on_ranks(2)
def test_a_plan_that_splits_what_a_layer_needs_whole_is_refused(build, message, sp):
    with pytest.raises(ValueError, match=message):
        train_step(build(), [text(9)], **split(tp=2, sp=sp))


@pytest.mark.full
@on_ranks(2)
def test_a_layer_that_is_deleted_from_the_plan_stays_whole():
    def build(attention):
        model = with_a_norm_over_all_channels(attention)
        model.tp_plan = {name: style for name, style in model.tp_plan.items() if ".mlp." not in name}
        return model

    check(build, [text(9)], **split(tp=2, sp=True))
