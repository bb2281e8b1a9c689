"""transformers fetches kernels from the hub by default. CPU ranks have none, so these tests register stand-ins."""

import kernels
import pytest
import torch
import transformers
from harness import assert_same_step, make_trainer, on_ranks, plain_step, train_step
from zoo import FAMILIES

from hf_cp_trainer.layers.fast.gated_mlp import gated_mlps


class Silu(torch.nn.Module):
    def forward(self, input):
        raise AssertionError("the hub's kernel ran")


class Repository:
    def __init__(self, is_reachable):
        self.is_reachable = is_reachable

    def load(self):
        if not self.is_reachable:
            raise ValueError("no network")
        return Silu


def loaded(name, is_reachable):
    """Where the hub cannot be reached, the model is loaded before it gets to a device that has kernels."""
    built = FAMILIES[name].build()
    model = type(built).from_pretrained(None, config=built.config, state_dict=built.state_dict())
    mapping = {"SiLU": {"cpu": Repository(is_reachable)}}
    transformers.integrations.hub_kernels.register_kernel_mapping_transformers = lambda: None
    kernels.register_kernel_mapping(mapping)
    if is_reachable:
        model.set_use_kernels(True)
    return model


@pytest.mark.parametrize("is_reachable", [True, False])
@on_ranks(2)
def test_a_loaded_model_trains_on_transformers_own_code(is_reachable):
    batches = [FAMILIES["qwen3_vl"].batch(0, 61)]
    want = plain_step(FAMILIES["qwen3_vl"].build("eager"), batches)
    assert_same_step(train_step(loaded("qwen3_vl", is_reachable), batches), want)


@on_ranks(2)
def test_the_fused_mlp_and_the_shared_towers_outlast_changes_of_mode():
    trainer = make_trainer(loaded("qwen3_vl", True), [FAMILIES["qwen3_vl"].batch(0, 61)])
    trainer.model.train().eval()
    trainer.train()
    parts = trainer.sharded_model.parts
    assert len(gated_mlps(parts)) == len(parts.layers) and trainer.sharded_model.findings.towers.shared


@on_ranks(1)
def test_a_forward_that_the_user_assigned_stays():
    model = loaded("llama", True)
    activation = model.model.layers[0].mlp.act_fn
    activation.forward = torch.tanh
    make_trainer(model, [FAMILIES["llama"].batch(0, 61)])
    assert activation.forward is torch.tanh and "forward" not in vars(model.model.layers[1].mlp.act_fn)


@on_ranks(1)
def test_transformers_still_fetches_them_when_the_mode_changes():
    """Once it fails, `turn_hub_kernels_off` may go."""
    with pytest.raises(ValueError, match="no network"):
        loaded("llama", False).train()
