"""The fused forms of norms, RoPE, convolutions, MLPs, LoRA and experts, which on a GPU are compiled."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from harness import (
    FUSED,
    Recorder,
    assert_same_step,
    check,
    logs,
    make_trainer,
    on,
    on_ranks,
    pack,
    plain_step,
    repeat,
    text,
    thresholds,
    train_step,
    with_lora,
)
from scenarios import CHECKPOINTING
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.layers.fast import gated_mlp
from hf_cp_trainer.layers.fast import lora as fast_lora
from hf_cp_trainer.media import rotary

# The kinds of layer that have a fused form in each family
KINDS = {
    "qwen3_5": {"norms", "RoPE", "MLPs", "convolutions"},
    "nemotron_h": {"norms", "convolutions", "experts"},
    "gpt_oss": {"norms", "RoPE", "experts"},
    "qwen3_moe": {"norms", "RoPE", "experts"},
    "gemma3": {"norms", "RoPE", "MLPs"},
}


def check_fused(name, lora, **options):
    """Compare a step with one process's. Return the kinds of layer for which it names a kernel."""

    def build(attention):
        model = FAMILIES[name].build(attention)
        return with_lora(model) if lora else model

    packed, documents = pack([5, 30, 26])
    recorder = Recorder()
    trainer = make_trainer(
        build(None), [packed], args=CHECKPOINTING["transformers"], options=FUSED | options, callbacks=[recorder]
    )
    trainer.train()
    assert_same_step((logs(trainer)[0]["loss"], recorder.gradients[0]), plain_step(build("eager"), documents))
    return {part.split(":")[0] for part in trainer.sharded_model.findings.kernels.split("; ")}


@pytest.mark.parametrize(
    ("name", "lora"), [("qwen3_5", False), ("nemotron_h", True), ("gpt_oss", False), repeat("qwen3_moe", True)]
)
@on_ranks(2)
def test_fused_forms_that_save_only_their_inputs(name, lora):
    torch.compiler.set_stance("force_eager")
    assert check_fused(name, lora, mlp_chunk_tokens=12) >= KINDS[name]


@on_ranks(2)
def test_one_option_turns_all_fused_forms_off():
    torch.compile = None
    assert check_fused("qwen3_moe", lora=True, fused_kernels=False) == {"attention"}


@pytest.mark.full
@pytest.mark.parametrize("name", KINDS)
@on_ranks(2)
def test_each_compiles_as_one_graph(name):
    torch.compile = partial(torch.compile, backend="aot_eager")
    assert check_fused(name, lora=False) >= KINDS[name]
    counters = torch._dynamo.utils.counters
    assert counters["frames"]["ok"] == counters["frames"]["total"] > 0, counters
    assert not counters["graph_break"], counters


@pytest.mark.parametrize("name", ["qwen3_moe", *map(repeat, ["qwen3_5", "nemotron_h", "gpt_oss", "gemma3"])])
@on_ranks(2)
def test_nothing_compiles_after_the_first_step(name):
    torch.compile = partial(torch.compile, backend="eager")
    batches = [pack([40, 90, 31])[0], text(300), pack([150, 2, 9, 77])[0], text(133)]
    if "convolutions" not in KINDS[name]:  # which compile once more for several sequences
        batches.append(text(101, rows=3))
    counters = torch._dynamo.utils.counters
    frames = []  # compiled so far, after each step
    count = on(step_end=lambda *_: frames.append(counters["frames"]["total"]))
    args = CHECKPOINTING["transformers"] | {"gradient_accumulation_steps": 1, "max_steps": len(batches)}
    make_trainer(FAMILIES[name].build(), batches, args=args, options=FUSED, callbacks=[count]).train()
    assert frames[0] > 0 and frames == frames[:1] * len(batches), frames


@pytest.mark.parametrize("name", ["qwen3_moe", repeat("gemma3"), repeat("qwen3_5")])
@on_ranks(2)
def test_fused_forms_on_several_sequences(name):
    torch.compiler.set_stance("force_eager")
    check(name, [text(61, rows=3)], options=FUSED)


@on_ranks(1)
def test_lora_in_fp32_under_autocast_takes_one_pass():
    def build():
        return with_lora(FAMILIES["llama"].build().bfloat16())

    with mock.patch.object(fast_lora, "_sum_of_products", wraps=fast_lora._sum_of_products) as fused_product:
        _, gradients = train_step(build(), [text(61)], args={"bf16": True})
    _, expected = train_step(build(), [text(61)], args={"bf16": True}, kind=transformers.Trainer)
    assert fused_product.called
    assert {grad.dtype for grad in gradients.values()} == {torch.float32}
    # Both round to bf16, in an order that depends on the CPU. So each is compared with fp32, and not with the other.
    _, exact = plain_step(build().float(), [text(61)])
    ours, stock = (
        max((x[name] - exact[name]).norm() / exact[name].norm() for name in exact) for x in (gradients, expected)
    )
    assert ours <= 1.5 * stock


def record_down_projections():
    """Return a list that gets the number of tokens in each down projection that a fused MLP computes itself."""
    torch.compiler.set_stance("force_eager")
    token_counts = []

    def linear(x, weight):
        token_counts.append(len(x))
        return torch.nn.functional.linear(x, weight)

    gated_mlp.F = SimpleNamespace(linear=linear)
    return token_counts


