"""A video row for Qwen3-VL, and pixels that stay on the host."""

import torch
from zoo import END, START, VIDEO

from hf_cp_trainer.distributed import on_host
from hf_cp_trainer.integrations.accelerate import collation


def video(frames, seed=0):
    ids = torch.tensor([[*[START, *[VIDEO] * 4, END] * frames, *range(10, 20)]])
    return {
        "input_ids": ids, "labels": ids.masked_fill(ids > 240, -100), "mm_token_type_ids": 2 * (ids == VIDEO),
        "pixel_values_videos": torch.randn(16 * frames, 96, generator=torch.Generator().manual_seed(seed)),
        "video_grid_thw": torch.tensor([[frames, 4, 4]]),
    }  # fmt: skip


def as_on_a_gpu():
    """Leave all media on the host, as large ones are."""
    stays, on_host.MIN_BYTES = on_host.stays_on_host, 0
    on_host.stays_on_host = collation.stays_on_host = lambda key, x, _: stays(key, x, torch.device("cuda"))
