import torch

from hf_cp_trainer.tensors import on_threads


def test_a_count_of_threads_overrides_the_one_around_it_and_is_undone():
    before = torch.get_num_threads()
    with on_threads(1):
        with on_threads(3):
            assert torch.get_num_threads() == 3
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == before
