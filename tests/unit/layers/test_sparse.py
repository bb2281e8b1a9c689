"""Attention to chosen keys equals dense attention under their mask. On Hopper, cuDNN's kernel runs if installed."""

import pytest
import torch
from harness import thresholds

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.compat.cudnn import top_k_kernels
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import merge
from hf_cp_trainer.layers.attention.tiles import Operands
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.sparse.attention import ChosenKeys, attend_to_chosen_keys
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.plan.shard_plan import ShardPlan

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 2e-2 if ON_GPU else 1e-5
QUERIES = 4500 if ON_GPU else 150
KEYS = 900 if ON_GPU else 40
CHOSEN = 200 if ON_GPU else 7
HEADS = 128 if ON_GPU else 4
LATENT_DIM = 512 if ON_GPU else 16
ROTARY_DIM = 64 if ON_GPU else 8


def dense_attention(operands, indices, sinks, scale):
    k = v = operands.k.expand(-1, HEADS, -1)
    if operands.to_keys is not None:
        v = torch.einsum("khc,hcd->khd", k[..., :LATENT_DIM], operands.to_values)
        k = torch.einsum("khc,hcd->khd", k, operands.to_keys)
    visible = torch.zeros(QUERIES, KEYS + 1, dtype=torch.bool, device=DEVICE).scatter(1, indices + 1, True)[:, 1:]
    logits = (torch.einsum("qhd,khd->qhk", operands.q, k) * scale).where(visible[:, None], -torch.inf)
    weights = torch.cat([logits, sinks[:, None].expand(QUERIES, -1, 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("qhk,khd->qhd", weights, v)


def random_operands(is_latent):
    """Return the operands by name. Keys that are not latent are also the values."""
    if is_latent:
        dim = LATENT_DIM // 4
        key_dim = LATENT_DIM + ROTARY_DIM
        tensors = {
            "q": torch.randn(QUERIES, HEADS, dim),
            "k": torch.randn(KEYS, 1, key_dim),
            "to_keys": torch.randn(HEADS, key_dim, dim) / key_dim**0.5,
            "to_values": torch.randn(HEADS, LATENT_DIM, dim) / key_dim**0.5,
        }
    else:
        tensors = {"q": torch.randn(QUERIES, HEADS, LATENT_DIM), "k": torch.randn(KEYS, 1, LATENT_DIM)}
    return {name: x.to(DEVICE, DTYPE).requires_grad_() for name, x in tensors.items()}


def random_choice():
    """Return each query's keys. The first queries choose none, and the last a full set."""
    indices = torch.rand(QUERIES, KEYS, device=DEVICE).argsort(1)[:, :CHOSEN]
    probability_of_no_key = torch.linspace(1.1, -0.3, QUERIES, device=DEVICE)[:, None]
    indices[torch.rand(indices.shape, device=DEVICE) < probability_of_no_key] = -1
    return indices


@pytest.mark.parametrize("is_latent", [True, False])
def test_values_and_gradients_with_sinks_and_queries_that_chose_nothing(is_latent):
    torch.manual_seed(0)
    tensors = random_operands(is_latent)
    sinks = (3 + torch.randn(HEADS, device=DEVICE)).requires_grad_()
    indices = random_choice()
    scores = Scores(tensors["q"].shape[-1] ** -0.5)

    alone = Group(DEVICE)
    plan = ShardPlan.of(alone, Segments.unpacked(torch.ones(1, QUERIES, dtype=torch.bool)))
    context = ShardContext(plan, alone, alone, ContextParallelConfig(**thresholds(fused_tokens=0)))
    document_starts = indices.new_zeros(QUERIES)
    part = attend_to_chosen_keys(context, ChosenKeys(indices[None].int()), scores, Operands(**tensors), document_starts)
    actual = merge([part], sinks)
    in_fp32 = Operands(**{name: x.float() for name, x in tensors.items()})
    expected = dense_attention(in_fp32, indices, sinks, scores.scale)
    dout = torch.randn_like(actual)

    def with_gradients(out):
        return [out, *torch.autograd.grad(out, [*tensors.values(), sinks], dout.to(out.dtype))]

    for got, want in zip(with_gradients(actual), with_gradients(expected), strict=True):
        assert (got.float() - want.float()).norm() <= TOLERANCE * want.float().norm()
    assert context.kernels["attention"] == {"cuDNN top-k" if ON_GPU and top_k_kernels() else "PyTorch tiles"}
