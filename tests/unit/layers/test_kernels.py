"""Every way of covering a mask with kernels gives dense attention's output and gradients.

It uses a GPU if there is one. Run it there with and without FlashAttention 4, which takes the place of other kernels.
"""

from types import SimpleNamespace

import pytest
import torch

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.attention.kernels import choice, cudnn
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.by_heads import ByHeads
from hf_cp_trainer.layers.attention.kernels.choice import Problem, choose_kernels
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.ring import ring_backward, ring_forward

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda", 0), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float32)
LENGTH = 2500 if ON_GPU else 150


def make_ranges(kind, length, rng):
    index = torch.arange(length)
    starts = (torch.rand(length, generator=rng) < 6 / length) & (kind != "causal")
    first = (index * starts).cummax(0).values
    block = length // 9
    return {
        "causal": (first, index + 1),
        "packed": (first, index + 1),
        "window": (first.maximum(index - block), index + 1),
        "blocks": (first, ((index // block + 1) * block).clamp(max=length).where(index // block % 2 == 1, index + 1)),
        "rectangles": (index // block * block, ((index // block + 1) * block).clamp(max=length)),
    }[kind]


def dense(q, k, v, low, high, scores):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) * scores.scale
    if scores.softcap:
        logits = (logits / scores.softcap).tanh() * scores.softcap
    key = torch.arange(len(k), device=DEVICE)
    hidden = (key < low.to(DEVICE)[:, None]) | (key >= high.to(DEVICE)[:, None])
    return torch.einsum("hqk,khd->qhd", logits.masked_fill(hidden, -torch.inf).softmax(-1), v)


def run(q, k, v, dout, low, high, scores):
    work = [choose_kernels(low, high, Problem(scores, q.shape[1], (k.shape[2], v.shape[2]), DTYPE, DEVICE))]
    schedule = SimpleNamespace(context=SimpleNamespace(ring=Group(DEVICE), gather_keys=False), key_counts=[len(k)])
    with torch.no_grad():
        result = ring_forward(schedule, work, q, k, v)
        return result[0], *ring_backward(schedule, work, dout, q, k, v, result)


def draw(length, dims, rng):
    shapes = [(4, dims[0]), (2, dims[0]), (2, dims[1]), (4, dims[1])]
    return [torch.randn(length, *shape, generator=rng).to(DEVICE, DTYPE) for shape in shapes]


@pytest.mark.parametrize("long_kernels", [False, True] if ON_GPU else [False])
@pytest.mark.parametrize(
    "dims", [(64, 64), (24, 12), *([(72, 72), (80, 80), (128, 128), (256, 256)] if ON_GPU else [])]
)
@pytest.mark.parametrize(
    ("kind", "softcap"),
    [("causal", None), ("packed", None), ("window", None), ("blocks", None), ("rectangles", None), ("window", 2.0)],
)
def test_launches_equal_dense_attention(kind, softcap, dims, long_kernels, monkeypatch):
    for threshold in ("CUDNN_SQUARE", "CUDNN_RECTANGLE", "FLEX_LEAST"):
        monkeypatch.setattr(choice, threshold, 2**18 if long_kernels else 2**62)
    monkeypatch.setattr(cudnn, "CUDNN_TILE", 1024)
    rng, scores = torch.Generator().manual_seed(0), Scores(0.2, softcap)
    for length in (LENGTH, LENGTH + 131):
        low, high = make_ranges(kind, length, rng)
        *inputs, dout = draw(length, dims, rng)
        exact = [x.double().requires_grad_() for x in inputs]
        out = dense(*exact, low, high, scores)
        wanted = out, *torch.autograd.grad(out, exact, dout.double())
        for got, want in zip(run(*inputs, dout, low, high, scores), wanted, strict=True):
            assert (got - want).norm() / want.norm() < (1e-2 if ON_GPU else 1e-5)


@pytest.mark.parametrize("kind", ["packed", "blocks"])
def test_dropout_differs_between_heads_and_is_redrawn_alike_in_backward(kind):
    rng = torch.Generator().manual_seed(0)
    low, high = make_ranges(kind, LENGTH, rng)
    q, k, v, dout = (x[:, :1].expand_as(x).contiguous() for x in draw(LENGTH, (64, 64), rng))
    out, _, _, dv = run(q, k, v, dout, low, high, Scores(0.2, dropout=0.5))
    assert (out[:, 0] - out[:, 1]).norm() > 0.1 * out[:, 0].norm()
    # The output is linear in v, so these agree only if backward used forward's mask.
    out, _, _, dv = run(q, k, v, dout := v.repeat(1, 2, 1), low, high, Scores(0.2, dropout=0.5))
    assert (out.double() * dout).sum().item() == pytest.approx(
        (dv.double() * v).sum().item(), rel=5e-3 if ON_GPU else 1e-5
    )


@pytest.mark.skipif(not ON_GPU, reason="FlexAttention runs on GPUs")
def test_new_lengths_do_not_recompile(monkeypatch):
    monkeypatch.setattr(choice, "FLEX_LEAST", 0)
    rng = torch.Generator().manual_seed(0)
    for step, length in enumerate((2500, 3100, 4100, 700, 9000)):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out, *_ = run(*draw(length, (64, 64), rng), *make_ranges("blocks", length, rng), Scores(0.2))
        assert out.isfinite().all()


def test_merging_by_log_sum_exp_gives_the_softmax_over_all_keys():
    torch.manual_seed(0)
    scores, values = torch.randn(2, 5, 9), torch.randn(9, 2, 3)
    values[8] = 0  # a sink

    def attend(keys):
        return torch.einsum("hqk,khd->qhd", scores[..., keys].softmax(-1), values[keys]), scores[..., keys].logsumexp(
            -1
        )

    out, lse = attend(slice(3))
    merge_into(out, lse, *attend(slice(3, 8)))
    merge_into(out, lse, None, scores[..., 8])
    torch.testing.assert_close((out, lse), attend(slice(9)))


@pytest.mark.parametrize(("most", "key_heads"), [(1, 2), (3, 1), (4, 4), (5, 2)])
@pytest.mark.parametrize("kind", ["packed", "blocks"])
def test_a_large_launch_is_split_by_heads(kind, most, key_heads):
    rng, scores = torch.Generator().manual_seed(0), Scores(0.2)
    problem = Problem(scores, 8, (64, 64), DTYPE, DEVICE)
    launch = choose_kernels(*make_ranges(kind, LENGTH, rng), problem)[0]
    sizes = [(launch.queries, 8), (launch.keys, key_heads), (launch.keys, key_heads), (launch.queries, 8)]
    *qkv, dout = (torch.randn(at.stop - at.start, n, 64, generator=rng).to(DEVICE, DTYPE) for at, n in sizes)
    results = []
    for kernel in (launch.kernel, ByHeads(launch.kernel, most)):
        result = kernel.forward(*qkv)
        results.append([*result[:2], *kernel.backward(dout, *qkv, result)])
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() / want.norm() < (1e-2 if ON_GPU else 1e-5)


@pytest.mark.skipif(not ON_GPU, reason="needs 40 GiB of GPU memory")
@pytest.mark.parametrize("kind", ["varlen", "window", "soft cap", "cuDNN squares", "rectangle", "flash rectangle"])
def test_kernels_past_two_to_the_31_elements(kind, monkeypatch):
    """The first and the last queries against dense attention. Others have no gradient, so they add none to the keys."""
    length, size, index = 2**19 + 2**13, 2**13 if kind == "cuDNN squares" else 2**10, torch.arange(2**19 + 2**13)
    low, high = index // size * size, index + 1
    if kind == "window":
        low = low.maximum(index - 100)
    elif "rectangle" in kind:
        low, high = torch.zeros_like(index), torch.full_like(index, 256)
        monkeypatch.setattr(choice, "CUDNN_RECTANGLE", 2**62 if "flash" in kind else 0)
    scores, ends = Scores(0.09, 2.0 if kind == "soft cap" else None), torch.cat([index[:512], index[-512:]])
    q, k, v = (torch.randn(length, heads, 128, device=DEVICE, dtype=DTYPE) for heads in (32, 8, 8))
    dout = torch.zeros_like(q)
    dout[ends] = torch.randn_like(q[ends])
    out, dq, dk, dv = run(q, k, v, dout, low, high, scores)
    keys = torch.cat([index[:512], index[-size:]])
    exact = [x.float().requires_grad_() for x in (q[ends], k[keys], v[keys])]
    want = dense(*exact, *(torch.searchsorted(keys, edge[ends]) for edge in (low, high)), scores)
    wanted = want, *torch.autograd.grad(want, exact, dout[ends].float())
    for got, want in zip((out[ends], dq[ends], dk[keys], dv[keys]), wanted, strict=True):
        assert (got - want).norm() / want.norm() < 1e-2


@pytest.mark.skipif(not ON_GPU, reason="cuDNN runs on GPUs")
def test_cudnn_is_chosen_only_where_torch_would_allow_it(monkeypatch):
    problem = Problem(Scores(0.1), 8, (128, 128), DTYPE, DEVICE)
    assert problem.has_cudnn == (torch.cuda.get_device_capability()[0] >= 9)
    torch.use_deterministic_algorithms(True)
    try:
        assert not problem.has_cudnn
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda _: False)
    assert not problem.has_cudnn
