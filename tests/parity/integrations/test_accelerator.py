"""One loop, with `Accelerator` on one process and with `ContextParallelAccelerator` on several."""

import logging
from contextlib import nullcontext

import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import FullyShardedDataParallelPlugin
from harness import (
    Job,
    assert_same_step,
    both_ways,
    examples_of,
    gathered,
    gradients,
    on_ranks,
    pad_examples,
    plain_step,
    rank,
    repeat,
    text,
    weights,
    with_lora,
    world_size,
)
from torch.utils.data import DataLoader
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelAccelerator


def make_accelerator(job, accumulate=1, **arguments):
    """One process makes up for the replicas by accumulating."""
    if not job.ours:
        return Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    return ContextParallelAccelerator(
        cpu=True,
        parallelism_config=ParallelismConfig(cp_size=world_size() // job.dp),
        gradient_accumulation_steps=accumulate // job.dp,
        **arguments,
    )


def context_parallel(accelerator):
    return getattr(accelerator, "context_parallel", nullcontext)()


def prepare_loop(job, name, lora=False, batches=8, media=lambda seed: seed != 1, **arguments):
    accelerator = make_accelerator(job, accumulate=4, **arguments)
    family = FAMILIES[name]
    model = with_lora(family.build()) if lora else family.build()
    model.activation_checkpointing_enable()
    data = [family.batch(seed, 61 + 3 * seed, media=media(seed)) for seed in range(batches)]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, eps=1e-3)
    # As Accelerate expects, the schedule's length is counted before the loader is divided among the replicas.
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, 0, 2 * batches // accelerator.gradient_accumulation_steps
    )
    return accelerator, *accelerator.prepare(model, optimizer, DataLoader(data, collate_fn=only_item), schedule)


def only_item(items):
    return items[0]


def run_epoch(accelerator, model, optimizer, loader, schedule, backward_inside=True):
    history = []
    for batch in loader:
        with accelerator.accumulate(model):
            with context_parallel(accelerator):
                loss = model(**batch).loss
                if backward_inside:
                    accelerator.backward(loss)
            if not backward_inside:
                accelerator.backward(loss)
            if accelerator.sync_gradients:
                history.append((gathered(accelerator.clip_grad_norm_(model.parameters(), 0.5)), schedule.get_last_lr()))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return history, weights(model)


def train(job, name, lora=False, backward_inside=True):
    return run_epoch(*prepare_loop(job, name, lora), backward_inside)


@pytest.mark.parametrize(
    ("name", "lora", "cp", "dp"),
    [
        repeat("qwen3_5", False, 3, 1),
        ("llava", True, 2, 2),
        repeat("qwen3_5", False, 2, 2),
        repeat("llava", True, 3, 1),
    ],
)
def test_the_loop_with_media_hybrids_lora_accumulation_clipping_and_a_schedule(name, lora, cp, dp):
    history, _ = both_ways(train, cp, dp, name=name, lora=lora)
    assert [rates for _, rates in history] == [[1e-3], [0.75e-3]]


def test_backward_after_the_block():
    both_ways(train, name="qwen3_next", backward_inside=False)


