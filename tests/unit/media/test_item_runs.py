"""Cutting a tower's items into runs, and putting the runs' entries together again."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

from hf_cp_trainer import Items
from hf_cp_trainer.media.outputs import entry_lengths
from hf_cp_trainer.media.shares import cost_of, split_evenly


def test_the_runs_cover_all_items_and_are_nearly_even():
    generator = torch.Generator().manual_seed(0)
    for count in range(1, 40):
        costs = torch.randint(1, 50, (count,), generator=generator).tolist()
        num_runs = 1 + count % 7
        runs = split_evenly(costs, num_runs)
        assert len(runs) == num_runs
        assert [item for run in runs for item in run] == list(range(count))
        assert len([run for run in runs if run]) == min(count, num_runs)
        assert max(sum(costs[item] for item in run) for run in runs) <= sum(costs) / num_runs + max(costs)


@pytest.mark.parametrize("seed", range(20))
def test_entries_do_not_depend_on_how_the_frames_were_shared(seed):
    draw = random.Random(seed)
    videos = [(draw.randint(1, 9), 4 * draw.randint(1, 6)) for _ in range(draw.randint(1, 4))]
    costs = [patches for frames, patches in videos for _ in range(frames)]
    items = Items(costs, lambda start, stop: {}, entries=[frames for frames, _ in videos])

    # Each run gives one entry, with a feature for every four patches.
    lengths_by_run = [cost_of(items, run) // 4 for run in split_evenly(costs, draw.randint(1, 8))]
    assert entry_lengths(items, lengths_by_run) == [frames * patches // 4 for frames, patches in videos]

    # Each frame gives one entry, of any length.
    lengths_by_frame = [draw.randint(1, 9) for _ in costs]
    video_bounds = pairwise(accumulate(items.entries, initial=0))
    assert entry_lengths(items, lengths_by_frame) == [sum(lengths_by_frame[start:stop]) for start, stop in video_bounds]
