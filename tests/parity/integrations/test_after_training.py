"""The model after training, while FSDP2 holds its weights."""

import os

import pytest
import torch
import transformers
from harness import Job, both_ways, fit, on_ranks, outcome, rank, repeat, with_lora
from safetensors.torch import load_file
from zoo import FAMILIES

from hf_cp_trainer.distributed import attendance

LLAMA = FAMILIES["llama"]
PROMPT = torch.arange(3, 14)[None]
WRAPPERS = {"fsdp": True, "fsdp_config": {"version": 2, "activation_checkpointing": True}}


def trained(job, model, **args):
    return fit(job, model, max_steps=2, **(WRAPPERS if job.ours else {}) | args)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=PROMPT).logits


def saving(job, folder, name, lora):
    model = FAMILIES[name].build()
    folder = folder / str(job.ours)
    trainer = trained(job, with_lora(model) if lora else model)
    trainer.model.save_pretrained(folder / "direct")
    trainer.save_model(folder / "by_trainer")
    return [load_file(file) for file in sorted(folder.glob("*/*.safetensors"))]


@pytest.mark.parametrize(("name", "lora"), [("qwen2_5_vl", False), repeat("qwen3_moe", False), ("llama", True)])
def test_weights_are_saved_under_trainers_names(tmp_path, name, lora):
    assert len(both_ways(saving, folder=tmp_path, name=name, lora=lora)) == 2


def merging(job, folder):
    merged = trained(job, with_lora(LLAMA.build(tie_word_embeddings=True))).model.merge_and_unload()
    assert type(merged) is transformers.LlamaForCausalLM and merged.lm_head.weight is merged.model.embed_tokens.weight
    merged.save_pretrained(folder / str(job.ours))
    before = logits(merged), merged.generate(PROMPT, max_new_tokens=2, do_sample=False)
    return before, outcome(trained(job, merged.requires_grad_(True)))


def test_merge_and_unload_gives_an_ordinary_model(tmp_path):
    both_ways(merging, folder=tmp_path)


def loading_adapters(job, folder):
    model = trained(job, with_lora(LLAMA.build())).model
    model.load_adapter(folder, "default")
    replaced = logits(model)
    model.load_adapter(folder, "other", is_trainable=True)
    model.set_adapter("other")
    return replaced, logits(model), outcome(trained(job, model))


def test_load_adapter_under_fsdps_checkpointing(tmp_path):
    with_lora(LLAMA.build(), seed=5, target_modules=["q_proj", "up_proj"]).save_pretrained(tmp_path)
    replaced, added, _ = both_ways(loading_adapters, folder=tmp_path)
    assert not replaced.equal(added)


def adding_lora(job):
    model = trained(job, LLAMA.build()).model
    model = with_lora(model, modules_to_save=["lm_head"], use_dora=True)
    return outcome(trained(job, model))


def with_a_second_trainer(job):
    model = trained(job, LLAMA.build()).model
    logits(model)
    return outcome(trained(job, model, optimizers=(torch.optim.SGD(model.parameters(), 0.1), None)))


@pytest.mark.parametrize("script", [adding_lora, with_a_second_trainer])
def test_training_continues(script):
    both_ways(script)


@on_ranks(2)
def test_saving_on_the_first_rank_alone_is_named_and_loses_nothing():
    attendance.PATIENCE = 0.5
    trainer = trained(Job(ours=True), LLAMA.build())
    for save in (trainer.save_model, trainer.model.save_pretrained) if rank() == 0 else ():
        with pytest.raises(ValueError, match="Every rank must call"):
            save("saved")
    attendance.PATIENCE = 60
    trainer.accelerator.wait_for_everyone()
    trainer.save_model("saved")
    assert rank() or os.path.exists("saved/model.safetensors")
