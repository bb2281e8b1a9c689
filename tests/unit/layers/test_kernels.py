"""Every way of covering a mask with kernels gives dense attention's output and gradients.

It uses a GPU if there is one. Run it there with and without FlashAttention 4, which takes the place of other kernels.
"""

from types import SimpleNamespace

import pytest
import torch

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.attention.kernels import products
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.by_heads import ByHeads
from hf_cp_trainer.layers.attention.kernels.choice import KernelThresholds, Problem, choose_kernels
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.ring import ring_backward, ring_forward

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
LENGTH = 2500 if ON_GPU else 150
TOLERANCE = 1e-2 if ON_GPU else 1e-5
HEAD_DIMS = [(64, 64), (24, 12)]
if ON_GPU:
    HEAD_DIMS += [(72, 72), (80, 80), (128, 128), (256, 256), (512, 512)]
NEVER = 2**62
DEFAULT_THRESHOLDS = KernelThresholds()


def make_ranges(mask, length, generator):
    """Return the first key that each query sees under the named mask, and the key after its last."""
    token = torch.arange(length)
    starts_document = (torch.rand(length, generator=generator) < 6 / length) & (mask != "causal")
    document_start = (token * starts_document).cummax(0).values
    block_size = length // 9
    block = token // block_size
    block_end = ((block + 1) * block_size).clamp(max=length)
    return {
        "causal": (document_start, token + 1),
        "packed": (document_start, token + 1),
        "window": (document_start.maximum(token - block_size), token + 1),
        "blocks": (document_start, block_end.where(block % 2 == 1, token + 1)),
        "rectangles": (block * block_size, block_end),
    }[mask]


def random_inputs(length, dims, generator):
    """Return q, k, v and the output's gradient, with four query heads and two key/value heads."""
    key_dim, value_dim = dims
    shapes = [(4, key_dim), (2, key_dim), (2, value_dim), (4, value_dim)]
    return [torch.randn(length, *shape, generator=generator).to(DEVICE, DTYPE) for shape in shapes]


def dense_attention(q, k, v, low, high, scores):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) * scores.scale
    if scores.softcap:
        logits = (logits / scores.softcap).tanh() * scores.softcap
    key = torch.arange(len(k), device=DEVICE)
    is_masked = (key < low.to(DEVICE)[:, None]) | (key >= high.to(DEVICE)[:, None])
    return torch.einsum("hqk,khd->qhd", logits.masked_fill(is_masked, -torch.inf).softmax(-1), v)


def run_kernels(q, k, v, dout, low, high, scores, thresholds=DEFAULT_THRESHOLDS):
    """Return the output and the three gradients, from a ring of one rank."""
    problem = Problem(scores, q.shape[1], (k.shape[2], v.shape[2]), DTYPE, DEVICE, thresholds)
    launches = [choose_kernels(low, high, problem)]
    context = SimpleNamespace(ring=Group(DEVICE))
    schedule = SimpleNamespace(
        context=context, key_counts=[len(k)], merges_launches=False, gathers_keys=False, transfers=[]
    )
    with torch.no_grad():
        result = ring_forward(schedule, launches, q, k, v)
        return result.out, *ring_backward(schedule, launches, dout, q, k, v, result)


def assert_all_close(actual, expected, tolerance=TOLERANCE):
    for got, want in zip(actual, expected, strict=True):
        assert (got - want).norm() / want.norm() < tolerance


