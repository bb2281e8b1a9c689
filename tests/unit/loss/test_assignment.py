"""Which rank runs the head on each token."""

import torch
from harness import draws

from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.loss.logits.assignment import assign_ranks


def test_tokens_stay_with_their_holders_unless_one_has_many_more():
    assert assign_ranks(torch.zeros(0, dtype=torch.long), 4, Thresholds()).tolist() == []
    assert not assign_ranks(torch.zeros(200, dtype=torch.long), 4, Thresholds()).any()
    nearly_even = torch.arange(4).repeat_interleave(torch.tensor([9000, 9000, 9000, 8000]))
    assert assign_ranks(nearly_even, 4, Thresholds()).equal(nearly_even)


def test_a_crowded_ranks_tokens_are_spread_evenly():
    for rng in draws():
        cp_size = rng.randint(2, 9)
        holders = [rng.randrange(cp_size)] * rng.randint(2000, 3000) + rng.choices(
            range(cp_size), k=rng.randint(0, 999)
        )
        rng.shuffle(holders)
        counts = assign_ranks(torch.tensor(holders), cp_size, Thresholds()).bincount()
        assert len(counts) == cp_size and counts.max() - counts.min() <= 1
