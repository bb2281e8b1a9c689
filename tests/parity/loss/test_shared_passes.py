"""Several reductions of the same logits share the head's passes, and give what full logits give on one process."""

import gc
from contextlib import nullcontext

import pytest
import torch
from harness import HeadWork, assert_same_tensors, gradients, on_ranks, rank, repeat, run, text, thresholds
from scenarios import make_engine, shard_weights
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from zoo import FAMILIES, HIDDEN, VOCAB

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.loss.logits import operations
from hf_cp_trainer.loss.logits.graph import Shard
from hf_cp_trainer.loss.logits.ledger import Ledger

ROWS, LENGTH, CHUNK = 2, 24, 5
ONE_PRODUCT = 2 * ROWS * LENGTH * HIDDEN * VOCAB  # the FLOPs of the head's forward. One process takes three of these.


def cross_entropy(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def z_loss(logits):
    return logits.logsumexp(-1).square().mean() / 10


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


def three_terms(model, ids, step):
    logits = model(ids).logits
    return z_loss(logits) + cross_entropy(logits, ids) - entropy(logits)


def on_views(model, ids, step):
    logits = model(ids).logits
    loss = z_loss(logits[:1, 5:]) + cross_entropy(logits, ids) + logits.transpose(1, 2)[..., ::2].amax(1).mean()
    return loss - sum(entropy(part / 2) for part in logits.flatten(0, 1).split(7))


def with_a_filled_in_label(model, ids, step):
    logits = model(ids).logits
    labels = ids.roll(-1, 1).masked_fill(torch.arange(LENGTH) < 9 + step, 0)
    return z_loss(logits) - logits.log_softmax(-1).gather(2, labels[..., None]).mean()


def own_loss_and_more(model, ids, step):
    output = model(ids, labels=ids)
    return z_loss(output.logits[:, -1]) + output.loss + z_loss(output.logits) - entropy(output.logits)


def with_metrics(model, ids, step):
    """One rank alone reads a value between the reductions, and another value is never used."""
    logits = model(ids).logits
    loss = z_loss(logits)
    if rank() == 0:
        print(loss.item())
    torch.distributed.barrier()
    entropy(logits)
    with torch.inference_mode():
        accuracy = (logits.argmax(-1) % 2 == ids % 2).float().mean().item()
    return loss + accuracy * logits.detach().mean()


def head_products(loss_of, steps=2, dp=1):
    """Compare each step's loss and gradients with one process's. Return a CP group's head FLOPs, in `ONE_PRODUCT`s."""
    model, plain = (FAMILIES["llama"].build(num_hidden_layers=1) for _ in range(2))
    config = ContextParallelConfig(loss_chunk_tokens=CHUNK, **thresholds(logit_block_values=3 * VOCAB))
    engine = make_engine(dp=dp, fsdp=True, config=config)
    shard_weights(engine, model, head_is_called=False)
    mesh = engine.job.mesh
    products = []
    for step in range(steps):
        batches = [text(LENGTH, dp * step + replica, ROWS)["input_ids"] for replica in range(dp)]
        model.zero_grad()
        plain.zero_grad()
        want = [loss_of(plain, ids, step) for ids in batches]
        (sum(want) / dp).backward()
        with engine.step(model), HeadWork() as work:
            got = loss_of(model, batches[mesh.replicas.rank], step)
            got.backward()
        torch.testing.assert_close(got, want[mesh.replicas.rank])
        assert_same_tensors(gradients(model), gradients(plain))
        assert work.most_tokens <= CHUNK
        products.append(sum(mesh.cp.all_gather_int(work.flops)) / ONE_PRODUCT)
    return products


@pytest.mark.parametrize("cp", [2, repeat(3)])
@on_ranks()
def test_the_head_runs_one_forward_one_recomputation_and_two_gradient_products(cp):
    """The first step has no forecast, so each of its reductions has a forward of its own."""
    assert head_products(three_terms) == pytest.approx([(2 + (LENGTH - 1) / LENGTH) + 3, 1 + 3])


@pytest.mark.parametrize("loss_of", [with_metrics, *map(repeat, (on_views, with_a_filled_in_label, own_loss_and_more))])
def test_other_losses_share_the_heads_passes_too(loss_of):
    """A few tokens run again: one whose label was guessed wrong, and one of zeros on a rank that has none."""
    for _, second_step in run(2, head_products, loss_of):
        assert 4 <= second_step < 4.1


@on_ranks(2)
def test_a_wrong_forecast_changes_no_value():
    def changing(model, ids, step):
        logits = model(ids).logits
        labels = [ids.roll(-1, 1), ids.roll(-1, 1).where(ids % 2 == 0, ids), ids][step][..., None]
        loss = z_loss(logits) + entropy(logits / (1 + step)) + logits.gather(2, labels).mean()
        loss = loss + logits.gather(2, labels.flip(1)).mean()
        scaled = logits * 3
        loss = loss + scaled.mean(-1).add_(1).mean() + scaled.mean(-1).mean()
        return loss + scaled.mul_(2).mean(-1).mean()

    head_products(changing, steps=3)


@pytest.mark.full
@on_ranks(2)
def test_a_next_token_outside_a_slice_of_the_vocabulary_is_not_guessed():
    def on_a_slice(model, ids, step):
        logits = model(ids).logits
        return z_loss(logits) + logits[:, :-1, :200].gather(2, ids[:, 1:, None].clamp(max=199)).mean()

    assert head_products(on_a_slice)[1] == 4


@pytest.mark.full
@on_ranks(2)
def test_labels_that_differ_between_the_ranks_leave_them_in_step():
    model = FAMILIES["llama"].build()
    engine = make_engine()
    for step in range(3):
        ids = text(LENGTH, step, ROWS)["input_ids"]
        with engine.step(model):
            logits = model(ids).logits
            labels = ids.roll(-1, 1) * (rank() == 0 or step == 0)
            loss = z_loss(logits) + logits.gather(2, labels[..., None]).mean()
            loss.backward()
        assert len(set(engine.job.mesh.cp.all_gather_object(loss.item()))) == 1


@pytest.mark.full
@on_ranks(2)
def test_checkpoints_and_several_backward_passes():
    def checkpointed(model, ids, step):
        logits = model(ids).logits
        return checkpoint(z_loss, logits, use_reentrant=False) + checkpoint(entropy, logits, use_reentrant=False)

    def in_turn(model, ids, step):
        logits = model(ids).logits
        first, second = z_loss(logits), entropy(logits)
        first.backward(retain_graph=True)
        return first + second + cross_entropy(logits, ids)

    head_products(checkpointed)
    head_products(in_turn)


@on_ranks(2)
def test_nothing_depends_on_what_a_script_keeps_or_changes_later():
    kept = []

    def one_rank_keeps_a_result(model, ids, step):
        first, second = model(ids).logits, model(ids.flip(1)).logits
        kept.append(first.amax(-1).mean())
        if rank() > 0:
            kept.clear()
        return z_loss(second) + 3 * entropy(first)

    def known_and_other_labels_at_once(model, ids, step):
        logits = model(ids).logits
        labels = ids[..., None]
        first = logits.gather(-1, labels)
        both = logits[[0, 1, 0, 1]].gather(-1, torch.cat([labels, labels + 1]))
        return first.mean() + F.logsigmoid(both[:ROWS] - both[ROWS:]).mean()

    def teachers_buffer_is_reused(model, ids, step):
        logits = model(ids).logits
        with torch.inference_mode():
            teacher = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
        loss = (logits - teacher).square().sum(-1).mean()
        with torch.inference_mode():
            teacher.zero_()
        return loss

    operations._MAX_COPIED_ELEMENTS = 100
    for loss_of in (one_rank_keeps_a_result, known_and_other_labels_at_once, teachers_buffer_is_reused):
        head_products(loss_of, steps=1)


@on_ranks(1)
def test_reductions_that_get_no_backward_are_freed():
    model = FAMILIES["llama"].build(num_hidden_layers=1)
    engine = make_engine()
    engine.prepare(model)
    with engine.step(model):
        logits = model(text(LENGTH)["input_ids"]).logits
        (logits - logits.logsumexp(-1, keepdim=True)).amax(-1).sum().item()
        assert any(type(x) is Shard for x in gc.get_objects())
    del logits
    gc.collect()
    assert not any(type(x) is Shard for x in gc.get_objects())


@pytest.mark.full
@on_ranks(4)
def test_replicas_may_read_their_logits_differently():
    def depending_on_the_batch(model, ids, step):
        output = model(ids, labels=ids)
        is_first_replica = ids.equal(text(LENGTH, 2 * step, ROWS)["input_ids"])
        return output.loss + (z_loss(output.logits) - entropy(output.logits) if is_first_replica != (step == 2) else 0)

    head_products(depending_on_the_batch, steps=4, dp=2)


@pytest.mark.full
@on_ranks(2)
def test_results_that_were_computed_ahead_outlive_the_step_and_not_the_logits():
    def count_alive(kind):
        gc.collect()
        return sum(type(x) is kind for x in gc.get_objects())

    results = []
    for is_sharded in (False, True):
        model = FAMILIES["llama"].build(num_hidden_layers=1)
        engine = make_engine(fsdp=True)
        if is_sharded:
            shard_weights(engine, model, head_is_called=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            with engine.step(model) if is_sharded else nullcontext():
                logits = model(text(LENGTH, step, ROWS)["input_ids"]).logits
                z_loss(logits).backward()
            optimizer.step()
            with HeadWork() as work:
                results.append(logits.amax(-1).detach())
    torch.testing.assert_close(results[2:], results[:2])
    assert work.flops == 0 and count_alive(Ledger) == 1
    del logits
    assert count_alive(Ledger) == count_alive(Shard) == 0
