"""An indexer chooses the same keys when its scores are fused. Without a GPU, Triton interprets the kernel."""

import pytest
import torch
from long_context import KOLIBRI, SPARSE
from torch.nn import functional as F

from hf_cp_trainer.layers.sparse.head_scores import FusedScores
from hf_cp_trainer.layers.sparse.score_kernel import sum_rectified_products

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
FAMILIES = SPARSE | {"kolibri": KOLIBRI}


def plain_kernel(q, k, weights):
    return torch.einsum("qhk,qh->qk", torch.einsum("qhd,kd->qhk", q, k).relu(), weights)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_models_own_indexer_chooses_the_same(name):
    model = FAMILIES[name].build()
    scores = FusedScores(plain_kernel, torch.float32)
    pairs = []

    def run_again_fused(indexer, args, kwargs, plain):
        with scores:
            fused = indexer.forward(*args, **kwargs)
        pairs.append([(x if isinstance(x, torch.Tensor) else x[0]).sort().values for x in (fused, plain)])

    for path, module in model.named_modules():
        if path.endswith(".indexer"):
            module.register_forward_hook(run_again_fused, with_kwargs=True)
    with torch.no_grad():
        model(torch.randint(10, 90, (1, 40), generator=torch.Generator().manual_seed(0)), use_cache=False)
    assert pairs and all(fused.equal(plain) for fused, plain in pairs)
    assert (scores.num_summed > 0 and scores.num_formed == 0) == (name != "minimax_m3")  # it has no sum over heads


def change_in_place(scores, _):
    scores.relu_()
    return scores.sum(2)


@pytest.mark.parametrize(
    ("formula", "is_fused"),
    [
        (lambda scores, w: (F.relu(scores * 0.5) * w[..., None]).sum(dim=2), True),
        (lambda scores, w: torch.matmul(w[:, :, None], scores.relu() * 0.5), True),
        (lambda scores, w: (scores * -0.5).relu().sum(-2), False),
        (lambda scores, w: (scores * w[..., None]).relu().sum(2), False),
        (lambda scores, w: (scores.relu() * w[..., None]).relu().sum(2), False),
        (lambda scores, w: scores.sum(2), False),
        (lambda scores, w: scores.relu().sum(1), False),
        (lambda scores, w: scores.relu().sum(2, keepdim=True), False),
        (change_in_place, False),
    ],
)
def test_any_formula_gives_its_own_result(formula, is_fused):
    torch.manual_seed(0)
    q, k, weights = torch.randn(1, 5, 3, 8), torch.randn(1, 1, 8, 7), torch.randn(1, 5, 3)
    with FusedScores(plain_kernel, torch.float32) as scores:
        actual = formula(torch.matmul(q, k), weights)
    torch.testing.assert_close(actual, formula(torch.matmul(q, k), weights))
    assert (scores.num_summed, scores.num_formed) == (is_fused, not is_fused)


@pytest.mark.parametrize(
    ("num_queries", "num_keys", "heads", "dim"),
    [
        (1, 7, 8, 128),
        (70, 130, 3, 24),
        (70, 130, 4, 256),
        pytest.param(333, 1001, 64, 128, marks=needs_gpu),
        pytest.param(2**11 + 5, 2**20 + 3, 2, 128, marks=needs_gpu),
        pytest.param(2**18 + 9, 9, 64, 128, marks=needs_gpu),
    ],
)
def test_the_kernel_also_past_two_to_the_31_elements(num_queries, num_keys, heads, dim):
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
    q = torch.randn(num_queries, heads, dim, device=device, dtype=dtype)
    k = torch.randn(num_keys, dim, device=device, dtype=dtype)
    weights = torch.randn(num_queries, heads, device=device)
    actual = sum_rectified_products(q, k, weights)
    for queries in (slice(100), slice(-100, None)):
        expected = plain_kernel(q[queries].double(), k.double(), weights[queries].double())
        assert (actual[queries] - expected).norm() < 1e-5 * expected.norm()