def save_and_resume(job, folder, state_dict):
    """No batch has media, so the tower never gets optimizer state."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type=state_dict
    )
    loop = prepare_loop(job, "llava", batches=4, media=lambda _: False, fsdp_plugin=plugin)
    accelerator = loop[0]
    run_epoch(*loop)
    accelerator.save_state(folder / str(job.ours))
    straight = run_epoch(*loop)
    accelerator.load_state(folder / str(job.ours))
    torch.testing.assert_close(run_epoch(*loop), straight, rtol=0, atol=0)
    return straight


@pytest.mark.parametrize("state_dict", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_save_state_and_load_state(tmp_path, state_dict):
    both_ways(save_and_resume, folder=tmp_path, state_dict=state_dict)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples_of(7, lambda row: 23))


def evaluate(job, stream):
    accelerator = make_accelerator(job, accumulate=job.dp)
    found = []
    loader = DataLoader(Stream() if stream else list(Stream()), batch_size=2, collate_fn=pad_examples)
    model, loader = accelerator.prepare(FAMILIES["llama"].build().eval(), loader)
    for batch in loader:
        with torch.no_grad(), context_parallel(accelerator):
            logits = model(**batch).logits
        found.append(accelerator.gather_for_metrics((logits.argmax(-1), logits[:, -1])))
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


@pytest.mark.parametrize(("cp", "dp", "stream"), [(3, 1, False), repeat(2, 2, False), (2, 2, True)])
def test_evaluation_returns_each_example_once(cp, dp, stream):
    assert len(both_ways(evaluate, cp, dp, stream=stream)[0]) == 7


@on_ranks(2)
def test_ranks_that_shuffle_and_augment_differently_get_one_batch():
    accelerator = make_accelerator(Job(ours=True))
    torch.manual_seed(rank())
    loader = accelerator.prepare(
        DataLoader(range(9), shuffle=True, collate_fn=lambda ids: torch.tensor([*ids, rank()]))
    )
    for batches in (list(loader), list(accelerator.skip_first_batches(loader, 4))):
        first_ranks, others = accelerator.mesh.world.all_gather_object(torch.stack(batches).tolist())
        assert first_ranks == others and len(others) in (9, 5)


@on_ranks(2)
def test_a_forward_outside_the_block_is_right_and_warns_once():
    accelerator = make_accelerator(Job(ours=True))
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    transformers.logging.set_verbosity_warning()
    transformers.logging.add_handler(handler)
    model = accelerator.prepare(FAMILIES["llava"].build())
    batch = FAMILIES["llava"].batch(0, 61)
    with torch.no_grad():
        model(**batch)
    assert not any("not split" in message for message in messages)
    for _ in range(2):
        model.zero_grad()
        loss = model(**batch).loss
        accelerator.backward(loss)
    assert_same_step((loss.item(), gradients(model)), plain_step(FAMILIES["llava"].build(), [batch]))
    assert sum("not split" in message for message in messages) == 1


@on_ranks(2)
def test_mistakes_are_named():
    with pytest.raises(ValueError, match="must divide"):
        ContextParallelAccelerator(cpu=True, parallelism_config=ParallelismConfig(cp_size=3))
    accelerator = make_accelerator(Job(ours=True))
    with pytest.raises(ValueError, match="Give the model to `prepare` first"), accelerator.context_parallel():
        pass


@on_ranks(2)
def test_zero_grad_clears_an_accumulation_that_was_abandoned():
    accelerator, model, optimizer, *_ = prepare_loop(Job(ours=True), "llama")
    with accelerator.no_sync(model), accelerator.context_parallel():
        model(**text(20, seed=1)).loss.backward()
    optimizer.zero_grad()
    with accelerator.context_parallel():
        loss = model(**text(30)).loss
        loss.backward()
    assert_same_step((loss.item(), gradients(model)), plain_step(FAMILIES["llama"].build(), [text(30)]))


@pytest.mark.parametrize("reduced", [True, False])
@on_ranks(2)
def test_a_forward_that_fails_leaves_the_earlier_gradients(reduced):
    accelerator, model, *_ = prepare_loop(Job(ours=True), "llama")
    with nullcontext() if reduced else accelerator.no_sync(model), accelerator.context_parallel():
        (model(**text(30)).loss / 2).backward()
    failing = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), accelerator.context_parallel():
        model(**text(20, seed=1))
    failing.remove()
    with accelerator.context_parallel():
        loss = model(**text(30)).loss
        (loss / 2).backward()
    assert_same_step((loss.item(), gradients(model)), plain_step(FAMILIES["llama"].build(), [text(30)]))


def with_a_value_head_and_a_teacher(job):
    accelerator = make_accelerator(job)
    model = FAMILIES["llama"].build()
    head = torch.nn.Linear(model.config.hidden_size, 1)
    teacher = FAMILIES["qwen3"].build().requires_grad_(False)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.01)
    model, head, optimizer = accelerator.prepare(model, head, optimizer)
    teacher = accelerator.prepare(teacher)
    with context_parallel(accelerator):
        values = head(model(**text(30), output_hidden_states=True).hidden_states[-1])[..., 0]
        accelerator.backward((values - teacher(**text(30)).logits.amax(-1)).square().mean())
    optimizer.step()
    return weights(model), weights(head)


def test_several_models_are_prepared():
    both_ways(with_a_value_head_and_a_teacher)