@pytest.mark.parametrize("kind", ["transformers", repeat("offload"), repeat(None)])
@on_ranks(2)
def test_gated_mlps_skip_their_down_projection_in_a_recomputation_and_obey_hooks(kind):
    def build(attention):
        model = FAMILIES["llama"].build(attention, num_hidden_layers=4)
        for layer, name in zip(model.model.layers, ("down_proj", "act_fn"), strict=False):
            getattr(layer.mlp, name).register_forward_hook(lambda _, __, out: 2 * out)
        model.model.layers[2].mlp.gate_proj.requires_grad_(False)
        return model

    projections = record_down_projections()
    check(build, [text(61)], args=CHECKPOINTING.get(kind, {}), options=FUSED)
    assert projections == [32, 32]  # once for each of the two layers without a hook


@pytest.mark.parametrize(("keep", "chunk", "runs"), [(None, 99, 1), repeat(False, 99, 2), repeat(None, 16, 2)])
@on_ranks(2)
def test_an_mlps_output_that_a_norm_saves_is_kept_if_memory_is_free(keep, chunk, runs):
    projections = record_down_projections()
    options = FUSED | {"keep_attention": keep, "mlp_chunk_tokens": chunk}
    check("gemma2", [text(61)], args=CHECKPOINTING["transformers"], options=options)
    assert projections == [min(chunk, 32)] * runs * FAMILIES["gemma2"].build().config.num_hidden_layers


@pytest.mark.parametrize(("name", "lora"), [("gemma4", False), ("llama", True)])
@on_ranks(2)
def test_a_selective_checkpoint_that_keeps_the_products(name, lora):
    def build(attention):
        model = FAMILIES[name].build(attention)
        return with_lora(model) if lora else model

    torch.compiler.set_stance("force_eager")
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.bmm.default])
    options = {"context_fn": contexts, "use_reentrant": False}
    args = {"activation_checkpointing": True, "activation_checkpointing_kwargs": options}
    check(build, [text(61)], args=args, options=FUSED)


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "transformers"), repeat("llama", None), repeat("qwen3_moe", None)]
)
@on_ranks(2)
def test_checkpoints_that_the_model_makes_inside_its_layers(name, kind):
    def checkpointed(module):
        return partial(checkpoint, module.__call__, use_reentrant=False)

    def forward(self, hidden, **kwargs):
        hidden = hidden + checkpointed(self.self_attn)(hidden_states=self.input_layernorm(hidden), **kwargs)[0]
        return hidden + checkpointed(self.mlp)(checkpointed(self.post_attention_layernorm)(hidden))

    torch.compiler.set_stance("force_eager")
    type(FAMILIES[name].build().model.layers[0]).forward = forward
    check(name, [text(61)], args=CHECKPOINTING.get(kind, {}), options=FUSED)


@on_ranks(2)
def test_a_second_backward_after_a_recomputation_that_stopped_before_a_kept_output():
    def build(attention):
        model = FAMILIES["gemma2"].build(attention)
        for layer in model.model.layers:
            layer.post_feedforward_layernorm = torch.nn.Identity()
        return model

    class TwoBackwardPasses(ContextParallelTrainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            self.accelerator.backward(0 * loss, retain_graph=True)
            return loss

    torch.compiler.set_stance("force_eager")
    check(build, [text(61)], args=CHECKPOINTING["transformers"], kind=TwoBackwardPasses, options=FUSED)


@on_ranks(2)
def test_a_towers_fused_rotary_embedding():
    torch.compiler.set_stance("force_eager")
    with mock.patch.object(rotary, "run_fused", wraps=rotary.run_fused) as run_fused:
        check("qwen3_vl", [FAMILIES["qwen3_vl"].batch(0, 61)], args=CHECKPOINTING["transformers"], options=FUSED)
    assert run_fused.called


@on_ranks(2)
def test_a_hook_on_a_layer_that_fused_lora_would_skip_still_runs():
    def build(attention):
        model = with_lora(FAMILIES["llama"].build(attention, attention_bias=True))
        model.get_decoder().layers[0].mlp.up_proj.base_layer.register_forward_hook(lambda _, __, out: 2 * out)
        return model

    check(build, [text(61)])


@pytest.mark.parametrize("kind", ["transformers", repeat(None)])
@on_ranks(2)
def test_lora_with_any_of_its_parts_frozen_or_trainable(kind):
    def build(attention):
        model = with_lora(FAMILIES["llama"].build(attention, attention_bias=True))
        first = model.get_decoder().layers[0].self_attn
        first.q_proj.lora_A.requires_grad_(False)
        first.k_proj.lora_B.requires_grad_(False)
        first.v_proj.base_layer.bias.requires_grad_(True)
        first.o_proj.base_layer.weight.requires_grad_(True)
        return model

    check(build, [text(61)], args=CHECKPOINTING.get(kind, {}))


@on_ranks(2)
def test_lora_on_stacked_experts_that_run_in_chunks():
    def build(attention):
        stacked = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        return with_lora(FAMILIES["qwen3_moe"].build(attention), target_modules=[], target_parameters=stacked)

    for args in ({}, CHECKPOINTING["transformers"]):
        check(build, [text(61)], args=args, options={"mlp_chunk_tokens": 12})


@pytest.mark.parametrize(("name", "cp"), [("gpt_oss", 2), ("llama", 3)])
@on_ranks()
def test_stages_of_heads_that_take_turns(name, cp):
    packed, documents = pack([5, 30, 26])
    check(name, [packed], documents, options=thresholds(exchanged_query_values=1))
