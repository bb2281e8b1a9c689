"""Training that can be tested only on a GPU. Two NCCL ranks share it, and must match `Trainer` on one process."""

import os

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl
from accelerate import ParallelismConfig
from harness import (
    Job,
    assert_same_tensors,
    examples_of,
    fit,
    logs,
    on,
    on_gpu,
    pad_examples,
    run,
    thresholds,
    weights,
    with_lora,
)
from tiny import turn
from trl.experimental.orpo import ORPOConfig, ORPOTrainer
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.loss.logits import evaluate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LLAMA = FAMILIES["llama"]


def assert_same_update(script, tolerance, **kwargs):
    """Assert that the script returns the same tensors on each of two ranks as on one stock process."""
    (want,) = run(1, script, Job(), **kwargs)
    for got in run(2, script, Job(ours=True), **kwargs):
        assert_same_tensors(got, want, tolerance)


def weight_update(trainer):
    """Train without gathering the logits, and return how each weight has changed."""
    before = weights(trainer.model)
    trainer.train()
    assert not evaluate._ANNOUNCED
    return {name: x - before[name] for name, x in weights(trainer.model).items()}


@on_gpu
def train_on_preferences(job, folder, way):
    if not job.ours:  # stock `Trainer` would need the network
        os.environ["USE_HUB_KERNELS"] = "NO"
    answers = [{"chosen": turn("assistant", -i, 9), "rejected": turn("assistant", 3 * i, 4 + i)} for i in range(4)]
    data = datasets.Dataset.from_list([{"prompt": turn("user", i, 5 + i)} | x for i, x in enumerate(answers)])
    kind = ORPOTrainer if way == "ORPO" else trl.DPOTrainer
    config = ORPOConfig if way == "ORPO" else trl.DPOConfig
    precompute = {"precompute_ref_log_probs": True} if way == "precompute" else {}
    args = job.arguments(kind=config, max_steps=2, **precompute)
    trainer = job.kind(kind)(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        args=args,
        train_dataset=data,
        processing_class=tiny.tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear") if precompute else None,
    )
    return weight_update(trainer)


@pytest.mark.parametrize("way", ["precompute", "reference from disk", "ORPO"])
def test_preference_trainers(tmp_path, way):
    LLAMA.build().save_pretrained(tmp_path)
    assert_same_update(train_on_preferences, 2e-3, folder=tmp_path, way=way)


@on_gpu
def train_with_grpo(job):
    args = job.arguments(4, kind=trl.GRPOConfig, num_generations=2, max_completion_length=6, parallelism_config=None)
    args.parallelism_config = ParallelismConfig(cp_size=2) if job.ours else None
    args.max_steps = 2
    data = datasets.Dataset.from_list([{"prompt": turn("user", i, 5 + i)} for i in range(4)])

    def reward(completion_ids, **_):
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    return weight_update(
        job.kind(trl.GRPOTrainer)(LLAMA.build(), reward, args, data, processing_class=tiny.tokenizer())
    )


def test_grpo():
    assert_same_update(train_with_grpo, 2e-3)


@on_gpu
def train_in_fp16(job):
    """Train on many tokens with one label and a large hidden state, whose summed gradient is beyond fp16's range."""
    model = LLAMA.build()
    rows = [{"input_ids": [7] * 6000, "labels": [9] * 6000}] * 2
    model.model.norm.weight.data *= 60
    model.lm_head.weight.data /= 60
    trainer = job.kind()(model, job.arguments(1, fp16=True), pad_examples, rows)
    trainer.accelerator.scaler._init_scale = 16.0
    return {"head": weight_update(trainer)["lm_head.weight"]}


def test_the_heads_gradient_does_not_overflow_in_fp16():
    assert_same_update(train_in_fp16, 2e-2)


@on_gpu
def train_with_cpu_offload(job):
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_offload": True}} if job.ours else {}
    trainer = job.kind()(
        LLAMA.build(), job.arguments(max_steps=2, max_grad_norm=0.5, **fsdp), pad_examples, examples_of(4)
    )
    update = weight_update(trainer)
    assert logs(trainer)[0]["grad_norm"] > 0.5
    assert (trainer.model.lm_head.weight.device.type == "cpu") == job.ours
    return update


def test_cpu_offload_with_clipping():
    assert_same_update(train_with_cpu_offload, 2e-3)


@on_gpu
def train_resume_and_merge(job, folder):
    model = LLAMA.build()
    average = torch.optim.swa_utils.AveragedModel(model).cuda()
    callback = on(step_end=lambda state, control, model: average.update_parameters(model))
    fit(job, model, callback, optim="adafactor", learning_rate=1e-3)
    trainer = fit(job, with_lora(model), output_dir=folder / str(job.ours), save_strategy="steps", save_steps=2)
    trainer.train(resume_from_checkpoint=str(folder / str(job.ours) / "checkpoint-2"))
    return weights(trainer.model.merge_and_unload()) | weights(average)


def test_averaging_adafactor_adding_lora_resuming_and_merging(tmp_path):
    assert_same_update(train_resume_and_merge, 2e-4, folder=tmp_path)


@on_gpu
def train_with_qlora(job, folder):
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_quant_storage=torch.bfloat16
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=bits, dtype=torch.bfloat16, device_map={"": 0}
    )
    model = with_lora(model, target_modules="all-linear")
    args = job.arguments(bf16=True, activation_checkpointing=True)
    update = weight_update(job.kind()(model, args, pad_examples, examples_of(2, lambda _: 600)))
    return {name: x for name, x in update.items() if "lora" in name}


def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    LLAMA.build().save_pretrained(tmp_path)
    assert_same_update(train_with_qlora, 5e-2, folder=tmp_path)


@on_gpu
def foreach_copy_keeps_nan_bits():
    bits = torch.full((8,), 0x7F81, dtype=torch.int16, device="cuda")
    target = torch.empty_like(bits).view(torch.bfloat16)
    torch._foreach_copy_([target], [bits.view(torch.bfloat16)])
    return target.view(torch.int16).equal(bits)


def test_foreach_copy_still_changes_the_bits_of_nan():
    """Once this test fails, the workaround in `gathered_bit_for_bit` can be deleted."""
    assert run(1, foreach_copy_keeps_nan_bits) == [False]


@on_gpu
def train_with_weights_gathered_in_place(job):
    """The layers are slow beside their gathers, so a gather that does not wait for its memory would spoil a result."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=256, hidden_size=256, intermediate_size=2048, num_hidden_layers=6)
    )
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda *_: torch.cuda._sleep(10**7))
    options = {"cp_config": ContextParallelConfig(**thresholds(in_place_gather_values=0))} if job.ours else {}
    args = job.arguments(max_steps=3, activation_checkpointing=True)
    return weight_update(job.kind()(model, args, pad_examples, examples_of(6), **options))


def test_weights_that_are_gathered_in_place():
    assert_same_update(train_with_weights_gathered_in_place, 2e-3)
