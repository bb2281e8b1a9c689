"""Seeded properties of masks as ranges of keys."""

import pytest
import torch
from harness import draws
from transformers import masking_utils

from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.plan.boundaries import read_segments


def dense_mask_from_ranges(function, segments):
    """Return the `[queries, keys]` mask of a batch of one sequence, as its ranges of keys describe it."""
    mask = Mask(
        function, shape=(segments.shape[0], 1, segments.shape[1], segments.shape[1]), padding=None, is_local=False
    )
    low, high = mask.key_ranges(segments, torch.device("cpu"))
    key = torch.arange(segments.shape[1])
    return (key >= low.T) & (key < high.T)


def dense_mask_from_function(function, length):
    token = torch.arange(length)
    return function(0, 0, token[:, None], token[None]).expand(length, length)


def test_ranges_equal_the_models_mask_within_each_document():
    for rng in draws():
        lengths = [rng.randint(1, 30) for _ in range(rng.randint(1, 4))]
        window = rng.randint(1, 12)
        functions = [
            masking_utils.causal_mask_function,
            masking_utils.bidirectional_mask_function,
            masking_utils.sliding_window_causal_mask_function(window),
            masking_utils.chunked_causal_mask_function(window, torch.zeros(1, dtype=torch.long)),
        ]
        function = rng.choice(functions)
        position_ids = torch.cat([torch.arange(length) for length in lengths])[None]
        segments = read_segments({"position_ids": position_ids}, (1, sum(lengths)))
        expected = torch.block_diag(*(dense_mask_from_function(function, length) for length in lengths))
        assert dense_mask_from_ranges(function, segments).equal(expected)


def test_a_mask_with_gaps_is_refused():
    def dilated(sequence, head, query, key):
        return (key <= query) & ((query - key) % 2 == 0)

    with pytest.raises(ValueError, match="unbroken range"):
        dense_mask_from_ranges(dilated, read_segments({}, (1, 40)))


def test_any_blocks_and_padding_give_the_models_mask_or_are_refused():
    length = 600
    num_refused = 0
    for rng in draws():
        block_ids = torch.full((1, length), -1)
        for start in rng.sample(range(0, length, 5), 2):  # so short that a sample of the queries would miss them
            block_ids[0, start : start + rng.randint(1, 4)] = rng.randint(0, 1)
        non_padding = torch.ones(1, length, dtype=torch.bool)
        non_padding[0, rng.randint(500, length) :] = False
        non_padding[0, : rng.choice([0, 40])] = False
        block_ids[~non_padding] = rng.randint(-1, 0)
        overlay = masking_utils.blockwise_overlay(block_ids)
        function = masking_utils.or_masks(masking_utils.causal_mask_function, overlay)
        segments = read_segments({"attention_mask": non_padding}, (1, length))

        expected = dense_mask_from_function(function, length)[:, non_padding[0]]
        has_gaps = (expected[:, 1:] & ~expected[:, :-1]).any()
        if has_gaps:
            num_refused += 1
            with pytest.raises(ValueError, match="unbroken range"):
                dense_mask_from_ranges(function, segments)
        else:
            assert dense_mask_from_ranges(function, segments)[:, non_padding[0]].equal(expected)
    assert 10 < num_refused < 50
