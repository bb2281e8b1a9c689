"""The ranks of a CP group train on the same batch, wherever it comes from."""

import random

import datasets
import pytest
import torch
from harness import (
    assert_same_step,
    both_ways,
    examples_of,
    logs,
    make_trainer,
    on_ranks,
    pad_examples,
    plain_step,
    rank,
    repeat,
    text,
    train_step,
    weights,
)
from zoo import FAMILIES

from hf_cp_trainer.distributed import batches


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


def train(job, source, dispatch, workers=0):
    make = {
        "list": list,
        "iterable": Stream,
        "streaming": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    }[source]
    args = job.arguments(
        max_steps=5, accelerator_config={"dispatch_batches": dispatch}, dataloader_num_workers=workers,
        per_device_eval_batch_size=2, dataloader_multiprocessing_context="fork" if workers else None,
    )  # fmt: skip
    trainer = job.kind()(FAMILIES["llama"].build(), args, pad_examples, make(examples_of(8)))
    trainer.train()
    labels = trainer.predict(make(examples_of(7))).label_ids
    return [log["loss"] for log in logs(trainer)[:-1]], weights(trainer.model), labels


@pytest.mark.parametrize(
    ("source", "dispatch"),
    [
        *[("list", None), ("list", True), ("iterable", None), ("streaming", False)],
        *[repeat("list", False), repeat("iterable", True), repeat("iterable", False)],
        *[repeat("streaming", None), repeat("streaming", True)],
    ],
)
def test_sources_and_dispatch(source, dispatch):
    both_ways(train, dp=2, source=source, dispatch=dispatch)


@pytest.mark.parametrize("source", ["list", "iterable"])
def test_several_workers(source):
    both_ways(train, source=source, dispatch=None, workers=2)


@on_ranks(2)
def test_a_collator_that_draws_differently_on_each_rank():
    def augmented(rank):
        return text(random.Random(rank).randint(30, 60), seed=rank)

    assert augmented(0)["input_ids"].shape != augmented(1)["input_ids"].shape
    got = train_step(FAMILIES["llama"].build(), [augmented(rank())])
    assert_same_step(got, plain_step(FAMILIES["llama"].build(), [augmented(0)]))


@on_ranks(2)
def test_equal_batches_are_not_sent():
    batches.broadcast_batches = None
    assert make_trainer(FAMILIES["llama"].build(), [text(30)]).train().global_step == 1
