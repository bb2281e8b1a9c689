"""FP8's casts, its choice of layers, and the checks that need no ranks."""

from unittest import mock

import pytest
import torch
from harness import with_lora
from zoo import FAMILIES

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.accelerate.fp8 import check_fp8_available
from hf_cp_trainer.layers.fp8 import products
from hf_cp_trainer.layers.fp8.linear import InputCasts
from hf_cp_trainer.layers.fp8.products import Caster, by_rows, cast_tokens, product
from hf_cp_trainer.layers.fp8.recipe import Fp8Recipe
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.tolerances import VERIFIED_FP8_LAYER
from hf_cp_trainer.verification.fp8 import fp8_layers, worst_layer_error


def test_a_scale_is_the_smallest_power_of_two_that_fits():
    maxima = torch.arange(0x3000, 0x7F00, dtype=torch.int16).view(torch.bfloat16)[:, None]  # all from 5e-10 to 1e38
    values, scales = by_rows(maxima)
    assert scales.equal(torch.exp2((maxima.double() / 448).log2().ceil()).float())
    assert values.float().max() == 448


def test_zeros_stay_zeros_and_what_is_not_finite_stays_in_its_token():
    x = torch.ones(4, 16)
    x[0], x[1, 3], x[2, 5] = 0, torch.nan, torch.inf
    out = product(by_rows(x), by_rows(torch.ones(16, 16)), torch.float32)
    assert (out[0] == 0).all() and not out[1:3].isfinite().any() and (out[3] == 16).all()


@pytest.mark.parametrize("length", [1, 127, 128])
def test_the_weight_gradients_operands_are_padded_with_zeros(length):
    columns = cast_tokens(torch.ones(length, 16), False, True).columns
    assert columns.values.shape[1] % 16 == 0
    assert (product(columns, columns, torch.float32) == length).all()


def test_an_input_is_cast_once_until_it_changes_and_its_cast_does_not_outlive_it():
    inputs, x = InputCasts(Caster(torch.float32, compiles=False)), torch.ones(1, 5, 16)
    first = inputs.of(x, columns=True)
    assert inputs.of(x, columns=True) is first and inputs.of(x, columns=False).rows is first.rows
    assert inputs.of(x.mul_(2), columns=False).rows.scales.equal(2 * first.rows.scales)
    assert inputs.of(x, columns=True).columns is not None
    del x
    assert inputs._last is None


def test_heads_towers_routers_and_adapters_are_left_out():
    def names(model):
        chosen = fp8_layers(model)
        return [name for name, module in model.named_modules() if module in chosen]

    adapted = names(with_lora(FAMILIES["llava"].build(), r=16))
    assert len(adapted) == 14 and all("language_model" in name and name.endswith("base_layer") for name in adapted)
    model = FAMILIES["qwen3_moe"].build()
    model.model.layers[0].mlp.gate = torch.nn.Linear(64, 64)
    assert all("self_attn" in name for name in names(model))


def test_verify_notices_a_scale_that_tokens_share():
    layers = fp8_layers(FAMILIES["llama"].build())[:1]
    assert worst_layer_error(layers, torch.float32) < VERIFIED_FP8_LAYER / 10
    scales_for = products._scales_for
    with mock.patch.object(products, "_scales_for", lambda maxima: scales_for(maxima.max().expand_as(maxima))):
        assert worst_layer_error(layers, torch.float32) > VERIFIED_FP8_LAYER


def test_quantized_weights_are_refused():
    model = FAMILIES["llama"].build()
    model.is_quantized = True  # as `from_pretrained` leaves it
    with pytest.raises(UnsupportedError, match="quantized"):
        Fp8Recipe(16).check(ModelParts.of(model))


def test_a_gpu_without_fp8_is_refused():
    a100 = {"device_count": lambda: 1, "get_device_capability": lambda _: (8, 0), "get_device_name": lambda _: "A100"}
    with mock.patch.multiple(torch.cuda, **a100), pytest.raises(UnsupportedError, match="This job has A100"):
        check_fp8_available(on_gpu=True)
