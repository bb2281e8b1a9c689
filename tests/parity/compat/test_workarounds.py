"""FSDP2's private names, and the faults that show only on ranks. A failure here means that a workaround can go."""

import os

import accelerate
import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from harness import make_trainer, on_ranks, text
from torch.nn import functional as F
from zoo import FAMILIES

from hf_cp_trainer.compat.accelerate import fsdp_allowed_on_cpu
from hf_cp_trainer.compat.fsdp import before_gradient_reduction, in_fsdp_forward, is_fsdp_code
from hf_cp_trainer.compat.torch import forward_hooks
from hf_cp_trainer.compat.trainer import use_cpu_ranks


@on_ranks(2)
def test_fsdp_internals():
    model, seen = FAMILIES["llama"].build(), []
    make_trainer(model, [text(9)]).train()
    assert any(map(is_fsdp_code, forward_hooks(model)["_forward_hooks"].values()))
    model.lm_head.register_forward_pre_hook(lambda *_: seen.append(in_fsdp_forward(model)))
    with before_gradient_reduction(model, lambda parameters: seen.append(all(p.grad is not None for p in parameters))):
        model(**text(9)).loss.backward()
    assert seen[:2] == [True, True] and not in_fsdp_forward(model)


def stock_accelerator(**arguments):
    """Accelerate's own, with FSDP2 and context parallelism on two CPU ranks."""
    PartialState(cpu=True)
    parallelism = ParallelismConfig(cp_size=2)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **arguments)
    with fsdp_allowed_on_cpu(True):
        return Accelerator(cpu=True, parallelism_config=parallelism, fsdp_plugin=plugin)


@on_ranks(2)
def test_accelerate_still_turns_fsdp_off_on_the_cpu():
    assert not Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2)).is_fsdp2


@on_ranks(2)
def test_cpu_ranks_still_need_use_cpu():
    args = transformers.TrainingArguments("out")
    assert args.world_size == 1
    use_cpu_ranks(args)
    assert args.world_size == 2


@on_ranks(2)
def test_stock_context_parallelism_still_changes_sdpa_and_the_towers():
    accelerator, model, sdpa = stock_accelerator(), FAMILIES["llava"].build(), F.scaled_dot_product_attention
    accelerator.prepare(model)
    assert any(
        forward_hooks(module)["_forward_pre_hooks"]
        for module in model.model.vision_tower.modules()
        if type(module).__name__.endswith("Attention")
    )
    with accelerator.maybe_context_parallel([torch.zeros(1, 4)], [1]):
        assert F.scaled_dot_product_attention is not sdpa


@on_ranks(2)
def test_fsdp_still_renames_the_model_rounds_its_inputs_and_redraws_dropout():
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16)
    accelerator, seen = stock_accelerator(activation_checkpointing=True, mixed_precision_policy=policy), {}
    model = accelerator.prepare(FAMILIES["llama"].build())
    assert model._get_name() != "LlamaForCausalLM"
    assert model.model.layers[0].checkpoint_fn.keywords["preserve_rng_state"] is False
    model.register_forward_pre_hook(lambda _, __, kwargs: seen.update(kwargs), with_kwargs=True)
    model(**text(9), num_items_in_batch=torch.tensor(300.5))
    assert seen["num_items_in_batch"].dtype == torch.bfloat16


@on_ranks(2)
def test_accelerate_still_counts_each_rank_and_fails_on_a_parameter_without_optimizer_state():
    accelerator, model = stock_accelerator(), FAMILIES["llava"].build()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    model(**text(9)).loss.backward()
    optimizer.step()
    schedule.step()
    assert schedule.scheduler.last_epoch == len(accelerator.gather(torch.ones(1))) == 2
    optimizer.zero_grad()
    (folder,) = accelerate.utils.broadcast_object_list([os.path.abspath("state")])
    accelerator.save_state(folder)
    with pytest.raises((KeyError, RuntimeError), match="vision_tower"):
        accelerator.load_state(folder)
    accelerator.wait_for_everyone()


@on_ranks(2)
def test_torch_still_leaks_its_sdpa_replacements_and_ignores_the_jobs_timeout():
    from torch.distributed.tensor.experimental._context_parallel import _attention

    accelerator = stock_accelerator()
    accelerator.prepare(FAMILIES["llama"].build())
    with accelerator.maybe_context_parallel([torch.zeros(1, 4)], [1]):
        pass
    assert _attention._replaced_functions
    subgroup = torch.distributed.new_group([0, 1])
    timeouts = [
        group._get_backend(torch.device("cpu")).options._timeout for group in (subgroup, torch.distributed.group.WORLD)
    ]
    assert timeouts[0] != timeouts[1]


@on_ranks(2)
def test_fsdp_still_hides_a_models_names_on_disk_and_accelerate_still_casts_it_whole():
    def fully_shard(*args, shard=torch.distributed.fsdp.fully_shard, **kwargs):
        seen.append(model.lm_head.weight.dtype)
        return shard(*args, **kwargs)

    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    model, seen, torch.distributed.fsdp.fully_shard = FAMILIES["llama"].build().bfloat16(), [], fully_shard
    stock_accelerator().prepare(model)
    assert seen[0] == torch.float32 and model.is_custom_code()


@on_ranks(2)
def test_each_gloo_group_of_our_ranks_has_one_worker():
    """Two would race. Their crash is too rare to wait for."""
    for group in (torch.distributed.group.WORLD, torch.distributed.new_group()):
        assert group._get_backend(torch.device("cpu")).options._threads == 1
