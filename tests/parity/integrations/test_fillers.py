"""Batches that only fill the replicas' last step count for nothing: in the update, the counters and the metrics."""

from itertools import islice

import datasets
import pytest
import torch
from accelerate import DataLoaderConfiguration, ParallelismConfig
from harness import (
    Job,
    Recorder,
    arguments,
    assert_same_step,
    assert_same_tensors,
    both_ways,
    examples_of,
    fit,
    logs,
    on_ranks,
    outcome,
    pad_examples,
    plain_step,
    rank,
    repeat,
    weights,
)
from torch.utils.data import DataLoader
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelAccelerator, ContextParallelTrainer

LLAMA = FAMILIES["llama"]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def count_targets(batch):
    return (batch["labels"][:, 1:] != -100).sum()


# The trainer


def uneven_epochs(job, source, loss):
    """Seven rows are four batches, of which the last is short. Three replicas then have two fillers."""

    class BatchMeans(job.kind()):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.loss_is_scaled_for_ga = False
            lengths = self.accelerator.gather(inputs["attention_mask"].sum(1))  # as for a metric
            assert lengths.min() >= 20
            return model(**inputs).loss

    args = job.arguments(
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3 // job.dp,
        max_steps=4,
        include_num_input_tokens_seen="non_padding",
    )
    kind = BatchMeans if loss == "batch means" else job.kind()
    rows = Stream(examples_of(7)) if source == "stream" else examples_of(7)
    trainer = kind(LLAMA.build(), args, pad_examples, rows)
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
        return (row for shard in shards for row in examples_of(4)[shard])

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [slice(1), slice(1, 4)]})
    args = arguments(2, gradient_accumulation_steps=3, accelerator_config={"dispatch_batches": False})
    recorder = Recorder()
    trainer = ContextParallelTrainer(LLAMA.build(), args, pad_examples, stream, callbacks=[recorder])
    trainer.train()
    want = plain_step(LLAMA.build("eager"), [pad_examples([row]) for row in examples_of(4)])
    assert_same_step((logs(trainer)[0]["loss"], recorder.gradients[0]), want)


def changing_its_batches(change):
    class Changing(ContextParallelTrainer):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            return change(batches), count

    return Changing


def cloned(batches):
    return [{key: x.clone() for key, x in batch.items()} for batch in batches]


class CountingItsOwnTokens(ContextParallelTrainer):
    def compute_loss(self, model, inputs, **_):
        count = self.accelerator.gather(count_targets(inputs)).sum()
        return model(**inputs, num_items_in_batch=count).loss * self.accelerator.num_processes


@on_ranks(2)
def test_subclasses_that_copy_reorder_or_count_their_batches_and_split_batches():
    def step(num_rows, **kwargs):
        recorder = Recorder()
        trainer = fit(Job(2, ours=True), LLAMA.build(), recorder, rows=examples_of(num_rows), max_steps=1, **kwargs)
        want = plain_step(LLAMA.build("eager"), [pad_examples([row]) for row in examples_of(num_rows)])
        assert_same_step((logs(trainer)[0]["loss"], recorder.gradients[0]), want)

    step(3, kind=changing_its_batches(cloned), gradient_accumulation_steps=2)
    step(3, kind=changing_its_batches(lambda batches: batches[::-1]), gradient_accumulation_steps=2)
    step(1, kind=CountingItsOwnTokens)
    step(1, per_device_train_batch_size=4, accelerator_config={"split_batches": True})
    with pytest.raises(ValueError, match="changed the number of batches"):
        step(1, kind=changing_its_batches(lambda batches: batches * 2))


@on_ranks(2)
def test_gather_for_metrics_gives_every_replica_each_real_example_once():
    class Measuring(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            lengths.append(self.accelerator.gather_for_metrics(inputs["attention_mask"].sum(1)).tolist())
            names.append(self.accelerator.gather_for_metrics([f"replica {rank()}"]))
            return super().compute_loss(model, inputs, **kwargs)

    for accumulation in (1, 3):
        lengths = []
        names = []
        epoch = {"max_steps": 3 // accumulation, "gradient_accumulation_steps": accumulation}
        fit(Job(2, ours=True), LLAMA.build(), kind=Measuring, rows=examples_of(5), **epoch)
        assert lengths == [[20, 23], [26, 29], [32]]
        assert names == [["replica 0", "replica 1"], ["replica 0", "replica 1"], ["replica 0"]]


# A loop of one's own


def equal_rows(count):
    return examples_of(count, lambda row: 20)


def one_process_epochs(rows, batch_size):
    """Return the weights after two epochs."""
    model = LLAMA.build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in 2 * list(DataLoader(rows, batch_size, collate_fn=pad_examples)):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def mean_loss(accelerator, model, batch):
    return model(**batch).loss


def token_loss(accelerator, model, batch):
    count = accelerator.gather(count_targets(batch)).sum()
    return model(**batch, num_items_in_batch=count).loss * accelerator.num_processes


def one_ahead(loader):
    """Yield copies of the batches, each after the next one has been drawn."""
    batches = iter(loader)
    current = next(batches)
    for upcoming in batches:
        yield from cloned([current])
        current = upcoming
    yield current


def own_epochs(rows, batch_size, loss_of=mean_loss, read=iter, **loader_options):
    """Return the weights after two epochs on two replicas, with an evaluation before each."""
    accelerator = ContextParallelAccelerator(
        cpu=True,
        parallelism_config=ParallelismConfig(dp_shard_size=2),
        dataloader_config=DataLoaderConfiguration(**loader_options),
    )
    model = LLAMA.build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(
        model, optimizer, DataLoader(rows, batch_size, collate_fn=pad_examples)
    )
    for _ in range(2):
        for batch in loader:
            with torch.no_grad(), accelerator.context_parallel():
                model(**batch)
        for batch in read(accelerator.skip_first_batches(loader, 0)):
            with accelerator.context_parallel():
                accelerator.backward(loss_of(accelerator, model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


@on_ranks(2)
def test_an_own_loop_equals_one_process_with_the_batches_of_all_replicas():
    with_filler = one_process_epochs(equal_rows(5), 4)
    assert_same_tensors(own_epochs(equal_rows(5), 2), with_filler)
    assert_same_tensors(own_epochs(Stream(equal_rows(5)), 2), with_filler)
    assert_same_tensors(own_epochs(equal_rows(5), 4, split_batches=True), with_filler)
    assert_same_tensors(own_epochs(equal_rows(5), 2, read=one_ahead), with_filler)
    assert_same_tensors(own_epochs(equal_rows(5), 2, read=list), with_filler)
    assert_same_tensors(own_epochs(equal_rows(5), 2, read=lambda loader: islice(loader, 2)), with_filler)

    with_short_batch = one_process_epochs(equal_rows(7), 4)
    assert_same_tensors(own_epochs(equal_rows(7), 2), with_short_batch)
    for num_rows in (5, 7):
        assert_same_tensors(
            own_epochs(examples_of(num_rows), 2, token_loss), one_process_epochs(examples_of(num_rows), 4)
        )
