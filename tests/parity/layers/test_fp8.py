"""FP8 on real ranks, against torchao's own layers on one process. The CPU emulates the products.

A difference in the last bit can move a value to FP8's next number, which is 6% to 12% away. So a step is compared
closely where all else runs in fp32, and by its distance from fp32 where all else runs in bf16.
"""

import os
from contextlib import suppress
from unittest import mock

import datasets
import pytest
import trl
from accelerate import ParallelismConfig
from accelerate.utils import AORecipeKwargs
from commands import command, run_commands, weights_in, write_chats, write_model
from harness import (
    Job,
    Recorder,
    arguments,
    assert_same_step,
    gradients,
    logs,
    make_trainer,
    on_ranks,
    pack,
    plain_step,
    repeat,
    text,
    thresholds,
    train_step,
    with_lora,
    world_size,
)
from scenarios import CHECKPOINTING, make_engine, shard_weights
from splits import in_bf16, split
from tiny import tokenizer, turn
from torchao.float8 import Float8LinearConfig
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelAccelerator, ContextParallelConfig
from hf_cp_trainer.layers.fp8.recipe import Fp8Recipe
from hf_cp_trainer.model.tolerances import FP8_NOISE_FACTOR
from hf_cp_trainer.verification.fp8 import fp8_layers, with_torchao
from hf_cp_trainer.verification.reference import relative_errors

NARROW = thresholds(fp8_features=16)
LLAMA = FAMILIES["llama"]


def in_torchao(model):
    return with_torchao(model, fp8_layers(model))


def check_closely(build, batch_of=lambda seed: (text(37, seed), None), **options):
    """Compare a step in which all but the FP8 products is in fp32. Return the names of the kernels that ran.

    Even fp32's last bit moves a value in some batches. A fault would show in all three.
    """
    for seed in range(2):
        with suppress(AssertionError):
            return check_batch(build, *batch_of(seed), options)
    return check_batch(build, *batch_of(2), options)


def check_batch(build, batch, apart, options):
    engine = make_engine(fsdp=True, fp8=Fp8Recipe(16), config=ContextParallelConfig(**options))
    model = build(None)
    model.activation_checkpointing_enable()
    shard_weights(engine, model, head_is_called=False)
    with engine.step(model):
        (loss := model(**batch).loss).backward()
    # The ranks' gradients flow multiplied by their number. Unless that is a power of two, it changes how they round.
    reference, ranks = in_torchao(build("eager")), world_size()
    reference.lm_head.register_full_backward_pre_hook(lambda _, grads: (grads[0] * ranks,))
    expected_loss, multiplied = plain_step(reference, apart or [batch])
    expected = {name: x / ranks for name, x in multiplied.items()}
    assert_same_step((loss.item(), gradients(model)), (expected_loss, expected))
    return engine.prepare(model).findings.kernels


@on_ranks(2)
def test_a_step_equals_torchaos_on_one_process():
    assert "MLPs: fused FP8" in check_closely(LLAMA.build)
    assert "linear layers: FP8" in check_closely(lambda attention: with_lora(LLAMA.build(attention)))


@pytest.mark.full
@on_ranks(3)
def test_packs_chunks_biases_frozen_layers_and_unfused_layers():
    def with_biases(attention):
        return LLAMA.build(attention, attention_bias=True, mlp_bias=True)

    def partly_frozen(attention):
        model = LLAMA.build(attention)
        first, second = model.model.layers
        for module in (first.mlp, first.self_attn.q_proj, second.mlp.up_proj):
            module.requires_grad_(False)
        return model

    check_closely(LLAMA.build, mlp_chunk_tokens=8)
    check_closely(with_biases)
    check_closely(partly_frozen)
    assert "fused FP8" not in check_closely(LLAMA.build, fused_kernels=False)
    check_closely(LLAMA.build, lambda seed: pack([5, 20, 12 + seed]))


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma3", "llava", "deepseek_v3", "nemotron_h", "qwen3_moe", "qwen3_5"])
@on_ranks(2)
def test_other_families(name):
    check_closely(FAMILIES[name].build, lambda seed: (FAMILIES[name].batch(seed, 61), None))


def assert_within_noise(got, build, batches):
    """The gradients are about as far from fp32 as torchao's are: no farther, and not as near as bf16's."""
    _, exact = plain_step(build("eager"), batches)
    _, theirs = plain_step(in_torchao(build("eager")).bfloat16(), list(map(in_bf16, batches)))
    error, noise = (max(relative_errors(x, exact).values()) for x in (got, theirs))
    assert noise / 2 < error <= FP8_NOISE_FACTOR * noise


@pytest.mark.parametrize("bf16", [False, repeat(True)])
@on_ranks(2)
def test_the_launchers_setting_trains_evaluates_and_saves_an_ordinary_model(bf16):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp8"
    recorder, batch = Recorder(), text(21)
    trainer = make_trainer(LLAMA.build(), [batch], options=NARROW, args={"bf16": bf16}, callbacks=[recorder])
    first_loss = trainer.evaluate([0])["eval_loss"]
    trainer.train()
    assert first_loss == pytest.approx(logs(trainer)[0]["loss"], rel=1e-5)
    assert_within_noise(recorder.gradients[0], LLAMA.build, [batch])
    trainer.save_model("saved")
    assert all("forward" not in vars(layer) for layer in trainer.model.model.layers.modules())
    if trainer.args.should_save:
        assert weights_in("saved").keys() == LLAMA.build().state_dict().keys()


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("llama", {"tp": 2}),
        ("llama", {"tp": 2, "sp": True, "activation_checkpointing": True}),
        ("qwen3_moe", {"cp": 2, "ep": 2}),
        ("llama", {"cp": 2, "torch_compile": True, "torch_compile_backend": "aot_eager"}),
        *(("gemma3", {"cp": 2} | way) for way in CHECKPOINTING.values()),
    ],
)
@on_ranks(2)
def test_split_weights_compilation_and_checkpointing(name, job):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp8"
    family = FAMILIES[name]
    batches = [family.batch(0, 61)]
    _, got = train_step(family.build(), batches, **split(**job, options=NARROW))
    assert_within_noise(got, family.build, batches)


