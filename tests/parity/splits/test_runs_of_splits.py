"""Whole runs with split weights: resuming into other meshes, and models that were sharded as they loaded."""

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from harness import (
    assert_same_step,
    assert_same_tensors,
    gradients,
    make_trainer,
    on_ranks,
    plain_step,
    repeat,
    run,
    text,
    train_step,
    weights,
    with_lora,
)
from splits import BF16_JOBS, check_bf16, split
from transformers.distributed import DistributedConfig
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelAccelerator, ContextParallelConfig

# With the default `eps`, Adam would turn rounding errors in a gradient of nearly zero into full updates.
# At ten times this rate, rounding alone moves Nemotron-Omni's second gradient by 5e-4, on one process too.
ADAM = {
    "learning_rate": 1e-3,
    "optim": "adamw_torch_fused",
    "adam_epsilon": 1e-3,
    "max_grad_norm": 0.5,
    "max_steps": 3,
    "save_steps": 1,
}


def train(folder, name, sizes, state_dict="FULL_STATE_DICT", resume=None):
    """Train for three steps of two batches, save the model, and return the gradients' norms."""
    family = FAMILIES[name]
    job = split(**sizes, **ADAM, output_dir=str(folder), save_strategy="steps")
    job["args"]["gradient_accumulation_steps"] = 2 // job["dp"]
    if sizes:
        job["args"] |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state_dict}}
    trainer = make_trainer(family.build(), [family.batch(seed, 61) for seed in range(6)], **job)
    if resume is None:
        trainer.evaluate([0, 1])  # so the optimizer is built on sharded weights
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    return [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log]


def saved_weights(name, folder):
    return weights(getattr(transformers, FAMILIES[name].model_class).from_pretrained(folder))


EP, WIDE_EP = (2, {"cp": 2, "ep": 2}), (4, {"cp": 2, "ep": 4})
TP, SP = (4, {"cp": 2, "tp": 2}), (4, {"cp": 2, "tp": 2, "sp": True})
ALONE = (1, {})


@pytest.mark.parametrize(
    ("name", "state_dict", "jobs"),
    [
        ("qwen3_moe", "SHARDED_STATE_DICT", [(4, {"cp": 2, "tp": 2, "ep": 2, "sp": True}), (2, {"ep": 2}), ALONE]),
        repeat("qwen3_moe", "FULL_STATE_DICT", [EP, (4, {"tp": 2, "ep": 2}), WIDE_EP]),
        repeat("nemotron_h_omni", "SHARDED_STATE_DICT", [EP, (2, {"cp": 2}), EP]),
        repeat("gpt_oss", "SHARDED_STATE_DICT", [WIDE_EP, EP, ALONE]),
        repeat("qwen3_vl_moe", "FULL_STATE_DICT", [ALONE, WIDE_EP, EP]),
        repeat("llama", "FULL_STATE_DICT", [TP, SP, ALONE]),
        repeat("llava", "SHARDED_STATE_DICT", [SP, (2, {"cp": 2}), TP]),
    ],
)
def test_a_run_that_changes_its_mesh_at_each_step_equals_a_straight_one(tmp_path, name, state_dict, jobs):
    (norms,) = run(1, train, tmp_path / "straight", name, {})
    checkpoint = None
    for step, (ranks, sizes) in enumerate(jobs, 1):
        folder = tmp_path / f"job-{step}"
        assert run(ranks, train, folder, name, sizes, state_dict, checkpoint)[0] == pytest.approx(norms, rel=2e-4)
        torch.testing.assert_close(
            saved_weights(name, folder), saved_weights(name, tmp_path / "straight"), rtol=2e-4, atol=2e-5
        )
        checkpoint = str(folder / f"checkpoint-{step}")


@on_ranks(2)
def test_the_foreach_kernels_that_gpus_get_by_default_span_meshes():
    def train_with(foreach):
        model, batch = FAMILIES["qwen3_moe"].build(), text(61)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, foreach=foreach)
        make_trainer(model, [batch], optimizers=(optimizer, None), **split(tp=2, ep=2)).train()
        return weights(model)

    assert_same_tensors(train_with(foreach=True), train_with(foreach=False))