@pytest.mark.parametrize("long_kernels", [False, True] if ON_GPU else [False])
@pytest.mark.parametrize("dims", HEAD_DIMS)
@pytest.mark.parametrize(
    ("mask", "softcap"),
    [("causal", None), ("packed", None), ("window", None), ("blocks", None), ("rectangles", None), ("window", 2.0)],
)
def test_launches_equal_dense_attention(mask, softcap, dims, long_kernels):
    size = 2**18 if long_kernels else NEVER
    thresholds = KernelThresholds(
        cudnn_causal_scores=size, cudnn_unmasked_scores=size, flex_scores=size, cudnn_tile_queries=1024
    )
    generator = torch.Generator().manual_seed(0)
    scores = Scores(0.2, softcap)
    for length in (LENGTH, LENGTH + 131):
        low, high = make_ranges(mask, length, generator)
        *qkv, dout = random_inputs(length, dims, generator)
        exact_qkv = [x.double().requires_grad_() for x in qkv]
        out = dense_attention(*exact_qkv, low, high, scores)
        expected = [out, *torch.autograd.grad(out, exact_qkv, dout.double())]
        assert_all_close(run_kernels(*qkv, dout, low, high, scores, thresholds), expected)


@pytest.mark.parametrize(("mask", "softcap"), [("causal", None), ("blocks", None), ("window", 2.0)])
def test_matrix_products_equal_dense_attention_over_many_tiles(mask, softcap, monkeypatch):
    monkeypatch.setattr(products, "TILE_QUERIES", 96)
    monkeypatch.setattr(products, "TILE_SCORES", 4 * 96 * 128)
    generator = torch.Generator().manual_seed(0)
    scores = Scores(0.2, softcap)
    low, high = make_ranges(mask, 385, generator)
    *qkv, dout = random_inputs(385, (24, 16), generator)
    exact_qkv = [x.double().requires_grad_() for x in qkv]
    out = dense_attention(*exact_qkv, low, high, scores)
    kernel = products.Products(scores, low, high, DEVICE)
    with torch.compiler.set_stance("default" if ON_GPU else "force_eager"):
        result = kernel.forward(*qkv)
        actual = [result.out, *kernel.backward(dout, *qkv, result)]
    assert_all_close(actual, [out, *torch.autograd.grad(out, exact_qkv, dout.double())])


@pytest.mark.parametrize("mask", ["packed", "blocks"])
def test_dropout_differs_between_heads_and_is_the_same_in_backward(mask):
    generator = torch.Generator().manual_seed(0)
    scores = Scores(0.2, dropout=0.5)
    low, high = make_ranges(mask, LENGTH, generator)
    # All heads get the same inputs.
    q, k, v, dout = (x[:, :1].expand_as(x).contiguous() for x in random_inputs(LENGTH, (64, 64), generator))
    out, *_ = run_kernels(q, k, v, dout, low, high, scores)
    assert (out[:, 0] - out[:, 1]).norm() > 0.1 * out[:, 0].norm()

    # The output is linear in v, so the two products agree only if backward used forward's dropout mask.
    dout = v.repeat(1, 2, 1)
    out, _, _, dv = run_kernels(q, k, v, dout, low, high, scores)
    forward_product = (out.double() * dout).sum().item()
    backward_product = (dv.double() * v).sum().item()
    assert forward_product == pytest.approx(backward_product, rel=5e-3 if ON_GPU else 1e-5)


@pytest.mark.skipif(not ON_GPU, reason="FlexAttention and 16-bit products run on GPUs")
@pytest.mark.parametrize("dim", [64, 512])
def test_new_lengths_do_not_recompile(dim):
    generator = torch.Generator().manual_seed(0)
    for step, length in enumerate((2500, 3100, 4100, 700, 9000)):
        inputs = random_inputs(length, (dim, dim), generator)
        ranges = make_ranges("blocks", length, generator)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out, *_ = run_kernels(*inputs, *ranges, Scores(0.2), KernelThresholds(flex_scores=0))
        assert out.isfinite().all()


def test_merging_by_log_sum_exp_gives_the_softmax_over_all_keys():
    torch.manual_seed(0)
    scores = torch.randn(2, 5, 9)
    values = torch.randn(9, 2, 3)
    values[8] = 0  # a sink

    def attend(keys):
        out = torch.einsum("hqk,khd->qhd", scores[..., keys].softmax(-1), values[keys])
        return out, scores[..., keys].logsumexp(-1)

    out, lse = attend(slice(3))
    merge_into(out, lse, *attend(slice(3, 8)))
    merge_into(out, lse, None, scores[..., 8])
    torch.testing.assert_close((out, lse), attend(slice(9)))


