"""A resumed run is the run that was stopped, or is refused."""

import json
import os
import random
import signal
from collections import Counter

import pytest
import torch
from harness import arguments, on, on_ranks, rank, repeat, run, weights, with_lora, world_size
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer, PackingCollator, PackingSampler
from hf_cp_trainer.verification.ranks import RankError

ROWS = [{"input_ids": [3 + i, *range(30, 36 + i * 5 % 13)]} for i in range(21)]
BATCHES = 4  # of an optimizer step
EPOCHS = 3


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def build(folder, source="random", dp=1, rows=ROWS, model=None, **changes):
    settings = {
        "output_dir": str(folder), "gradient_accumulation_steps": BATCHES // dp, "save_strategy": "steps",
        "save_steps": 1, "optim": "adamw_torch", "adam_epsilon": 1e-4, "learning_rate": 1e-3,
        "lr_scheduler_type": "linear", "max_steps": 16 if source == "stream" else -1, "num_train_epochs": EPOCHS,
        "train_sampling_strategy": "group_by_length" if source == "by length" else "random",
    }  # fmt: skip
    return ContextParallelTrainer(
        model or FAMILIES["llama"].build(),
        arguments(dp, **settings | changes),
        PackingCollator(),
        Stream() if source == "stream" else rows,
        packs=PackingSampler([len(row["input_ids"]) for row in rows], 30) if source == "packs" else None,
    )


def mortal(folder, source, dp, dies_after=None):
    """Go on with the run in `folder`. Each replica writes down the rows of each step that it finishes."""
    trainer, seen = build(folder, source, dp), []
    step = trainer.training_step

    def noting(model, inputs, *args):
        if not trainer._cp_is_filler(inputs):
            seen.extend((inputs["input_ids"][inputs["position_ids"] == 0] - 3).tolist())
        return step(model, inputs, *args)

    def write(state, *_):
        if rank() % (world_size() // dp) == 0:
            (folder / f"rows {state.global_step} {rank()}").write_text(json.dumps(seen))
        seen.clear()

    def die(state, *_):
        if state.global_step == dies_after:
            trainer.accelerator.wait_for_everyone()
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.training_step = noting
    trainer.add_callback(on(step_end=write, save=die))
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")) or None)
    return weights(trainer.model), trainer.state.global_step


def rows_by_step(folder, steps):
    files = (folder.glob(f"rows {step + 1} *") for step in range(steps))
    return [sorted(row for file in of_step for row in json.loads(file.read_text())) for of_step in files]


@pytest.mark.parametrize(
    ("source", "seed"),
    [
        ("packs", 0),
        ("random", 1),
        *[repeat(source, seed) for source in ("packs", "random", "by length", "stream") for seed in (2, 3, 4)],
    ],
)
def test_killed_at_random_steps_and_resumed_on_other_ranks(tmp_path, source, seed):
    draw = random.Random(seed)
    ((want, steps),) = run(1, mortal, tmp_path / "straight", source, 1)
    layouts = draw.sample([(1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (3, 1)], 4)
    for (cp, dp), last in zip(layouts, sorted(draw.sample(range(1, steps), 3)), strict=False):
        with pytest.raises(RankError, match="died"):
            run(cp * dp, mortal, tmp_path, source, dp, last)
    cp, dp = layouts[-1]
    got, _ = run(cp * dp, mortal, tmp_path, source, dp)[0]

    by_step, epoch = rows_by_step(tmp_path, steps), Counter()
    for rows in by_step:
        epoch.update(rows)
        assert max(epoch.values()) == 1
        if len(epoch) == len(ROWS):
            epoch.clear()
    assert not epoch or source == "stream"
    assert by_step == rows_by_step(tmp_path / "straight", steps)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def stopped(folder, step=2, **changes):
    trainer = build(folder, **changes)
    trainer.add_callback(
        on(step_end=lambda state, control, _: setattr(control, "should_training_stop", state.global_step >= step))
    )
    trainer.train()
    return trainer


@on_ranks(2)
def test_other_settings_are_refused_by_name(tmp_path):
    stopped(tmp_path, model=with_lora(FAMILIES["llama"].build()))
    for cause, changes in {
        "`learning_rate` was 0.001, and is now 0.1": {"learning_rate": 0.1},
        "`weight_decay`": {"weight_decay": 0.1},
        "`lora_alpha` was 1, and is now 8": {"model": with_lora(FAMILIES["llama"].build(), lora_alpha=8)},
        "optimizer step` was 4, and is now 8": {"dp": 2, "gradient_accumulation_steps": 4},
        r"len\(train_dataset\)": {"rows": ROWS[1:]},
        "`seed`": {"data_seed": 1},
        "this run ends at step 1": {"max_steps": 1},
    }.items():
        with pytest.raises(ValueError, match=cause):
            build(tmp_path, **{"model": with_lora(FAMILIES["llama"].build())} | changes).train(True)


def without_record(folder):
    file = folder / "trainer_state.json"
    state = json.loads(file.read_text())
    del state["stateful_callbacks"]["hf_cp_trainer"]
    file.write_text(json.dumps(state))


@on_ranks(1)
def test_a_checkpoint_without_a_record_resumes_unless_its_epochs_were_others(tmp_path):
    (straight := build(tmp_path / "straight")).train()
    for step in (5, 6, 8):
        without_record(checkpoint := tmp_path / f"straight/checkpoint-{step}")
        (resumed := build(tmp_path / str(step))).train(str(checkpoint))
        torch.testing.assert_close(weights(resumed.model), weights(straight.model), rtol=0, atol=0)
        with pytest.raises(ValueError, match="an epoch now has 11 steps"):
            build(tmp_path, gradient_accumulation_steps=2).train(str(checkpoint))


@on_ranks(1)
def test_a_record_of_a_later_format_is_refused(tmp_path):
    stopped(tmp_path)
    file = tmp_path / "checkpoint-2/trainer_state.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="Upgrade"):
        build(tmp_path).train(True)


def rates(trainer):
    return {log["step"]: log["learning_rate"] for log in trainer.state.log_history if "learning_rate" in log}


@on_ranks(1)
def test_a_finished_run_takes_no_step_unless_it_is_made_longer(tmp_path):
    (first := build(tmp_path, max_steps=2)).train()
    (again := build(tmp_path, max_steps=2)).train(True)
    assert again.state.global_step == 2
    torch.testing.assert_close(weights(again.model), weights(first.model), rtol=0, atol=0)
    (longer := build(tmp_path, max_steps=4, save_steps=4)).train(True)
    assert rates(longer)[3] == pytest.approx(1e-3 / 2) and not (tmp_path / "checkpoint-3").exists()


@on_ranks(1)
def test_without_optimizer_state_the_schedule_goes_on(tmp_path):
    (straight := build(tmp_path, max_steps=4, warmup_steps=1, save_only_model=True)).train()
    (resumed := build(tmp_path, max_steps=4, warmup_steps=1)).train(str(tmp_path / "checkpoint-2"))
    assert rates(resumed) == rates(straight)