@pytest.mark.full
@on_ranks(1)
def test_one_process_runs_under_autocast_and_generates_without_fp8():
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp8"
    recorder, batch = Recorder(), text(21)
    trainer = make_trainer(LLAMA.build(), [batch], options=NARROW, callbacks=[recorder])
    trainer.train()
    assert_within_noise(recorder.gradients[0], LLAMA.build, [batch])

    def first_logits():
        options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
        return trainer.model.generate(batch["input_ids"], **options).logits[0]

    outside = first_logits()
    with trainer.accelerator.engine.step(trainer.model, training=False):
        assert first_logits().equal(outside)


@pytest.mark.full
@on_ranks(2)
def test_an_accelerator_takes_the_row_wise_recipe_and_its_filter():
    seen = []

    def only_mlps(module, name):
        seen.append(name)
        return ".mlp." in name

    accelerator = ContextParallelAccelerator(
        mixed_precision="fp8",
        kwargs_handlers=[AORecipeKwargs(Float8LinearConfig.from_recipe_name("rowwise"), only_mlps)],
        parallelism_config=ParallelismConfig(cp_size=2),
        cp_config=ContextParallelConfig(**NARROW),
    )
    model = accelerator.prepare(LLAMA.build())
    with accelerator.context_parallel():
        accelerator.backward(model(**text(21)).loss)
    kernels = accelerator.sharded_model.findings.kernels
    assert "fused FP8" in kernels and "linear layers" not in kernels
    assert "model.layers.0.self_attn.q_proj" in seen and accelerator.mixed_precision == "fp8"


@on_ranks(2)
def test_what_cannot_run_is_refused_on_every_rank():
    def refused(message, **arguments):
        with pytest.raises(ValueError, match=message):
            ContextParallelAccelerator(parallelism_config=ParallelismConfig(cp_size=2), **arguments)

    refused("row-wise", mixed_precision="fp8", kwargs_handlers=[AORecipeKwargs()])
    refused("Set `mixed_precision='fp8'`", mixed_precision="bf16", kwargs_handlers=[AORecipeKwargs()])
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp8"
    with mock.patch.dict(os.environ, ACCELERATE_FP8_BACKEND="te"):
        refused("Transformer Engine")
    with mock.patch("hf_cp_trainer.integrations.accelerate.fp8.is_torchao_available", return_value=False):
        refused("needs torchao")
    with pytest.raises(ValueError, match="Leave `fp16` out"):
        make_trainer(LLAMA.build(), [text(21)], args={"fp16": True})
    with pytest.raises(ValueError, match="No layer of LlamaForCausalLM would"):
        train_step(LLAMA.build(), [text(21)])


@pytest.mark.full
@on_ranks(1)
def test_the_command():
    write_chats(2)
    write_model("llama")
    line = "train model rows.jsonl --use_cpu --max_steps 1 --eval_rows 0 --fp8"
    assert "No layer" in command(line, status=2).err
    assert "`--fp16`" in command(f"{line} --fp16", status=2).err
    assert "unquantized" in command(f"{line} --lora --load_in_4bit", status=2).err
    assert "Add `--gpu`" in command("verify model --fp8", status=2).err


@pytest.mark.full
def test_the_command_trains_in_fp8_and_records_that(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats(2)
    write_model("llama", hidden_size=512, intermediate_size=512, num_hidden_layers=1)
    (printed,) = run_commands("train model rows.jsonl --use_cpu --max_steps 1 --eval_rows 0 --cp 2 --fp8")
    assert "in bf16, with linear layers in FP8" in printed.out and "fused FP8" in printed.out
    assert "fp8: true" in (tmp_path / "outputs/run.yaml").read_text()
    assert weights_in("outputs").keys() == weights_in("model").keys()


@pytest.mark.full
@pytest.mark.parametrize("precompute", [False, True])
@on_ranks(2)
def test_a_reference_model_rounds_as_the_policy_does(precompute):
    """Or DPO would begin with margins that are not zero. TRL's default of `bf16=True` leaves FP8 on."""
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp8"
    row = {"prompt": turn("user", 0, 5), "chosen": turn("assistant", 1, 9), "rejected": turn("assistant", 3, 4)}
    trainer = Job(ours=True).kind(trl.DPOTrainer)(
        LLAMA.build(),
        LLAMA.build(),
        args=arguments(kind=trl.DPOConfig, bf16=True, precompute_ref_log_probs=precompute),
        train_dataset=datasets.Dataset.from_list([row]),
        processing_class=tokenizer(),
        cp_config=ContextParallelConfig(**NARROW),
    )
    trainer.train()
    assert "FP8" in trainer.sharded_model.findings.kernels
    assert logs(trainer)[0]["rewards/chosen"] == pytest.approx(0, abs=1e-5)
