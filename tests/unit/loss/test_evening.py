"""Which rank runs the head on each token."""

import torch
from harness import draws

from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.loss.logits.evaluate import evened


def test_tokens_stay_with_their_holders_unless_one_has_many_more():
    assert evened(torch.zeros(0, dtype=torch.long), 4, Thresholds()).tolist() == []
    assert not evened(torch.zeros(200, dtype=torch.long), 4, Thresholds()).any()
    nearly_even = torch.arange(4).repeat_interleave(torch.tensor([9000, 9000, 9000, 8000]))
    assert evened(nearly_even, 4, Thresholds()).equal(nearly_even)


def test_a_crowded_ranks_tokens_are_spread_evenly():
    for rng in draws():
        size = rng.randint(2, 9)
        holders = [rng.randrange(size)] * rng.randint(2000, 3000) + rng.choices(range(size), k=rng.randint(0, 999))
        rng.shuffle(holders)
        counts = evened(torch.tensor(holders), size, Thresholds()).bincount()
        assert len(counts) == size and counts.max() - counts.min() <= 1
