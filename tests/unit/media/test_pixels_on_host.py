"""Pixels that stay on the host act as an ordinary tensor does."""

import pytest
import torch

from hf_cp_trainer.distributed.on_host import OnHost

CPU = torch.device("cpu")


def test_operations_give_the_same_results():
    def use(x):
        x[1].mul_(2)
        x += 1
        cast = x.to(torch.bfloat16)
        results = [cast.flatten(0, 1)[torch.tensor([3, 0])] * 1, x.flatten(1).any(1), x.sum(0), x.tolist()]
        return results, cast.dtype

    pixels = torch.randn(3, 2, 4)
    on_host = OnHost.of(pixels.clone(), CPU)
    got, got_dtype = use(on_host)
    want, want_dtype = use(pixels)
    torch.testing.assert_close(got, want)
    assert got_dtype == want_dtype
    assert type(on_host.half()[1:].flatten(0, 1)) is OnHost


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "code",
    [
        "y = x.to(torch.bfloat16); y[:, 0] -= 1",
        "y = x.double(); x *= 2",
        "x += 1; y = x.double(); x[1] = 0",
        "y = x.transpose(0, 2).reshape(4, 6); x[2].zero_()",
        "y = x[1:2]; y.squeeze_(0); y.t_(); y[0] = 5",
        "y = x.view(torch.int32)",
    ],
)
def test_a_change_in_place_reaches_views_and_neither_casts_nor_the_data_set(code, mode):
    def run(x):
        variables = {"x": x}
        exec(code, globals(), variables)
        return variables["x"].clone(), variables["y"].clone()

    stored = torch.randn(4, 2, 4)
    before = stored.clone()
    with mode():
        got = run(OnHost.of(stored[1:], CPU))
        want = run(before[1:].clone())
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert stored.equal(before)
