"""What the loss is divided by."""

import pytest
import torch
from harness import draws

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.plan.scale import LossScale

ALONE = Group(torch.device("cpu"))


def test_micro_batches_add_up_to_the_mean_over_all_their_tokens():
    for rng in draws(20):
        losses = [torch.rand(rng.randint(0, 9), dtype=torch.float64) for _ in range(rng.randint(1, 4))] + [
            torch.ones(1)
        ]
        scale = LossScale.of_step([torch.zeros(len(x), dtype=torch.long) for x in losses], ALONE)
        sizes, want = [torch.tensor(len(x)) for x in losses], pytest.approx(torch.cat(losses).mean().item())
        assert sum(scale.from_sum(x.sum(), n) for x, n in zip(losses, sizes, strict=True)).item() == want
        averaged = scale.for_caller_dividing_by(len(losses))
        assert (
            sum(averaged.from_mean(x.mean(), n) for x, n in zip(losses, sizes, strict=True)).item() / len(losses)
            == want
        )


def test_a_merge_may_change_the_count_only_if_it_is_the_whole_steps():
    assert LossScale(5.0).after_merge(5, 8, ALONE) == LossScale(8.0)
    with pytest.raises(ValueError, match="count is already taken"):
        LossScale(9.0).after_merge(5, 8, ALONE)
