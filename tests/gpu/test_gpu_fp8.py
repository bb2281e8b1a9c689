"""FP8's compiled casts and real products, against torchao's layers on the same GPU."""

import copy
import importlib.util

import pytest
import torch
import transformers
from harness import on_gpu, run

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.layers.fp8.products import Caster, cast_tokens
from hf_cp_trainer.layers.fp8.recipe import Fp8Recipe
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.verification.fp8 import fp8_layers, with_torchao

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("torchao")), reason="needs a GPU and torchao"
)


def distance(a, b):
    return float((a.float() - b.float()).norm() / b.float().norm())


@on_gpu
def compare_fused_mlp(device="cuda", options=None):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 4}
    torch.manual_seed(0)
    exact = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=16, **sizes)).to(device).bfloat16().float()
    ours, theirs = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    theirs = with_torchao(theirs, fp8_layers(theirs))

    def results(model, x, dout):
        mlp, x = model.layers[0].mlp, x.to(model.dtype).requires_grad_()
        out = mlp(x)
        return [out.detach(), *torch.autograd.grad(out, [x, *mlp.parameters()], dout.to(out))]

    graphs = []
    config = ContextParallelConfig(**options or {})
    with Fp8Recipe(512).applied(ModelParts.of(ours), config, torch.bfloat16, torch.device(device)):
        for length in (3001, 2048, 517):
            x, dout = torch.randn(2, 1, length, 512, device=device).bfloat16()
            for got, want, fp32 in zip(*(results(model, x, dout) for model in (ours, theirs, exact)), strict=True):
                assert distance(got, want) < distance(want, fp32)
                assert distance(got, fp32) < 1.05 * distance(want, fp32)
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[-1] > 0


def test_the_fused_mlp_is_as_precise_as_torchaos_and_compiles_once_for_all_lengths():
    run(1, compare_fused_mlp)


@on_gpu
def cast_a_large_matrix(tokens=2**19 + 3):
    """Its rows repeat, so the casts of the last ones must be those of the first."""
    block = torch.randn(1000, 4096, device="cuda", dtype=torch.bfloat16)
    x = block.repeat(tokens // 1000 + 1, 1)[:tokens]
    large = Caster(torch.bfloat16, compiles=True).of_tokens(cast_tokens, x, True, True)
    small = cast_tokens(block, True, True)
    tail = tokens % 1000
    assert large.rows.values[-tail:].float().equal(small.rows.values[:tail].float())
    assert large.columns.values[:, tokens - tail : tokens].float().equal(small.columns.values[:, :tail].float())
    assert large.columns.scales.equal(small.columns.scales) and not large.columns.values[:, tokens:].float().any()


def test_casts_past_32_bit_indices():
    run(1, cast_a_large_matrix)
