"""Which MLPs are recognised as gated, and so get the fused form."""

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
def test_an_mlp_with_another_formula_is_not_fused(forward, monkeypatch):
    model = FAMILIES["llama"].build()
    mlps = [layer.mlp for layer in model.model.layers]
    assert gated_mlps(ModelParts.of(model)) == mlps
    monkeypatch.setattr(forward, "__module__", type(mlps[0]).__module__)
    monkeypatch.setattr(type(mlps[0]), "forward", forward)
    assert not gated_mlps(ModelParts.of(model))


@pytest.mark.parametrize("activation", [torch.nn.PReLU(), torch.nn.RReLU(), torch.nn.SiLU(inplace=True)])
def test_an_activation_that_is_trainable_random_or_in_place_is_not_fused(activation):
    model = FAMILIES["llama"].build()
    first, second = (layer.mlp for layer in model.model.layers[:2])
    first.act_fn = activation
    second.act_fn.forward = second.act_fn.forward  # `from_pretrained` sets it on the instance; that is still fused
    assert gated_mlps(ModelParts.of(model)) == [layer.mlp for layer in model.model.layers[1:]]
