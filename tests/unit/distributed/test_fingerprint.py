"""Noticing that two batches differ."""

import torch
import transformers
from harness import text

from hf_cp_trainer.distributed.batches import fingerprint


def test_fingerprint_sees_changed_and_moved_values():
    rng = torch.Generator().manual_seed(0)
    for size in (2, 509, 5000):
        x = torch.randperm(size, generator=rng)
        marks = {fingerprint([{"x": y}]) for y in (x, x.clone(), x.flip(0), x.roll(509) + 0, x + (x == 1), x[None])}
        assert len(marks) == {2: 4, 509: 4, 5000: 5}[size]


def test_fingerprint_looks_inside_nested_batches():
    assert len({fingerprint([{"a": transformers.BatchEncoding(text(9, seed))}]) for seed in (0, 1)}) == 2
