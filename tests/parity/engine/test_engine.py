"""The engine on its own: torch's mesh and `fully_shard`, with no `Trainer` and no `Accelerator`."""

import pytest
import torch
from accelerate import PartialState
from harness import assert_same_step, gradients, on_ranks, plain_step, text
from scenarios import make_engine, shard_weights
from zoo import FAMILIES

from hf_cp_trainer.compat.torch import forward_hooks
from hf_cp_trainer.model.introspection import modeling_files
from hf_cp_trainer.plan.scale import LossScale


def snapshot(model):
    """What an adapter might change: each module's attributes and hooks, its modeling file, and torch's functions."""
    owners = [
        *model.modules(),
        model.config.get_text_config(),
        *modeling_files(model),
        torch.Tensor,
        torch.nn.functional,
    ]
    hooks = [list(hooks) for module in model.modules() for hooks in forward_hooks(module).values()]
    return hooks, [{name: x for name, x in vars(owner).items() if callable(x) or type(x) is str} for owner in owners]


@pytest.mark.parametrize(("name", "cp", "dp"), [("qwen3_5", 3, 1), ("llava", 2, 2)])
@on_ranks()
def test_a_step_with_replicas_and_accumulation(name, cp, dp):
    family, engine = FAMILIES[name], make_engine(dp, fsdp=True)
    model, replicas = family.build(), engine.job.mesh.replicas
    model.activation_checkpointing_enable()
    shard_weights(engine, model)
    batches = [family.batch(seed, 61 + 9 * seed, media=seed != 1) for seed in range(2 * dp)]
    own = batches[replicas.rank :: dp]
    scale = LossScale.of_step([batch["labels"][:, 1:] for batch in own], replicas)
    total = 0
    for batch in own:
        with engine.step(model) as step:
            step.loss_scale, step.reads_only_loss = scale, True
            loss = model(**batch).loss
            loss.backward()
        total += replicas.all_reduce(loss.detach()).item() / dp
    assert_same_step((total, gradients(model)), plain_step(family.build("eager"), batches))
    assert not PartialState._shared_state


@on_ranks(2)
def test_without_fsdp_the_step_averages_the_gradients():
    model, batch = FAMILIES["llama"].build(), text(30)
    with make_engine().step(model):
        (loss := model(**batch).loss).backward()
    assert_same_step((loss.item(), gradients(model)), plain_step(FAMILIES["llama"].build(), [batch]))


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h_omni", "phi3"])
@on_ranks(2)
def test_every_patch_is_undone_even_by_an_error(name):
    family, engine = FAMILIES[name], make_engine()
    model, batch = family.build(), family.batch(0, 61)
    model.activation_checkpointing_enable()
    model(**batch)  # transformers adds hooks of its own in a first call
    before = snapshot(model)
    with engine.step(model):
        model(**batch).loss.backward()
        assert snapshot(model) != before
    assert snapshot(model) == before
    with engine.prepare(model).parts.layers[1].register_forward_pre_hook(lambda *_: 1 / 0):
        with pytest.raises(ZeroDivisionError), engine.step(model):
            model(**batch)
    assert snapshot(model) == before


@on_ranks(2)
def test_recomputation_after_the_step_is_refused():
    model = FAMILIES["qwen3_next"].build()
    model.activation_checkpointing_enable()
    with make_engine().step(model):
        loss = model(**text(30)).loss
    with pytest.raises(ValueError, match="after its context-parallel step has ended"):
        loss.backward()