@pytest.mark.parametrize(("max_heads", "kv_heads"), [(1, 2), (3, 1), (4, 4), (5, 2)])
@pytest.mark.parametrize("mask", ["packed", "blocks"])
def test_a_launch_gives_the_same_when_it_is_split_by_heads(mask, max_heads, kv_heads):
    generator = torch.Generator().manual_seed(0)
    problem = Problem(Scores(0.2), 8, (64, 64), DTYPE, DEVICE)
    launch = choose_kernels(*make_ranges(mask, LENGTH, generator), problem)[0]

    def random_tensor(span, num_heads):
        return torch.randn(span.stop - span.start, num_heads, 64, generator=generator).to(DEVICE, DTYPE)

    qkv = [random_tensor(launch.queries, 8), random_tensor(launch.keys, kv_heads), random_tensor(launch.keys, kv_heads)]
    dout = random_tensor(launch.queries, 8)

    def run(kernel):
        result = kernel.forward(*qkv)
        return [result.out, result.lse, *kernel.backward(dout, *qkv, result)]

    assert_all_close(run(launch.kernel), run(ByHeads(launch.kernel, max_heads)))


@pytest.mark.skipif(not ON_GPU, reason="needs 40 GiB of GPU memory")
@pytest.mark.parametrize(
    "case", ["varlen", "window", "soft cap", "cuDNN causal", "cuDNN unmasked", "flash unmasked", "wide"]
)
def test_kernels_past_two_to_the_31_elements(case):
    """Compare the first and the last queries with dense attention. The others have no gradient to add to the keys."""
    length = 2**19 + 2**13
    document_length = 2**13 if case == "cuDNN causal" else 2**10
    token = torch.arange(length)
    low = token // document_length * document_length
    high = token + 1
    thresholds = DEFAULT_THRESHOLDS
    if case == "window":
        low = low.maximum(token - 100)
    elif "unmasked" in case:
        low = torch.zeros_like(token)
        high = torch.full_like(token, 256)
        thresholds = KernelThresholds(cudnn_unmasked_scores=0 if case == "cuDNN unmasked" else NEVER)
    scores = Scores(0.09, softcap=2.0 if case == "soft cap" else None)
    queries = torch.cat([token[:512], token[-512:]])
    keys = torch.cat([token[:512], token[-document_length:]])

    dim = 512 if case == "wide" else 128
    q, k, v = (torch.randn(length, width // dim, dim, device=DEVICE, dtype=DTYPE) for width in (4096, 1024, 1024))
    dout = torch.zeros_like(q)
    dout[queries] = torch.randn_like(q[queries])
    out, dq, dk, dv = run_kernels(q, k, v, dout, low, high, scores, thresholds)

    exact_qkv = [x.float().requires_grad_() for x in (q[queries], k[keys], v[keys])]
    ranges = [torch.searchsorted(keys, bound[queries]) for bound in (low, high)]
    exact_out = dense_attention(*exact_qkv, *ranges, scores)
    expected = [exact_out, *torch.autograd.grad(exact_out, exact_qkv, dout[queries].float())]
    assert_all_close([out[queries], dq[queries], dk[keys], dv[keys]], expected, tolerance=1e-2)


@pytest.mark.skipif(not ON_GPU, reason="cuDNN runs on GPUs")
def test_cudnn_is_chosen_only_where_torch_would_allow_it(monkeypatch):
    def has_cudnn():  # a `Problem` caches its answer
        return Problem(Scores(0.1), 8, (128, 128), DTYPE, DEVICE).has_cudnn

    assert has_cudnn() == (torch.cuda.get_device_capability()[0] >= 9)
    torch.use_deterministic_algorithms(True)
    try:
        assert not has_cudnn()
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda _: False)
    assert not has_cudnn()
