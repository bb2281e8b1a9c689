"""The reference for FP8: torchao's own layers, with its row-wise recipe, on one process."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from hf_cp_trainer.layers.fp8.linear import Fp8Linear, InputCasts
from hf_cp_trainer.layers.fp8.products import SIZE_MULTIPLE, Caster
from hf_cp_trainer.layers.fp8.recipe import Fp8Recipe
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.verification.reference import relative_errors

MIN_FEATURES = SIZE_MULTIPLE  # a small model's layers stand for wide ones
_SHARD_TOKENS = [1000, 777]


def fp8_layers(model: nn.Module) -> list[nn.Linear]:
    """Return the layers of a small model that run in FP8."""
    return Fp8Recipe(MIN_FEATURES).layers(ModelParts.of(model))


def with_torchao(model: nn.Module, layers: list[nn.Linear]) -> nn.Module:
    """Replace these layers of the model by torchao's, and return it. On the CPU they are emulated."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    is_emulated = not next(model.parameters()).is_cuda
    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), pad_inner_dim=True, emulate=is_emulated)
    return convert_to_float8_training(model, module_filter_fn=lambda module, _: module in layers, config=config)


def worst_layer_error(layers: list[nn.Linear], dtype: torch.dtype) -> float:
    """Return the largest `_layer_error` among the layers' shapes, for weights and tokens of this `dtype`."""
    weights = {layer.weight.shape: layer.weight for layer in layers}
    return max(_layer_error(weight.detach().to(dtype)) for weight in weights.values())


def _layer_error(weight: Tensor) -> float:
    """Return how far a layer on two shards of some random tokens is from torchao's on all of them.

    That is the worst relative error of the output, the input's gradient and the weight's. The tokens' magnitudes
    differ widely, so that a scale that they share would show.
    """
    out_features, in_features = weight.shape
    layer = nn.Linear(in_features, out_features, bias=False)
    layer.weight = nn.Parameter(weight)
    generator = torch.Generator().manual_seed(0)
    magnitudes = 0.5 ** (torch.arange(sum(_SHARD_TOKENS)) % 24)[:, None]
    x = (torch.randn(len(magnitudes), in_features, generator=generator) * magnitudes).to(weight).requires_grad_()
    dout = (torch.randn(len(magnitudes), out_features, generator=generator) * magnitudes).to(weight)
    magnitudes = magnitudes.to(weight.device)

    def results(out: Tensor) -> list[Tensor]:
        dx, dweight = torch.autograd.grad(out, (x, layer.weight), dout)
        return [out.detach() / magnitudes, dx / magnitudes, dweight]  # so that all tokens count alike

    caster = Caster(weight.dtype, compiles=weight.is_cuda)
    ours = Fp8Linear(layer, caster, InputCasts(caster))
    actual = results(torch.cat([ours.project(shard) for shard in x.split(_SHARD_TOKENS)]))
    expected = results(with_torchao(layer, [layer])(x))
    return max(relative_errors({"": a}, {"": b})[""] for a, b in zip(actual, expected, strict=True))