def check_model_sharded_at_load(folder, name, sizes, dp, lora):
    family = FAMILIES[name]
    model_class = getattr(transformers, family.model_class)
    model = model_class.from_pretrained(folder, distributed_config=DistributedConfig(**sizes))
    plain = family.build("eager")
    if lora:
        model = with_lora(model)
        plain = with_lora(plain)
        plain.load_state_dict(weights(model))
    batches = [family.batch(seed, 61, media=seed != 1) for seed in range(2 * dp)]
    args = {
        "parallelism_config": ParallelismConfig(cp_size=min(2, sizes["fsdp_size"])),
        "activation_checkpointing": True,
        "save_strategy": "steps",
        "output_dir": str(folder / "run"),
    }
    assert_same_step(train_step(model, batches, dp=dp, args=args), plain_step(plain, batches))


@pytest.mark.parametrize(
    ("name", "sizes", "dp", "lora"),
    [
        ("qwen3_moe", {"ep_size": 2, "fsdp_size": 2}, 1, False),
        ("qwen3", {"tp_size": 2, "fsdp_size": 1}, 1, False),
        repeat("llama", {"tp_size": 2, "fsdp_size": 2}, 1, True),
        repeat("llava", {"fsdp_size": 4}, 2, False),
        repeat("qwen3_moe", {"ep_size": 4, "fsdp_size": 4}, 2, False),
        repeat("qwen3_moe", {"tp_size": 2, "ep_size": 2, "fsdp_size": 2}, 1, False),
        repeat("qwen3_vl", {"tp_size": 2, "fsdp_size": 2}, 1, False),
        repeat("phi3", {"tp_size": 2, "fsdp_size": 1}, 1, False),
    ],
)
def test_a_model_that_was_sharded_as_it_loaded(tmp_path, name, sizes, dp, lora):
    FAMILIES[name].build().save_pretrained(tmp_path)
    run(sizes["fsdp_size"] * sizes.get("tp_size", 1), check_model_sharded_at_load, tmp_path, name, sizes, dp, lora)
    assert (tmp_path / "run/checkpoint-1/optimizer.bin").exists()


def check_refused(folder, sizes, message):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**sizes))
    with pytest.raises(ValueError, match=message):
        make_trainer(model, [text(9)])


@pytest.mark.parametrize(
    ("sizes", "message"), [({"pp_size": 2}, "pipeline"), ({"tp_size": 2}, "multiple of `cp_size`")]
)
def test_meshes_that_cannot_work(tmp_path, sizes, message):
    FAMILIES["llama"].build().save_pretrained(tmp_path)
    run(2, check_refused, tmp_path, sizes, message)


@pytest.mark.parametrize(("ranks", "name", "sizes"), [repeat(*job) for job in BF16_JOBS])
def test_bf16(ranks, name, sizes):
    run(ranks, check_bf16, name, **sizes)


@pytest.mark.full
@on_ranks(4)
def test_a_loop_of_ones_own():
    family = FAMILIES["qwen3_moe"]
    batches = [text(33, seed) for seed in range(2)]
    accelerator = ContextParallelAccelerator(
        parallelism_config=ParallelismConfig(cp_size=2, tp_size=2),
        cp_config=ContextParallelConfig(ep_size=2),
        gradient_accumulation_steps=2,
    )
    model = accelerator.prepare(family.build())
    for batch in batches:
        with accelerator.accumulate(model), accelerator.context_parallel():
            accelerator.backward(model(**batch).loss)
    assert_same_tensors(gradients(model), plain_step(family.build("eager"), batches)[1])


@pytest.mark.full
@on_ranks(2)
def test_a_second_trainer_with_other_splits_and_an_edit_between():
    family = FAMILIES["qwen3_moe"]
    model = family.build()
    train_step(model, [text(33)], **split(tp=2, ep=2))
    with torch.no_grad():
        model.model.layers[0].mlp.experts.down_proj[3, :5] = 0
        model.model.layers[0].self_attn.q_proj.weight[7:40] *= 2
    plain = family.build("eager")
    plain.load_state_dict(weights(model))
    assert not plain.model.layers[0].mlp.experts.down_proj[3, :5].any()
    batches = [text(33, seed) for seed in range(2)]
    assert_same_step(train_step(model, batches, **split(ep=2)), plain_step(plain, batches))
