"""Attention to chosen keys equals dense attention under their mask. On Hopper, cuDNN's kernel runs if installed."""

import pytest
import torch
from harness import thresholds

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.compat.cudnn import top_k_kernels
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import merged
from hf_cp_trainer.layers.attention.tiles import Operands
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.sparse.attention import Chosen, attend_to_rows
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.plan.shard_plan import ShardPlan

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda", 0), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float32)
QUERIES, KEYS, CHOSEN, HEADS, LATENT, ROTATED = (4500, 900, 200, 128, 512, 64) if ON_GPU else (150, 40, 7, 4, 16, 8)


def dense(x, indices, sinks, scale):
    k = x.k.expand(-1, HEADS, -1)
    v = k if x.to_keys is None else torch.einsum("khc,hcd->khd", k[..., :LATENT], x.to_values)
    k = k if x.to_keys is None else torch.einsum("khc,hcd->khd", k, x.to_keys)
    visible = torch.zeros(QUERIES, KEYS + 1, dtype=torch.bool, device=DEVICE).scatter(1, indices + 1, True)[:, 1:]
    logits = (torch.einsum("qhd,khd->qhk", x.q, k) * scale).where(visible[:, None], -torch.inf)
    weights = torch.cat([logits, sinks[:, None].expand(QUERIES, -1, 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("qhk,khd->qhd", weights, v)


@pytest.mark.parametrize("is_folded", [True, False])
def test_values_and_gradients_with_sinks_and_queries_that_chose_nothing(is_folded):
    torch.manual_seed(0)
    dim, width = (LATENT // 4, LATENT + ROTATED) if is_folded else (LATENT, LATENT)
    sizes = {"q": (QUERIES, HEADS, dim), "k": (KEYS, 1, width)}
    sizes |= {"to_keys": (HEADS, width, dim), "to_values": (HEADS, LATENT, dim)} if is_folded else {}
    given = {name: torch.randn(size) / (width**0.5 if "to_" in name else 1) for name, size in sizes.items()}
    given = {name: x.to(DEVICE, DTYPE).requires_grad_() for name, x in given.items()}
    sinks = (3 + torch.randn(HEADS, device=DEVICE)).requires_grad_()
    indices = torch.rand(QUERIES, KEYS, device=DEVICE).argsort(1)[:, :CHOSEN]
    indices[torch.rand(indices.shape, device=DEVICE) < torch.linspace(1.1, -0.3, QUERIES, device=DEVICE)[:, None]] = -1

    alone = Group(torch.device(DEVICE))
    plan = ShardPlan.of(alone, Segments.unpacked(torch.ones(1, QUERIES, dtype=torch.bool)))
    context = ShardContext(plan, alone, alone, ContextParallelConfig(**thresholds(fused_tokens=0)))
    scores, firsts = Scores(dim**-0.5, None, 0.0), indices.new_zeros(QUERIES)
    got = merged([attend_to_rows(context, Chosen(indices[None].int()), scores, Operands(**given), firsts)], sinks)
    want = dense(Operands(**{name: x.float() for name, x in given.items()}), indices, sinks, scores.scale)
    dout, leaves = torch.randn_like(got), [*given.values(), sinks]
    results = ([out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))] for out in (got, want))
    for a, b in zip(*results, strict=True):
        assert (a.float() - b.float()).norm() <= (2e-2 if ON_GPU else 1e-5) * b.float().norm()
    assert context.kernels["attention"] == {"cuDNN top-k" if ON_GPU and top_k_kernels() else "PyTorch tiles"}
