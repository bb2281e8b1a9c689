"""Prefix trees, on the host: which tokens are shared, and which keys each of them sees."""

import random

import pytest
import torch
from trees import packed, padded, random_documents, words

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.layers.recurrent.tree import count_scanned_tokens
from hf_cp_trainer.media.division import Division
from hf_cp_trainer.plan.batch import segments_of
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.plan.tree import PrefixTree


def tree_of(batch, lookahead=None):
    return PrefixTree.find(segments_of(batch), [batch["input_ids"]], lookahead)


def random_tree(seed):
    draw = random.Random(seed)
    while True:
        documents = random_documents(draw, draw.randint(2, 9), longest_branch=12)
        batch = packed(documents)[0] if seed % 2 else padded(documents, left=draw.choice([0, 3]))
        if tree := tree_of(batch):
            return batch, tree


@pytest.mark.parametrize("seed", range(40))
def test_each_token_has_the_predecessors_that_it_has_in_its_document(seed):
    batch, tree = random_tree(seed)
    ids = batch["input_ids"].flatten()
    assert ids[tree.sources][tree.indices].equal(ids)
    assert tree.indices[tree.sources].equal(torch.arange(len(tree.sources)))
    in_batch = tree.batch.predecessors(torch.arange(len(ids)), 70)
    in_tree = tree.segments.predecessors(tree.indices, 70)
    assert in_tree.equal(tree.indices[in_batch].masked_fill(in_batch < 0, -1))


@pytest.mark.parametrize("seed", range(40))
def test_the_ranges_hold_each_key_of_a_window_once(seed):
    _, tree = random_tree(seed)
    length = tree.batch.shape[1]
    high = torch.arange(1, length + 1).expand(tree.batch.shape)
    low = (high - random.Random(seed).choice([3, 10, 1000])).maximum(tree.batch.begin)
    keys = torch.arange(len(tree.sources))
    seen = sum(((keys >= a[:, None]) & (keys < b[:, None])).long() for a, b in tree.split_key_ranges(low, high))
    for query, (first, stop) in enumerate(zip(low.flatten(), high.flatten(), strict=True)):
        start = query // length * length
        assert seen[tree.indices[query]].equal(tree.indices[start + first : start + stop].bincount(minlength=len(keys)))


def test_a_saving_under_a_tenth_makes_no_tree():
    draw = random.Random(0)
    prefix = words(draw, 19)
    assert tree_of(padded([prefix + [1] * 81, prefix + [2] * 81])) is None
    assert tree_of(padded([[*prefix, 5] + [1] * 80, [*prefix, 5] + [2] * 80])).saved_fraction == pytest.approx(0.1)


def test_common_padding_alone_makes_no_tree():
    assert tree_of(padded([[5, 6], [7, 8]], left=50)) is None


def test_a_fork_that_saves_little_is_left_out():
    draw = random.Random(0)
    prefix = words(draw, 200)
    tree = tree_of(padded([[*prefix, 7, 1, 1], [*prefix, 7, 2, 2], [*prefix, 8, 3, 3]]))
    assert tree.segments.parents.tolist() == [-1, 0, 0, 0]


def test_no_fork_lies_inside_a_block_that_attends_both_ways():
    batch = padded([[5] * 20 + [6] * 4 + [1] * 2, [5] * 20 + [6] * 4 + [2] * 2])
    lookahead = torch.zeros(2, 26, dtype=torch.long)
    lookahead[:, 20:] = torch.arange(5, -1, -1)
    assert tree_of(batch, lookahead).segments.cu_seqlens.tolist() == [0, 20, 26, 32]


def test_a_mask_that_differs_between_the_sequences_is_refused():
    tree = tree_of(padded([[5] * 9 + [1], [5] * 9 + [2]]))
    high = torch.arange(1, 11).expand(2, -1)
    with pytest.raises(ValueError, match="share_prefixes=False"):
        list(tree.split_key_ranges(torch.stack([high[0] * 0, high[0] - 1]), high))


def test_a_scan_that_takes_a_state_runs_a_prefix_once():
    batch = padded([[5] * 100 + [number] * 10 for number in range(8)])
    plan = ShardPlan.of(Group(torch.device("cpu")), segments_of(batch)).sharing(tree_of(batch))
    assert count_scanned_tokens(plan, takes_state=True) == 180
    assert count_scanned_tokens(plan, takes_state=False) == 880


@pytest.mark.parametrize("seed", range(60))
def test_the_runs_hold_each_distinct_item_once_and_make_up_all(seed):
    draw = random.Random(seed)
    items = [item for start in draw.choices(range(8), k=draw.randint(1, 5)) for item in range(start, start + 3)]
    originals = [items.index(item) for item in items]
    division = Division.of([1 + item for item in items], originals, draw.randint(1, 6))
    runs = [run for of_rank in division.runs for run in of_rank]
    assert [item for run in runs for item in run] == sorted(set(originals))
    assert [item for number in division.order for item in runs[number]] == originals
