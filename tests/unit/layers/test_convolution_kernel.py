"""The convolution's Triton kernels equal the PyTorch form. Without a GPU, Triton interprets them."""

import pytest
import torch
from torch.nn import functional as F

from hf_cp_trainer.layers.recurrent.convolution import _convolve_with_halo
from hf_cp_trainer.layers.recurrent.convolution_kernel import convolve_with_silu

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def assert_close(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert (got - want).norm() <= tolerance * want.norm()


@pytest.mark.parametrize(
    ("length", "channels", "taps", "has_bias", "trains"),
    [(70, 144, 4, True, True), (32, 128, 4, True, False), (2, 13, 4, False, True), (31, 16, 2, False, False)],
)
def test_output_and_gradients_of_packed_documents(length, channels, taps, has_bias, trains):
    torch.manual_seed(0)
    wide, dout = torch.randn(2, 3, length, channels + 16, device=DEVICE)[..., 8:-8]
    x = wide.requires_grad_()
    halo = torch.randn(3, taps - 1, channels, device=DEVICE, requires_grad=True)
    weight = torch.randn(channels, taps, device=DEVICE, requires_grad=trains)
    bias = torch.randn(channels, device=DEVICE, requires_grad=trains) if has_bias else None
    offsets = (torch.arange(length, device=DEVICE) + torch.tensor([[0], [1], [9]], device=DEVICE)) % 19
    leaves = [x for x in (x, halo, weight, bias) if x is not None and x.requires_grad]
    actual = convolve_with_silu(x, halo, offsets, weight, bias)
    expected = _convolve_with_halo(x, halo, offsets, weight, bias, F.silu, 1)
    assert_close(*([out, *torch.autograd.grad(out, leaves, dout)] for out in (actual, expected)), 1e-5)


@pytest.mark.skipif(not ON_GPU, reason="needs 24 GiB of GPU memory")
def test_past_two_to_the_31_elements():
    """The last tokens are a document of their own, so they can be compared alone."""
    length, channels, last = 2**17 + 300, 2**13, 100
    x = torch.randn(2, length, channels, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    halo = torch.randn_like(x[:, :3])
    weight = torch.randn(channels, 4, device=DEVICE, dtype=torch.bfloat16)
    offsets = (torch.arange(length, device=DEVICE) % (length - last)).repeat(2, 1)
    out = convolve_with_silu(x, halo, offsets, weight, None)
    (dx,) = torch.autograd.grad(out, x, x.detach())
    end = x.detach()[:, -last:].float().requires_grad_()
    expected = _convolve_with_halo(end, halo.float(), offsets[:, -last:], weight, None, F.silu, 1)
    assert_close([out[:, -last:], dx[:, -last:]], [expected, *torch.autograd.grad(expected, end, end.detach())], 1e-2)
