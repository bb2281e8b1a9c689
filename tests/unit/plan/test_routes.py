"""Seeded properties of plans and their routes. All ranks are simulated in one process, with no process group."""

import pytest
import torch
from harness import draws
from scenarios import Contiguous

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.plan.layout import Zigzag
from hf_cp_trainer.plan.route import AllToAllInOrder, Gather
from hf_cp_trainer.plan.segments import NONE, Segments
from hf_cp_trainer.plan.shard_plan import ShardPlan

CPU = torch.device("cpu")


def random_segments(rng, branches=False):
    batch_size, length = rng.randint(1, 3), rng.randint(1, 70)
    starts = torch.tensor([[i > 0 and rng.random() < 0.1 for i in range(length)] for _ in range(batch_size)])
    count = batch_size + int(starts.sum())
    parents = torch.tensor([rng.randrange(NONE, segment) for segment in range(count)]) if branches else None
    return Segments(torch.ones_like(starts), starts, parents)


def plans_of(segments, size, layout):
    return [ShardPlan.of(Group(CPU, rank=rank, size=size), segments, layout) for rank in range(size)]


def context_of(segments, token):
    """The flat indices of all that a token comes after, the slow way."""
    edges, segment = segments.cu_seqlens.tolist(), int(segments.ids.flatten()[token])
    before = list(range(edges[segment], token))
    while segments.parents is not None and (segment := int(segments.parents[segment])) != NONE:
        before = [*range(edges[segment], edges[segment + 1]), *before]
    return before


def run_all(routes, inputs):
    """Do by hand what the routes' all-to-all would."""
    size, leaving = len(routes), [route.outgoing.apply(x) for route, x in zip(routes, inputs, strict=True)]
    results = []
    for rank, route in enumerate(routes):
        counts = [getattr(other.exchange, "send_counts", None) for other in routes]
        parts = [(x.split(n) if n else x.chunk(size))[rank] for x, n in zip(leaving, counts, strict=True)]
        assert getattr(route.exchange, "receive_counts", None) in (None, list(map(len, parts)))
        arrived = torch.cat(parts)
        if isinstance(route.exchange, AllToAllInOrder):
            places = torch.tensor(route.exchange.places).flatten()
            arrived = arrived.view(len(places), -1)[places.argsort()].flatten()
        results.append(route.incoming.apply(arrived))
    return results


@pytest.mark.parametrize("layout", [Zigzag, Contiguous])
@pytest.mark.parametrize("branches", [False, True])
def test_a_halo_is_what_comes_before_each_chunk(layout, branches):
    for rng in draws():
        segments, size, halo = random_segments(rng, branches), rng.randint(1, 5), rng.randint(1, 20)
        plans, (batch_size, length) = plans_of(segments, size, layout), segments.shape
        values = torch.arange(1, batch_size * length + 1).view(batch_size, length)
        got = run_all([plan.halo(halo) for plan in plans], [plan.local(values).flatten() for plan in plans])
        for plan, halos in zip(plans, got, strict=True):
            want = []
            for sequence in range(batch_size):
                for start in plan.layout.chunk_starts[plan.cp.rank].tolist():
                    before = context_of(segments, sequence * length + start) if start < length else []
                    want += ([0] * halo + [token + 1 for token in before])[-halo:]
            assert halos.tolist() == want


@pytest.mark.parametrize("layout", [Zigzag, Contiguous])
def test_ulysses_gets_its_groups_tokens_in_the_order_that_it_asks_for(layout):
    for rng in draws():
        segments, inner, outer = random_segments(rng), rng.randint(1, 4), rng.randint(1, 3)
        plans, block = plans_of(segments, inner * outer, layout), rng.randrange(outer)
        plans, slots = plans[block * inner : (block + 1) * inner], plans[0].layout.slots
        tokens = (plans[0].layout.rank_of(slots) // inner == block).nonzero()[:, 0]
        tokens = tokens[rng.sample(range(len(tokens)), rng.randint(0, len(tokens)))]
        values = torch.arange(len(slots)).view(segments.shape)
        routes = [plan.to_heads(Group(CPU, rank=i, size=inner), slots[tokens]) for i, plan in enumerate(plans)]
        by_head = [(plan.local(values).flatten() + 1000 * torch.arange(inner)[:, None]).flatten() for plan in plans]
        for head, arrived in enumerate(run_all(routes, by_head)):
            assert arrived.equal(tokens + 1000 * head)


@pytest.mark.skipif(not Group(CPU).has_chunked_all_to_all, reason="needs a later Gloo")
def test_one_sequence_needs_no_copy_around_its_all_to_all():
    plan = ShardPlan.of(Group(CPU, rank=1, size=3), Segments.unpacked(torch.ones(1, 22, dtype=torch.bool)))
    route, x = plan.to_heads(plan.cp, plan.layout.slots), torch.arange(24)
    assert route.outgoing.apply(x).data_ptr() == route.incoming.apply(x).data_ptr() == x.data_ptr()


def test_a_gathers_adjoint_is_its_transpose():
    for rng in draws(200):
        count = rng.randint(1, 9)
        choices = rng.choice([rng.choices(range(NONE, count), k=7), rng.sample(range(count), count), range(count // 2)])
        gather = Gather(torch.tensor(list(choices), dtype=torch.long), count, CPU)
        matrix = gather.apply(torch.eye(count))
        assert gather.adjoint(torch.eye(len(matrix))).equal(matrix.T)


@pytest.mark.parametrize("layout", [Zigzag, Contiguous])
def test_torchs_zigzag_takes_each_layouts_own_shard(layout):
    for rng in draws():
        batch_size, length, size = rng.randint(1, 3), rng.randint(1, 50), rng.randint(2, 5)
        x, rank = torch.arange(batch_size * length).view(batch_size, length), rng.randrange(size)
        own = layout(batch_size, length, size, rank)
        assert own.for_torch(x, 1, -1)[:, [rank, 2 * size - 1 - rank]].flatten(1).equal(own.shard(x, fill=-1))
