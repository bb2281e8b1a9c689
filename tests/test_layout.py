"""Seeded properties of layouts, documents, masks and head splits."""

import random

import pytest
import torch
from transformers import masking_utils

from hf_cp_trainer.attention.masks import Mask
from hf_cp_trainer.documents import read_documents
from hf_cp_trainer.heads import HeadSplit
from hf_cp_trainer.layout import Layout

CPU = torch.device("cpu")


def draws(count=60):
    return [random.Random(seed) for seed in range(count)]


def test_cut_and_join_are_inverse_and_causal_work_is_even():
    for rng in draws():
        rows, length, size = rng.randint(1, 3), rng.randint(1, 90), rng.randint(1, 8)
        x = torch.arange(rows * length).view(rows, length)
        layouts = [Layout(rows, length, size, rank) for rank in range(size)]
        parts = torch.stack([layout.cut(x, fill=-1) for layout in layouts])
        assert layouts[0].join(parts).equal(x)
        assert (parts == -1).sum() == rows * (layouts[0].padded - length) < rows * 2 * size
        assert len(layouts[0].columns.sum(1).unique()) == 1


def test_every_way_to_mark_documents_agrees():
    for rng in draws():
        sizes = torch.tensor([rng.choice([1, 1, 2, 7, 33]) for _ in range(rng.randint(1, 6))])
        ids, edges = torch.repeat_interleave(sizes)[None], torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        positions = torch.arange(ids.numel()) - edges[ids]
        forms = {"position_ids": positions, "cu_seq_lens_q": edges, "seq_idx": ids}
        for batch in (forms, *({key: value} for key, value in forms.items())):
            documents = read_documents(batch, ids.shape)
            assert (
                documents.ids.equal(ids) and documents.offsets.equal(positions) and documents.end.equal(edges[ids + 1])
            )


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
        documents = read_documents({"position_ids": torch.cat(places)[None]}, (1, len(key)))
        low, high = Mask(function, (), None, False).spans(documents, CPU)
        assert ((key >= low.T) & (key < high.T)).equal(want)


def test_a_mask_with_gaps_is_refused():
    def dilated(row, head, query, key):
        return (key <= query) & ((query - key) % 2 == 0)

    with pytest.raises(ValueError, match="unbroken range"):
        Mask(dilated, (), None, False).spans(read_documents({}, (1, 40)), CPU)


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
        mask, documents = Mask(function, (), None, False), read_documents({"attention_mask": real}, (1, 600))
        if has_gaps:
            refused += 1
            with pytest.raises(ValueError, match="unbroken range"):
                mask.spans(documents, CPU)
        else:
            low, high = mask.spans(documents, CPU)
            assert ((key >= low.T) & (key < high.T))[:, real[0]].equal(want)
    assert 10 < refused < 50


def test_heads_keep_their_keys_and_collect_is_the_adjoint():
    for rng in draws():
        groups, run, slots = rng.randint(1, 5), rng.randint(1, 4), rng.randint(1, 8)
        split = HeadSplit(groups * run, slots)
        queries, keys = split.spread(torch.arange(groups * run)[None] // run), split.spread(torch.arange(groups)[None])
        served = keys.repeat_interleave(queries.shape[2] // keys.shape[2], 2)
        assert served.flatten()[: split.heads].equal(queries.flatten()[: split.heads])
        x = torch.randn(3, groups, generator=torch.Generator().manual_seed(0), requires_grad=True)
        spread = split.spread(x)
        torch.testing.assert_close(split.collect(spread.detach(), groups), torch.autograd.grad(spread, x, spread)[0])
