"""Packs are full, balanced, seeded, and hold each row once."""

import math
import random
import time
from itertools import chain

import pytest

from hf_cp_trainer import PackingSampler

BUDGET = 131_072


def long_tailed(count, median=2000, budget=BUDGET):
    rng = random.Random(0)
    return [max(1, min(budget, round(median * rng.lognormvariate(0, 1.3)))) for _ in range(count)]


def filled_and_busy(lengths, budget):
    sampler = PackingSampler(lengths, budget, replicas=4)
    costs = list(map(sampler.cost, sampler))
    slowest = sum(max(costs[first : first + 4]) for first in range(0, len(costs), 4))
    return sum(lengths) / (len(sampler) * budget), sum(costs) / (4 * slowest)


@pytest.mark.parametrize(("median", "budget"), [(500, 32_768), (2000, BUDGET), (16000, BUDGET)])
def test_packs_are_full_and_replicas_busy(median, budget):
    filled, busy = filled_and_busy(long_tailed(10_000, median, budget), budget)
    assert filled >= 0.97 and busy >= 0.9


def test_a_short_epoch_takes_the_fewest_steps_that_hold_its_tokens():
    """These rows fill 22.1 steps. No sampler that uses each row once can fill 23 by more than 96.3%."""
    lengths = long_tailed(10_000, 500)
    steps = sum(lengths) / (4 * BUDGET)
    filled, busy = filled_and_busy(lengths, BUDGET)
    assert filled == pytest.approx(steps / math.ceil(steps)) and busy >= 0.9


def test_ten_times_the_rows_take_about_ten_times_as_long():
    def seconds(lengths):
        start = time.process_time()
        list(PackingSampler(lengths, BUDGET, replicas=4))
        return time.process_time() - start

    few, many = (min(seconds(lengths) for _ in range(2)) for lengths in map(long_tailed, (10_000, 100_000)))
    assert many < 25 * few


@pytest.mark.parametrize("seed", range(20))
def test_each_row_is_used_once_within_the_budget(seed):
    rng = random.Random(seed)
    lengths, replicas = [rng.randint(1, 50) for _ in range(rng.randint(1, 60))], rng.randint(1, 5)
    packs = list(sampler := PackingSampler(lengths, 50, replicas, seed))
    assert (
        sorted(chain(*packs)) == list(range(len(lengths))) and len(packs) == len(sampler) and not len(packs) % replicas
    )
    assert all(sum(lengths[row] for row in pack) <= 50 for pack in packs)
    assert packs == list(PackingSampler(lengths, 50, replicas, seed))


def test_each_epoch_has_its_own_order():
    sampler = PackingSampler(long_tailed(1000), BUDGET, replicas=2)
    first = list(sampler)
    sampler.set_epoch(1)
    assert list(sampler) != first and sorted(sampler) == sorted(first)


def test_a_row_over_the_budget_is_refused():
    with pytest.raises(ValueError, match="The longest row has 9 tokens"):
        PackingSampler([9], 8)
