"""Seeded properties of masks as ranges of keys."""

import pytest
import torch
from harness import draws
from transformers import masking_utils

from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.plan.boundaries import read_segments

CPU = torch.device("cpu")


def test_ranges_equal_the_models_mask_within_each_document():
    for rng in draws():
        sizes, width = [rng.randint(1, 30) for _ in range(rng.randint(1, 4))], rng.randint(1, 12)
        function = rng.choice([
            masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function,
            masking_utils.sliding_window_causal_mask_function(width),
            masking_utils.chunked_causal_mask_function(width, torch.zeros(1, dtype=torch.long)),
        ])  # fmt: skip
        places, key = [torch.arange(size) for size in sizes], torch.arange(sum(sizes))
        want = torch.block_diag(*(function(0, 0, x[:, None], x[None]).expand(len(x), len(x)) for x in places))
        documents = read_segments({"position_ids": torch.cat(places)[None]}, (1, len(key)))
        low, high = Mask(function, (), None, False).key_ranges(documents, CPU)
        assert ((key >= low.T) & (key < high.T)).equal(want)


def test_a_mask_with_gaps_is_refused():
    def dilated(row, head, query, key):
        return (key <= query) & ((query - key) % 2 == 0)

    with pytest.raises(ValueError, match="unbroken range"):
        Mask(dilated, (), None, False).key_ranges(read_segments({}, (1, 40)), CPU)


def test_any_blocks_and_padding_give_the_models_mask_or_are_refused():
    refused = 0
    for rng in draws():
        blocks, real = torch.full((1, 600), -1), torch.ones(1, 600, dtype=torch.bool)
        for start in rng.sample(range(0, 600, 5), 2):  # too short for a sample of the queries to meet
            blocks[0, start : start + rng.randint(1, 4)] = rng.randint(0, 1)
        real[0, rng.randint(500, 600) :] = real[0, : rng.choice([0, 40])] = False
        blocks[~real] = rng.randint(-1, 0)
        function = masking_utils.or_masks(masking_utils.causal_mask_function, masking_utils.blockwise_overlay(blocks))
        key = torch.arange(600)
        want = function(0, 0, key[:, None], key[None])[:, real[0]]
        has_gaps = bool((want[:, 1:] & ~want[:, :-1]).any())
        mask, documents = Mask(function, (), None, False), read_segments({"attention_mask": real}, (1, 600))
        if has_gaps:
            refused += 1
            with pytest.raises(ValueError, match="unbroken range"):
                mask.key_ranges(documents, CPU)
        else:
            low, high = mask.key_ranges(documents, CPU)
            assert ((key >= low.T) & (key < high.T))[:, real[0]].equal(want)
    assert 10 < refused < 50
