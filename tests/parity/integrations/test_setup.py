"""Set-ups and models that cannot be exact are named before the first update. Other code in the process is untouched."""

import inspect
import os

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from harness import arguments, assert_same_tensors, check, make_trainer, on_ranks, run, text, train_step, weights
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.verification.ranks import RankError

LLAMA = FAMILIES["llama"]
MISTAKES = {
    "must divide": ({"parallelism_config": {"cp_size": 3}}, {}),
    "dropped on the way": ({"parallelism_config": None}, {"PARALLELISM_CONFIG_CP_SIZE": "2"}),
    "needs FSDP2": ({"fsdp": True, "fsdp_config": {"version": 1}}, {}),
    "DeepSpeed": ({}, {"ACCELERATE_USE_DEEPSPEED": "true"}),
    "times `tp_size`": ({"parallelism_config": {"cp_size": 2, "tp_size": 2}}, {}),
}


@pytest.mark.parametrize("message", MISTAKES)
@on_ranks(2)
def test_launch_mistakes(message):
    changes, environment = MISTAKES[message]
    if sizes := changes.get("parallelism_config"):
        changes = changes | {"parallelism_config": ParallelismConfig(**sizes)}
    args = arguments(**changes)
    os.environ.update(environment)
    with pytest.raises(ValueError, match=message):
        ContextParallelTrainer(LLAMA.build(), args)


def test_the_trainers_signature_shows_its_own_options():
    assert {"cp_config", "packs"} <= inspect.signature(ContextParallelTrainer).parameters.keys()


@on_ranks(2)
def test_only_the_trainers_own_arguments_count_a_cp_group_as_one_process():
    class Recording(ContextParallelTrainer):
        def compute_loss(self, *args, **kwargs):
            sizes.append((self.args.world_size, other_arguments.world_size))
            return super().compute_loss(*args, **kwargs)

    sizes = []
    other_arguments = arguments()
    trainer = make_trainer(LLAMA.build(), [text(9)], kind=Recording)
    trainer.train()
    assert sizes == [(1, 2)] and trainer.args.world_size == 2


class Shifted(torch.nn.Module):
    """Mixes each token with the one before it, through a gate that starts at zero."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.gate = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.inner(x + self.gate * x.roll(1, 1))


class Counting(Shifted):
    """Scales each token by its index, and not by its `position_ids`."""

    def forward(self, x):
        return self.inner(x * (1 + torch.arange(x.shape[1]))[:, None])


def llama_with(kind):
    model = LLAMA.build()
    model.model.layers[1].mlp = kind(model.model.layers[1].mlp)
    return model


@on_ranks(2)
def test_models_that_cannot_be_exact_are_refused_by_name():
    small = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2}
    models = {
        "encoder-decoder": transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=256, d_model=32, d_ff=32)
        ),
        "Bloom": transformers.BloomForCausalLM(transformers.BloomConfig(**small)),
        "Rwkv": transformers.RwkvForCausalLM(transformers.RwkvConfig(**small)),
        "mixes tokens .*layers.1.mlp": llama_with(Shifted),
        "other than `position_ids`": llama_with(Counting),
    }
    for message, model in models.items():
        before = weights(model)
        with pytest.raises(ValueError, match=message):
            train_step(model, [text(20)])
        assert_same_tensors(weights(model), before, 0)


@on_ranks(2)
def test_a_model_that_asks_for_flash_attention():
    def build(attention):
        model = LLAMA.build(attention)
        model.config._attn_implementation_internal = attention or "flash_attention_2"
        return model

    check(build, [LLAMA.batch(0, 61)])


@on_ranks(2)
def test_generation_in_a_callback_and_an_unrelated_model_are_untouched():
    family = FAMILIES["qwen3_next"]
    prompt = text(7)["input_ids"]
    seen = []
    model = family.build()
    other = family.build()
    want = other(prompt).logits.detach(), other.generate(prompt, max_new_tokens=3, do_sample=False)

    class Generate(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(model.generate(prompt, max_new_tokens=3, do_sample=False))

    class WithTeacher(ContextParallelTrainer):
        def compute_loss(self, *args, **kwargs):
            seen.append(other(prompt).logits.detach())
            return super().compute_loss(*args, **kwargs)

    args = {"learning_rate": 0.0, "max_steps": 2}
    make_trainer(model, [text(30)], kind=WithTeacher, callbacks=[Generate()], args=args).train()
    torch.testing.assert_close(seen, [*want, *want])


@on_ranks(2)
def test_layerdrop_and_unsharded_trainable_weights_are_refused():
    config = transformers.OPTConfig(vocab_size=256, hidden_size=24, ffn_dim=8, num_hidden_layers=2, layerdrop=0.1)
    with pytest.raises(ValueError, match="layerdrop"):
        train_step(transformers.OPTForCausalLM(config), [text(20)])
    model = LLAMA.build()
    trainer = make_trainer(model, [text(20)])
    trainer.accelerator.state.fsdp_plugin.ignored_modules = [model.model.norm]
    with pytest.raises(ValueError, match="ignored_modules"):
        trainer.train()


@on_ranks(4)
def test_sizes_as_a_dict_and_the_timeout_of_the_meshs_groups():
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    trainer = make_trainer(LLAMA.build(), [text(9)], args={"parallelism_config": {"cp_size": 4}, "ddp_timeout": 77})
    job = trainer.sharded_model.job
    groups = [group.handle for group in (job.mesh.cp, *job.attention_groups(trainer.sharded_model.parts))]
    groups.append(job.mesh.device_mesh["dp_shard_cp"].get_group())
    groups = [group for group in groups if group is not torch.distributed.group.WORLD]  # which the harness made
    assert {group._get_backend(torch.device("cpu")).options._timeout.seconds for group in groups} == {77}
    with pytest.raises(ValueError, match="cp_sise"):
        make_trainer(LLAMA.build(), [text(9)], args={"parallelism_config": {"cp_sise": 4}})


def crash():
    os.write(2, b"last words\n")
    os.abort()


def test_a_lost_ranks_log_and_threads_are_shown():
    with pytest.raises(RankError, match=r"(?s)last words.*in crash"):
        run(2, crash)
