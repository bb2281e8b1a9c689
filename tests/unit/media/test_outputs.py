import random
from itertools import accumulate, pairwise

import pytest

from hf_cp_trainer import Items
from hf_cp_trainer.media.outputs import entry_sizes
from hf_cp_trainer.media.shares import balance


@pytest.mark.parametrize("seed", range(20))
def test_entries_do_not_depend_on_how_the_frames_were_shared(seed):
    draw = random.Random(seed)
    videos = [(draw.randint(1, 9), 4 * draw.randint(1, 6)) for _ in range(draw.randint(1, 4))]
    costs = [patches for frames, patches in videos for _ in range(frames)]
    items = Items(costs, lambda *_: {}, entries=[frames for frames, _ in videos])
    by_rank = [sum(costs[a:b]) // 4 for a, b in pairwise(balance(costs, draw.randint(1, 8)))]
    assert entry_sizes(items, by_rank) == [frames * patches // 4 for frames, patches in videos]

    by_frame = [draw.randint(1, 9) for _ in costs]
    spans = pairwise(accumulate(items.entries, initial=0))
    assert entry_sizes(items, by_frame) == [sum(by_frame[a:b]) for a, b in spans]
