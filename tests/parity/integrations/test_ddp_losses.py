"""A loss that multiplies by a number of processes gives one process's update, or is refused."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from harness import (
    assert_same_step,
    gradients,
    make_trainer,
    on_ranks,
    plain_step,
    text,
    train_step,
    weights,
)
from torch.nn import functional as F
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelAccelerator, ContextParallelTrainer

LLAMA = FAMILIES["llama"]
LAUNCHED = 1  # a script's global, which a test sets from the environment


def summed_loss(model, batch):
    logits = model(batch["input_ids"]).logits
    return F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="sum")


def own_count(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def trainer_scaling_by(scale):
    """Return a trainer class whose loss is `scale(t, total, count, own)`.

    Those are the trainer, the batch's summed loss, `num_items_in_batch`, and the batch's own count of targets.
    """

    class Own(ContextParallelTrainer):
        def __init__(self, **kwargs):
            # The names say nothing, so that only the assignments can show which of them hold the number of ranks.
            early = kwargs["args"].world_size
            super().__init__(**kwargs)
            self.a = early
            self.b = dist.get_world_size()
            self.c = int(os.environ["WORLD_SIZE"])
            self.d = float(self.accelerator.num_processes)
            self.helper = {"n": self.accelerator.num_processes, "m": self.args.world_size}
            self.weight = 2  # equals the number of ranks only by chance
            self.accumulation = 4 // early  # and so does this

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return scale(self, summed_loss(model, inputs), num_items_in_batch, own_count(inputs))

    return Own


def counted_over_ranks(count):
    dist.all_reduce(count)
    return count


BY_RANKS = {
    "read before the trainer existed": lambda t, total, count, own: total / count * t.a,
    "stored from torch": lambda t, total, count, own: t.b * total / count,
    "stored from the environment": lambda t, total, count, own: total / count * t.c,
    "a global": lambda t, total, count, own: total / count * LAUNCHED,
    "a float": lambda t, total, count, own: total / count * t.d,
    "num_processes in a helper": lambda t, total, count, own: (total / count).mul_(t.helper["n"]),
    "world_size in a helper": lambda t, total, count, own: total / count * t.helper["m"],
    "get_world_size": lambda t, total, count, own: total / count * dist.get_world_size(),
    "dividing the count": lambda t, total, count, own: total / (count / t.helper["n"]).clamp(min=1),
    "dividing its item": lambda t, total, count, own: total / (count.item() / t.helper["n"]),
    "dividing its int": lambda t, total, count, own: total / (int(count) / t.helper["n"]),
    "over its item": lambda t, total, count, own: total * (t.helper["n"] / count.item()),
    "a gathered count": lambda t, total, count, own: total / t.accelerator.gather(own).sum() * t.a,
}
BY_REPLICAS = {
    "num_processes": lambda t, total, count, own: total / count * t.accelerator.num_processes,
    "world_size": lambda t, total, count, own: total / count * t.args.world_size,
    "ranks over cp_size": lambda t, total, count, own: total / count * (t.a // t.get_cp_size()),
}


def guarded(t, total, count, own):
    return total / count * (t.accelerator.num_processes if t.args.average_tokens_across_devices else 1)


def with_unused_product(t, total, count, own):
    t.logged = total * t.a
    return total / count


RIGHT = {
    "guarded": guarded,
    "a product that is only logged": with_unused_product,
    "weights": lambda t, total, count, own: total / count * t.weight * t.accumulation / (2.0 * int(t.accumulation)),
    "gathered": lambda t, total, count, own: total / t.accelerator.gather(own).sum() * t.accelerator.num_processes,
    "gathered, times ranks over cp_size": lambda t, total, count, own: (
        total / t.accelerator.gather(own).sum() * (t.a / t.get_cp_size())
    ),
    "counted over ranks": lambda t, total, count, own: total / counted_over_ranks(own) * dist.get_world_size(),
}


def assert_right(scales, dp):
    batches = [text(20 + 7 * seed, seed) for seed in range(dp)]
    want = plain_step(LLAMA.build("eager"), batches)
    for scale in scales.values():
        assert_same_step(train_step(LLAMA.build(), batches, dp=dp, kind=trainer_scaling_by(scale)), want)


def assert_refused(scales, dp, message):
    model = LLAMA.build()
    before = weights(model)
    for name, scale in scales.items():
        with pytest.raises(ValueError, match=message):
            make_trainer(model, [text(20)] * dp, dp=dp, kind=trainer_scaling_by(scale)).train()
            pytest.fail(f"{name} was accepted")
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


@pytest.mark.full
@on_ranks(2)
def test_with_one_replica_only_the_number_of_ranks_is_refused():
    global LAUNCHED
    LAUNCHED = int(os.environ["WORLD_SIZE"])
    assert_refused(BY_RANKS, 1, "scaled by the number of ranks, 2")
    assert_right(RIGHT | BY_REPLICAS, 1)


@on_ranks(4)
def test_with_two_replicas_the_trainers_count_takes_no_factor():
    assert_refused(BY_REPLICAS, 2, "multiplies by `num_processes`")
    assert_right({name: RIGHT[name] for name in ("guarded", "gathered", "gathered, times ranks over cp_size")}, 2)


@on_ranks(2)
def test_an_own_loop_may_multiply_by_replicas_and_not_by_ranks():
    accelerator = ContextParallelAccelerator(cpu=True, parallelism_config=ParallelismConfig(cp_size=2))
    model = accelerator.prepare(LLAMA.build())
    batch = text(20)
    count = accelerator.gather(own_count(batch)).sum().item()
    ranks = accelerator.num_processes

    with pytest.raises(ValueError, match="number of ranks, 2"), accelerator.context_parallel():
        accelerator.backward(summed_loss(model, batch) * (ranks / count))
    with accelerator.context_parallel():
        total = summed_loss(model, batch)
    with pytest.raises(ValueError, match="number of ranks, 2"):
        accelerator.backward(total / count * ranks)

    model.zero_grad()
    with accelerator.context_parallel():
        loss = summed_loss(model, batch) / count * accelerator.num_processes
        accelerator.backward(loss)
    assert_same_step((loss.item(), gradients(model)), plain_step(LLAMA.build("eager"), [batch]))


@on_ranks(2)
def test_a_count_over_all_ranks_times_the_replicas_is_refused():
    kind = trainer_scaling_by(
        lambda t, total, count, own: total / counted_over_ranks(own) * t.accelerator.num_processes
    )
    with pytest.raises(ValueError, match="Take the count with"):
        make_trainer(LLAMA.build(), [text(20)], kind=kind).train()
