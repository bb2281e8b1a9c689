import pytest
import torch

from hf_cp_trainer.media.division import candidates, proven, trials


def zero_weight_mixing(x):
    return x + 0 * x.mean(0)


TOWERS = {
    "apart": (lambda x: x.tanh(), True),
    "mixes through a weight that is still zero": (zero_weight_mixing, False),
    "knows each item's place": (lambda x: x + torch.arange(len(x))[:, None, None], False),
    "adds a row at the end": (lambda x: torch.cat([x, x[:1] * 0]), False),
    "takes only whole batches": (lambda x: x.view(5, 4, 3), False),
}


@pytest.mark.parametrize("name", TOWERS)
def test_only_a_tower_that_keeps_items_apart_is_divided(name):
    (tower, is_apart), arguments = TOWERS[name], {"pixels": torch.randn(5, 4, 3)}
    (split,) = candidates(arguments)
    found = proven(split, lambda pixels: {"pooler_output": tower(pixels)}, arguments, "pixels", [])
    assert (found is not None) == is_apart


def test_a_video_is_tried_by_frames_before_it_is_tried_whole():
    arguments = {"pixels": torch.randn(20, 3), "grid": torch.tensor([[3, 2, 2], [2, 2, 2]])}
    assert [len(split(arguments).costs) for split in candidates(arguments)][:2] == [5, 2]


def test_a_tower_that_pads_to_the_longest_item_fails_on_two_that_differ():
    def tower(sound, lengths):
        return sound[:, : lengths.max()]

    arguments = {"sound": torch.randn(5, 4, 3), "lengths": torch.tensor([4, 4, 4, 4, 2])}
    (split,) = candidates(arguments)
    spans = trials(split(arguments), arguments).values()
    assert [proven(split, tower, arguments, "sound", [], span) is not None for span in spans] == [True, False]
