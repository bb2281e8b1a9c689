from functools import partial

import pytest
import torch
from harness import draws

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.on_host import OnHost
from hf_cp_trainer.media.lazy_rows import LazyRows
from hf_cp_trainer.media.routing import Replicated, RowTable

CPU, WIDTH = torch.device("cpu"), 5
MASK = torch.tensor([[1, 0, 1, 0, 0, 1], [0, 1, 1, 0, 0, 0]]).bool()
# Each leaves `x` as `[2, 6, WIDTH]`. `y` is `[5, WIDTH]`.
BY_ROWS = [
    "x = x.masked_scatter(MASK[..., None].expand_as(x), torch.cat(y.split([2, 3])).to(x.device, x.dtype))",
    "x = x.clone(); x[MASK] = y",
    "x = x.clone(); flat = x.view(-1, WIDTH); flat[2:7, :] = y",
    "z = torch.zeros_like(x); z[MASK] = y[torch.tensor([4, 3, 2, 1, 0])]; x = torch.where(MASK[..., None], z, x)",
    "x = torch.stack(x.unbind(0)[::-1]).double().float()",
    "z = y.new_zeros(MASK.sum(), WIDTH); z[1:] = y[:4]; y = z",
    "y = torch.cat([y[:4], torch.ones(1, WIDTH)])",
]
OTHERS = ["x = x * 2", "x = x.clone(); x[0].mul_(3)", "y = y.flip(1)", "x = x.clone(); row = x[1]; x += 1; y = row[:5]"]


def test_a_merge_gives_the_values_and_gradients_of_real_rows():
    for draw in draws(80):
        steps = draw.choices(BY_ROWS + OTHERS * draw.randint(0, 1), k=4)
        sources = torch.randn(2, 6, WIDTH, requires_grad=True), torch.randn(5, WIDTH, requires_grad=True)
        gathered, results = [], []
        table = RowTable(Group(CPU), gathered.append)
        takes = [Replicated(table.cp, partial(x.flatten(0, -2).index_select, 0)) for x in sources]
        lazies = [LazyRows.of(table, take, x.shape, x.dtype) for take, x in zip(takes, sources, strict=True)]
        for x, y in (sources, lazies):
            names = {"x": x, "y": y}
            exec("\n".join(steps), globals(), names)
            was_gathered = bool(gathered)
            loss = names["x"].sin().sum() + (names["y"] * torch.arange(5.0)[:, None]).cos().sum()
            results.append((names["x"] + 0, torch.autograd.grad(loss, sources, materialize_grads=True)))
        torch.testing.assert_close(*results, msg=str(steps))
        assert not was_gathered or set(steps) & set(OTHERS), steps


def test_media_on_the_host_act_as_a_tensor():
    def use(x):
        x[1].mul_(2)
        x += 1
        cast = x.to(torch.bfloat16)
        return cast.flatten(0, 1)[torch.tensor([3, 0])] * 1, x.flatten(1).any(1), x.sum(0), x.tolist(), cast.dtype

    pixels = torch.randn(3, 2, 4)
    lazy = OnHost.of(pixels.clone(), CPU)
    got, want = use(lazy), use(pixels)
    torch.testing.assert_close(got[:4], want[:4])
    assert got[4] == want[4] and type(lazy.half()[1:].flatten(0, 1)) is OnHost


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
    stored, results = torch.randn(4, 2, 4), []
    before = stored.clone()
    with mode():
        for x in (OnHost.of(stored[1:], CPU), before[1:].clone()):
            names = {"x": x}
            exec(code, globals(), names)
            results.append([names[name].clone() for name in "xy"])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert stored.equal(before)
