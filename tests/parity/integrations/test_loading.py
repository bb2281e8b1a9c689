"""Getting a checkpoint's weights onto the ranks."""

import ctypes
import os

import psutil
import published
import pytest
import torch
import transformers
from harness import both_ways, fit, make_trainer, on_ranks, outcome, rank, repeat, run, text, with_lora
from zoo import FAMILIES

LLAMA = FAMILIES["llama"]


def load_and_train(job, folder, way):
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": way == "flag"}} if job.ours else {}
    os.environ["ACCELERATE_USE_FSDP"] = str(job.ours)
    job.arguments(**fsdp)  # it sets the variable that `from_pretrained` reads
    empty = {"device_map": "meta", "use_kernels": False} if way == "meta" and rank() else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **empty)
    torch.manual_seed(rank())
    model.resize_token_embeddings(264, mean_resizing=False)
    return outcome(fit(job, with_lora(model, modules_to_save=["embed_tokens", "lm_head"]), **fsdp))


@pytest.mark.parametrize("way", ["flag", "meta"])
def test_resized_tied_embeddings_that_only_the_first_rank_loaded(tmp_path, way):
    LLAMA.build(tie_word_embeddings=True).save_pretrained(tmp_path)
    both_ways(load_and_train, folder=tmp_path, way=way)


def private_bytes_while_sharding(folder):
    def private_bytes():
        return psutil.Process().memory_info().rss - psutil.Process().memory_info().shared

    def measured_fully_shard(*args, fully_shard=torch.distributed.fsdp.fully_shard, **kwargs):
        sizes.append(private_bytes() - start)
        return fully_shard(*args, **kwargs)

    ctypes.CDLL(None).mallopt(-3, 2**16)  # so that glibc gives freed tensors back
    make_trainer(LLAMA.build(), [text(9)], args={"bf16": True}).train()  # so that the imports are done
    torch.distributed.fsdp.fully_shard = measured_fully_shard
    start = private_bytes()
    sizes = []
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    make_trainer(model, [text(9)], args={"bf16": True}).accelerator.prepare(model)
    assert all(parameter.dtype == torch.float32 for parameter in model.parameters())
    return max(sizes) / (4 * model.num_parameters())


def test_no_rank_holds_the_full_model_in_fp32(tmp_path):
    LLAMA.build(hidden_size=512, intermediate_size=2048, num_hidden_layers=16).bfloat16().save_pretrained(tmp_path)
    assert max(run(4, private_bytes_while_sharding, tmp_path)) < 0.6  # a quarter is its shard


def stored_twice(job, folder, own_optimizer):
    empty = {"device_map": "meta", "use_kernels": False} if rank() else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **empty)
    optimizer = torch.optim.SGD(model.parameters(), 0.01) if own_optimizer else None
    return outcome(fit(job, model, optimizers=(optimizer, None)))


@pytest.mark.parametrize("own_optimizer", [True, repeat(False)])
def test_a_tied_head_that_the_file_stores_twice(tmp_path, own_optimizer):
    published.head_stored_twice(tmp_path)
    both_ways(stored_twice, folder=tmp_path, own_optimizer=own_optimizer)


DIFFERENCES = {
    "layers.1": lambda model: model.model.layers.pop(1),
    "frozen": lambda model: model.model.norm.requires_grad_(False),
    "bfloat16": lambda model: model.lm_head.bfloat16(),
    "264": lambda model: model.resize_token_embeddings(264),
    "tied to": lambda model: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
}


@on_ranks(2)
def test_models_that_differ_between_ranks_are_refused_on_all():
    for cause, change in DIFFERENCES.items():
        model = LLAMA.build(tie_word_embeddings=False)
        if rank():
            change(model)
        with pytest.raises(ValueError, match=f"ranks 0 and 1 differ.*{cause}"):
            make_trainer(model, [text(9)]).train()
