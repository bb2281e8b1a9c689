"""A batch passes through a file in memory unchanged, and that memory is freed."""

import time
from pathlib import Path

import torch

from hf_cp_trainer.integrations.accelerate.batch_files import BatchFile, map_batch


def collate(rows):
    return BatchFile.write({"pixel_values": torch.full((1000,), rows[0]), "name": "a"})


def is_mapped():
    return "hf_cp_batch" in Path("/proc/self/maps").read_text()


def test_any_batch_comes_back_as_it_was():
    tensors = [torch.tensor(True), torch.ones(0, 3), torch.arange(6).view(2, 3).T, torch.ones(3).bfloat16()]
    file = BatchFile.write({"tensors": tensors, "nested": {"sizes": [(1, 2)]}})
    torch.testing.assert_close(map_batch(file.path), {"tensors": tensors, "nested": {"sizes": [(1, 2)]}})


def test_a_workers_batch_outlives_its_file_and_is_freed_after_its_last_view():
    files = torch.utils.data.DataLoader([3, 5], num_workers=1, collate_fn=collate)
    views = [map_batch(file.path)["pixel_values"][:2] for file in files]
    time.sleep(1)
    assert torch.cat(views).tolist() == [3, 3, 5, 5] and is_mapped()
    views.clear()
    deadline = time.monotonic() + 10
    while is_mapped():
        assert time.monotonic() < deadline
        time.sleep(0.1)
