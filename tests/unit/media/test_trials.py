"""Which towers pass the trial of a splitter."""

import pytest
import torch

from hf_cp_trainer.media.trials import candidate_splitters, choose_trials, try_splitter

# Each takes `[items, tokens, width]`.
FAILING_TOWERS = {
    "mixes through a weight that is still zero": lambda x: x + 0 * x.mean(0),
    "knows each item's place": lambda x: x + torch.arange(len(x))[:, None, None],
    "adds an item at the end": lambda x: torch.cat([x, x[:1] * 0]),
    "takes only all five items": lambda x: x.view(5, 4, 3),
}


def passes_trial(tower):
    arguments = {"pixels": torch.randn(5, 4, 3)}
    (splitter,) = candidate_splitters(arguments)
    return try_splitter(splitter, lambda pixels: {"pooler_output": tower(pixels)}, arguments, "pixels", []) is not None


def test_a_tower_that_treats_each_item_alone_passes():
    assert passes_trial(torch.tanh)


@pytest.mark.parametrize("name", FAILING_TOWERS)
def test_any_other_tower_fails(name):
    assert not passes_trial(FAILING_TOWERS[name])


def test_frames_are_tried_as_items_before_videos_are():
    arguments = {"pixels": torch.randn(20, 3), "grid": torch.tensor([[3, 2, 2], [2, 2, 2]])}
    item_counts = [len(splitter(arguments).costs) for splitter in candidate_splitters(arguments)]
    assert item_counts[:2] == [5, 2]


def test_a_tower_that_pads_to_the_longest_item_fails_on_two_that_differ():
    def tower(audio, lengths):
        return audio[:, : lengths.max()]

    arguments = {"audio": torch.randn(5, 4, 3), "lengths": torch.tensor([4, 4, 4, 4, 2])}
    (splitter,) = candidate_splitters(arguments)
    trials = choose_trials(splitter(arguments), arguments)
    assert try_splitter(splitter, tower, arguments, "audio", [], trials["first"]) is not None
    assert try_splitter(splitter, tower, arguments, "audio", [], trials["unequal"]) is None
