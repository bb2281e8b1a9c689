"""The ring sends only the keys that are read, and nodes of different sizes choose the same ring."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import check, draws, make_trainer, on_ranks, pack, rank, repeat, text
from scenarios import check_scenario, random_batch
from trees import packed, two_levels
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.distributed import group
from hf_cp_trainer.layers.attention import ulysses
from hf_cp_trainer.memory.allocator import GIB
from hf_cp_trainer.memory.cluster import Cluster
from hf_cp_trainer.tuning.hardware import job_cluster

LLAMA = FAMILIES["llama"]


@contextmanager
def ring_traffic():
    """Note the bytes that this rank gives to each of the ring's collectives. They all still run."""
    sent = []

    def counting(collective):
        def counted(out, x, *args, **kwargs):
            sent.append(x.nbytes)
            return collective(out, x, *args, **kwargs)

        return counted

    def watched(ring_pass):
        def run(*args):
            with (
                mock.patch.object(dist, "all_to_all_single", counting(dist.all_to_all_single)),
                mock.patch.object(group, "all_gather_flat", counting(group.all_gather_flat)),
            ):
                return ring_pass(*args)

        return run

    passes = {name: watched(getattr(ulysses, name)) for name in ("ring_forward", "ring_backward")}
    with mock.patch.multiple(ulysses, **passes):
        yield sent


def keys_read_from_other_blocks(sizes, blocks):
    """Count them on the dense mask of documents whose total length the ranks divide."""
    documents = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    sees = (documents[:, None] == documents).tril()
    block_of = torch.tensor([*range(blocks), *reversed(range(blocks))]).repeat_interleave(sum(sizes) // (2 * blocks))
    return sum(int((sees[block_of == block].any(0) & (block_of != block)).sum()) for block in range(blocks))


def check_traffic(sizes, blocks, **kwargs):
    """The step is exact, and each key that is read travels three times: twice with its value, and their gradient."""
    row, apart = pack(sizes)
    with ring_traffic() as sent:
        check("llama", [row], apart, **kwargs)
    total = torch.tensor(sum(sent))
    dist.all_reduce(total)
    config = LLAMA.build().config
    bytes_per_key = 2 * config.num_key_value_heads * config.head_dim * 4
    keys = keys_read_from_other_blocks(sizes, blocks)
    assert total == 3 * config.num_hidden_layers * bytes_per_key * keys
    assert keys or not sent


@on_ranks(4)
def test_between_nodes_only_documents_that_cross_cost_bytes():
    """The first node has the tokens before 16 and from 48 on. `allgather` is Accelerate's default."""
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    for sizes in ([16, 32, 16], [13, 8, 25, 18]):
        check_traffic(sizes, blocks=2)


@on_ranks(3)
def test_ranks_that_send_or_receive_nothing_in_a_turn():
    os.environ["PARALLELISM_CONFIG_CP_COMM_STRATEGY"] = "alltoall"
    for sizes in ([60], [7, 13, 20, 20]):
        check_traffic(sizes, blocks=3, options={"strategy": "ring"})


@pytest.mark.full
@pytest.mark.parametrize("movement", ["alltoall", "allgather"])
@on_ranks(4)
def test_random_batches(movement):
    os.environ["PARALLELISM_CONFIG_CP_COMM_STRATEGY"] = movement
    for draw in draws(8):
        batch = random_batch(draw, 120)
        apart = None
        if "position_ids" in batch:
            starts = (batch["position_ids"][0] == 0).nonzero()[1:, 0]
            apart = [{"input_ids": ids, "labels": ids} for ids in batch["input_ids"].tensor_split(starts, 1)]
        options = {"strategy": "ring", "share_prefixes": False}
        check("mistral", [batch], apart, options=options, args={"activation_checkpointing": draw.random() < 0.5})


@pytest.mark.full
@on_ranks(3)
def test_a_prefix_tree_and_the_far_keys_of_a_position_bias():
    os.environ["PARALLELISM_CONFIG_CP_COMM_STRATEGY"] = "alltoall"
    row, apart = packed(two_levels(draws(1)[0]), 1)
    check("llama", [row], apart, options={"strategy": "ring"})
    check_scenario("inkling", "packed", options={"strategy": "ring"})


@on_ranks(2)
def test_ranks_with_different_documents_are_refused():
    class OwnDocuments(ContextParallelTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            positions = pack([10 + rank(), 30 - rank()])[0]["position_ids"]
            return super().compute_loss(model, {**inputs, "position_ids": positions}, *args, **kwargs)

    with pytest.raises(ValueError, match="different shared prefixes or documents"):
        make_trainer(LLAMA.build(), [pack([10, 30])[0]], kind=OwnDocuments, options={"strategy": "ring"}).train()


@pytest.mark.parametrize(("cp", "nodes", "group_sizes"), [(4, [2, 1, 1], (1, 4)), repeat(6, [4, 2], (2, 3))])
@on_ranks()
def test_nodes_of_different_sizes_and_gpus_choose_alike(cp, nodes, group_sizes):
    own_node = [size for size in nodes for _ in range(size)][rank()]
    os.environ["LOCAL_WORLD_SIZE"] = str(own_node)
    model = make_trainer(LLAMA.build(), [text(9)]).sharded_model
    assert tuple(x.size for x in model.job.attention_groups(model.parts)) == group_sizes
    check("llama", [text(61)])

    gpu = SimpleNamespace(total_memory=(40 if rank() == cp - 1 else 80) * GIB)
    host = SimpleNamespace(total=(120 if own_node == nodes[0] else 100) * GIB, available=0)
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=gpu),
        mock.patch("hf_cp_trainer.memory.host.HostMemory.read", return_value=host),
    ):
        assert job_cluster(cp, torch.device("cuda")) == Cluster(cp, nodes[0], 40, 120)
