"""Scripts that treat the weights as full tensors: hooks on their gradients, edits in callbacks, and checkpoints."""

import peft
import torch
from harness import both_ways, fit, on, outcome, weights, with_lora
from zoo import FAMILIES

LLAMA = FAMILIES["llama"]


def with_hooks(job):
    model = LLAMA.build()
    model.model.embed_tokens.weight.register_hook(lambda grad: grad * (torch.arange(len(grad)) > 100)[:, None])
    late = on(train_begin=lambda _, __, model: model.lm_head.weight.register_hook(lambda x: x.clamp(-1e-3, 1e-3)))
    return outcome(fit(job, model, late, gradient_accumulation_steps=2))


def test_hooks_on_weights_get_each_micro_batchs_full_gradient():
    both_ways(with_hooks, dp=2)


def editing(job):
    def before(state, control, model):
        norms.append(model.lm_head.weight.grad.norm().item())
        model.lm_head.weight.grad[:100].zero_()
        model.model.embed_tokens.weight.grad[150:] = 0

    @torch.no_grad()
    def after(state, control, model):
        head = model.lm_head.weight
        norm = model.model.norm.weight
        first = head[3]
        second = head[200]
        first.mul_(0.5)
        second.mul_(2)
        head.data[5] = head.data[170]
        norm.data = 0.9 * norm.data

    norms = []
    return outcome(fit(job, LLAMA.build(), on(pre_optimizer_step=before, step_end=after))), norms


def test_a_callback_that_edits_slices_assigns_data_and_reads_norms():
    both_ways(editing, cp=3)


def resuming_more_than_one_adapter(job, folder):
    def build():
        model = with_lora(LLAMA.build())
        model.add_adapter("second", peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
        model.get_decoder().norm.requires_grad_(True)
        return model

    if not job.ours:
        return weights(fit(job, build()).model)
    args = {"output_dir": folder, "fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    fit(job, build(), save_strategy="steps", save_steps=2, **args)
    return weights(fit(job, build(), resume=str(folder / "checkpoint-2"), **args).model)


def test_a_sharded_checkpoint_holds_every_trained_weight(tmp_path):
    both_ways(resuming_more_than_one_adapter, folder=tmp_path)
