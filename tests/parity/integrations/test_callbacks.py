"""What callbacks do to the model and to the run, on all ranks or on one."""

import gc
import os
import signal
import threading
import time

import pytest
import torch
import trl
from harness import (
    Job,
    assert_same_step,
    both_ways,
    examples_of,
    fit,
    on,
    on_ranks,
    outcome,
    plain_step,
    rank,
    repeat,
    text,
    train_step,
    world_size,
)
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from zoo import FAMILIES

LLAMA = FAMILIES["llama"]
PROMPT = torch.arange(3, 14)[None]
ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
USES = {
    "generate": lambda model: model.generate(PROMPT, max_new_tokens=2, do_sample=False),
    "forward with autograd": lambda model: model(input_ids=PROMPT),
    "the head alone": lambda model: model.lm_head(torch.zeros(1, 64)),
}


def using_the_model(job, use, event):
    callback = on(**{event: lambda state, control, model: USES[use](model)})
    return outcome(fit(job, LLAMA.build(), callback, gradient_accumulation_steps=2))


@pytest.mark.parametrize(
    ("use", "event"),
    [
        ("generate", "pre_optimizer_step"),
        ("forward with autograd", "optimizer_step"),
        ("the head alone", "substep_end"),
    ],
)
def test_using_the_model_inside_an_optimizer_step(use, event):
    both_ways(using_the_model, use=use, event=event)


def averaging(job, folder):
    model = LLAMA.build()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))

    def update(state, control, model):
        USES["generate"](model)
        average.update_parameters(model)

    @torch.no_grad()
    def swap_in(state, control, model):
        for parameter, mean in zip(model.parameters(), average.module.parameters(), strict=True):
            parameter.copy_(mean)

    folder = folder / str(job.ours)
    trainer = fit(
        job, model, on(step_end=update, train_end=swap_in), trl.BEMACallback(update_freq=1), output_dir=folder
    )
    trainer.accelerator.wait_for_everyone()
    return outcome(trainer), load_file(folder / "bema/model.safetensors")


def test_moving_averages_in_an_unsharded_copy(tmp_path):
    both_ways(averaging, folder=tmp_path)


def after_an_exception(job):
    def fail(*_):
        raise InterruptedError

    model = LLAMA.build()
    with pytest.raises(InterruptedError):
        fit(job, model, on(substep_end=fail), gradient_accumulation_steps=2)
    return outcome(fit(job, model, gradient_accumulation_steps=2))


def test_no_gradient_survives_an_exception():
    both_ways(after_an_exception)


def unfreezing(job):
    model = LLAMA.build()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model.model.layers[0].requires_grad_(False)
    callback = on(step_end=lambda state, control, model: model.requires_grad_(True))
    return outcome(fit(job, model, callback, optimizers=(optimizer, None)))


def test_unfreezing_a_layer():
    both_ways(unfreezing)


@on_ranks(2)
def test_a_hybrid_on_another_thread_is_untouched():
    model = FAMILIES["bamba"].build()
    other = FAMILIES["bamba"].build()
    seen = []
    other.activation_checkpointing_enable()

    def work():
        other.zero_grad()
        seen.append(plain_step(other, [text(16)]))

    def serve(*_):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    serve()
    model.model.layers[1].register_forward_pre_hook(serve)
    train_step(model, [text(32)])
    assert len(seen) == 2
    assert_same_step(seen[1], seen[0])


def asking_on_one_rank(job, event, flag, folder):
    def ask(state, control, model):
        if state.global_step == 1 and rank() == world_size() - 1:
            setattr(control, flag, True)

    folder = folder / str(job.ours)
    evaluation = {"eval_strategy": "steps", "eval_steps": 1} if event == "evaluate" else {}
    trainer = fit(
        job, LLAMA.build(), on(**{event: ask}), output_dir=folder, gradient_accumulation_steps=2, **evaluation
    )
    saved = [int(path.parent.name.split("-")[1]) for path in folder.glob("*/trainer_state.json")]
    return outcome(trainer), saved, ["eval_loss" in log for log in trainer.state.log_history]


@pytest.mark.parametrize(
    ("event", "flag"),
    [
        ("step_end", "should_training_stop"),
        ("substep_end", "should_training_stop"),
        ("log", "should_evaluate"),
        ("evaluate", "should_save"),
        repeat("step_end", "should_save"),
        repeat("step_begin", "should_epoch_stop"),
        repeat("evaluate", "should_training_stop"),
    ],
)
def test_what_one_rank_asks_for_happens_on_all(tmp_path, event, flag):
    both_ways(asking_on_one_rank, event=event, flag=flag, folder=tmp_path)


def terminated(job, folder):
    def terminate(state, control, model):
        if state.global_step == 2 and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3.5)  # `Trainer` acts on it after 3 s

    settings = ADAM | {"max_steps": 4, "output_dir": folder}
    if job.ours:
        stopped = fit(job, LLAMA.build(), on(step_end=terminate), enable_jit_checkpoint=True, **settings)
        assert stopped.state.global_step == 2
    return outcome(fit(job, LLAMA.build(), resume=job.ours, **settings))


def test_sigterm_on_one_rank_saves_and_stops_all(tmp_path):
    both_ways(terminated, folder=tmp_path)


@on_ranks(2)
def test_a_streams_end_is_asked_for_once():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(examples_of(4))

    class Counting(Job(ours=True).kind()):
        def get_batch_samples(self, *args):
            asked.append(self.state.global_step)
            return super().get_batch_samples(*args)

    def stop(state, control, model):
        control.should_training_stop = state.global_step == 3

    asked = []
    fit(Job(), LLAMA.build(), on(step_end=stop), kind=Counting, rows=Stream(), max_steps=1000)
    assert asked == [0, 1, 2, 2]


@on_ranks(2)
def test_steps_leak_no_objects():
    def count(state, control, model):
        if state.global_step in (5, 25):
            gc.collect()
            counts.append(len(gc.get_objects()))

    counts = []
    fit(
        Job(ours=True),
        LLAMA.build(),
        on(step_end=count),
        max_steps=25,
        logging_steps=100,
        activation_checkpointing=True,
    )
    assert counts[1] - counts[0] < 20, counts
