"""The ranks of a CP group train on the same batch, wherever it comes from."""

import random

import datasets
import pytest
import torch
from harness import (
    Recorder,
    arguments,
    assert_same_step,
    both_ways,
    logs,
    make_trainer,
    on_ranks,
    outcome,
    pad_rows,
    plain_step,
    rank,
    repeat,
    rows_of,
    text,
    train_step,
    weights,
)
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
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
    trainer = job.kind()(FAMILIES["llama"].build(), args, pad_rows, make(rows_of(8)))
    trainer.train()
    labels = trainer.predict(make(rows_of(7))).label_ids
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


def uneven_epochs(job, source, loss):
    """Seven rows are four batches, of which the last is short. Three replicas then have two fillers."""

    class BatchMeans(job.kind()):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.loss_is_scaled_for_ga = False
            lengths = self.accelerator.gather(inputs["attention_mask"].sum(1))  # as for a metric
            assert lengths.min() >= 20
            return model(**inputs).loss

    args = job.arguments(
        per_device_train_batch_size=2, gradient_accumulation_steps=3 // job.dp, max_steps=4,
        include_num_input_tokens_seen="non_padding",
    )  # fmt: skip
    kind = BatchMeans if loss == "batch means" else job.kind()
    trainer = kind(FAMILIES["llama"].build(), args, pad_rows, {"list": list, "stream": Stream}[source](rows_of(7)))
    trainer.train()
    return outcome(trainer), trainer.state.num_input_tokens_seen, trainer.state.total_flos


@pytest.mark.parametrize(
    ("source", "loss", "cp"),
    [
        ("list", "tokens", 1),
        ("stream", "batch means", 1),
        repeat("list", "batch means", 2),
        repeat("stream", "tokens", 2),
    ],
)
def test_batches_that_only_fill_a_step_do_not_count(source, loss, cp):
    both_ways(uneven_epochs, cp=cp, dp=3, source=source, loss=loss)


@on_ranks(2)
def test_a_replica_whose_share_of_a_stream_is_shorter_drops_no_row_of_the_other():
    def rows(shards):
        return (row for shard in shards for row in rows_of(4)[shard])

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [slice(1), slice(1, 4)]})
    args = arguments(2, gradient_accumulation_steps=3, accelerator_config={"dispatch_batches": False})
    recorder = Recorder()
    trainer = ContextParallelTrainer(FAMILIES["llama"].build(), args, pad_rows, stream, callbacks=[recorder])
    trainer.train()
    want = plain_step(FAMILIES["llama"].build("eager"), [pad_rows([row]) for row in rows_of(4)])
    assert_same_step((logs(trainer)[0]["loss"], recorder.gradients[0]), want)
