import pytest
import torch
from zoo import FAMILIES

from hf_cp_trainer.layers.fast.gated_mlp import gated_mlps
from hf_cp_trainer.model.parts import ModelParts


def scaled(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 2)


def swapped(self, x):
    return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def clamped(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e4)) * self.up_proj(x))


@pytest.mark.parametrize("forward", [scaled, swapped, clamped])
def test_another_formula_is_left_alone(forward, monkeypatch):
    model = FAMILIES["llama"].build()
    mlps = [layer.mlp for layer in model.model.layers]
    assert gated_mlps(ModelParts.of(model)) == mlps
    monkeypatch.setattr(forward, "__module__", type(mlps[0]).__module__)
    monkeypatch.setattr(type(mlps[0]), "forward", forward)
    assert not gated_mlps(ModelParts.of(model))


@pytest.mark.parametrize("act", [torch.nn.PReLU(), torch.nn.RReLU(), torch.nn.SiLU(inplace=True)])
def test_an_activation_that_learns_draws_or_overwrites_is_left_alone(act):
    model = FAMILIES["llama"].build()
    first, second = (layer.mlp for layer in model.model.layers[:2])
    first.act_fn, second.act_fn.forward = act, second.act_fn.forward  # the latter as `from_pretrained` leaves it
    assert gated_mlps(ModelParts.of(model)) == [layer.mlp for layer in model.model.layers[1:]]
