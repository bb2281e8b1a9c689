"""Random merges on lazy embeddings, against the same on ordinary tensors."""

from functools import partial

import torch
from harness import draws

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.media.lazy_embeddings import LazyEmbeddings
from hf_cp_trainer.media.vectors import ReplicatedVectors, VectorTable

WIDTH = 5
MASK = torch.tensor([[1, 0, 1, 0, 0, 1], [0, 1, 1, 0, 0, 0]]).bool()
# In each step of a merge, `x` is and stays the `[2, 6, WIDTH]` embeddings, and `y` the `[5, WIDTH]` features.
STEPS_THAT_MOVE_VECTORS = [
    "x = x.masked_scatter(MASK[..., None].expand_as(x), torch.cat(y.split([2, 3])).to(x.device, x.dtype))",
    "x = x.clone(); x[MASK] = y",
    "x = x.clone(); flat = x.view(-1, WIDTH); flat[2:7, :] = y",
    "z = torch.zeros_like(x); z[MASK] = y[torch.tensor([4, 3, 2, 1, 0])]; x = torch.where(MASK[..., None], z, x)",
    "x = torch.stack(x.unbind(0)[::-1]).double().float()",
    "z = y.new_zeros(MASK.sum(), WIDTH); z[1:] = y[:4]; y = z",
    "y = torch.cat([y[:4], torch.ones(1, WIDTH)])",
]
STEPS_THAT_NEED_VALUES = [
    "x = x * 2",
    "x = x.clone(); x[0].mul_(3)",
    "y = y.flip(1)",
    "x = x.clone(); view = x[1]; x += 1; y = view[:5]",
]


def as_lazy(table, x):
    source = ReplicatedVectors(table.cp, partial(x.flatten(0, -2).index_select, 0))
    return LazyEmbeddings.of(table, source, x.shape, x.dtype)


def merge(steps, x, y):
    variables = {"x": x, "y": y}
    exec("\n".join(steps), globals(), variables)
    return variables["x"], variables["y"]


def values_and_gradients(x, y, leaves):
    loss = x.sin().sum() + (y * torch.arange(5.0)[:, None]).cos().sum()
    return x + 0, torch.autograd.grad(loss, leaves, materialize_grads=True)


def test_a_lazy_merge_gives_the_values_and_gradients_of_an_ordinary_one():
    for draw in draws(80):
        may_need_values = draw.randint(0, 1)
        choices = STEPS_THAT_MOVE_VECTORS + STEPS_THAT_NEED_VALUES if may_need_values else STEPS_THAT_MOVE_VECTORS
        steps = draw.choices(choices, k=4)
        leaves = [torch.randn(2, 6, WIDTH, requires_grad=True), torch.randn(5, WIDTH, requires_grad=True)]
        gathering_operations = []
        table = VectorTable(Group(torch.device("cpu")), gathering_operations.append)

        merged = merge(steps, *(as_lazy(table, x) for x in leaves))
        if set(steps).isdisjoint(STEPS_THAT_NEED_VALUES):
            assert not gathering_operations, steps
        want = values_and_gradients(*merge(steps, *leaves), leaves)
        torch.testing.assert_close(values_and_gradients(*merged, leaves), want, msg=str(steps))
