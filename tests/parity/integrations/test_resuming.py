"""A resumed run is the run that was stopped, or is refused."""

import json
import os
import random
import signal
from collections import Counter

import chats
import PIL.Image
import pytest
import torch
from harness import arguments, on, on_ranks, rank, repeat, run, weights, with_lora, world_size
from zoo import FAMILIES

from hf_cp_trainer import ChatCollator, ContextParallelTrainer, PackingCollator, PackingSampler, read_chats
from hf_cp_trainer.data.inventory import fingerprint_rows
from hf_cp_trainer.integrations.trainer.run_record import RunRecord
from hf_cp_trainer.verification.ranks import RankError

ROWS = [{"input_ids": [3 + i, *range(30, 36 + i * 5 % 13)]} for i in range(21)]
BATCHES_PER_STEP = 4  # of an optimizer step
EPOCHS = 3


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def build(folder, source="random", dp=1, rows=ROWS, model=None, **changes):
    settings = {
        "output_dir": str(folder), "gradient_accumulation_steps": BATCHES_PER_STEP // dp, "save_strategy": "steps",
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


def resume_and_record(folder, source, dp, dies_after=None):
    """Resume the run in `folder`. Each replica writes down the rows of each step that it finishes."""
    trainer = build(folder, source, dp)
    seen = []
    step = trainer.training_step

    def recording_step(model, inputs, *args):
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

    trainer.training_step = recording_step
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
        repeat("random", 1),
        *[repeat(source, seed) for source in ("packs", "random", "by length", "stream") for seed in (2, 3, 4)],
    ],
)
def test_killed_at_random_steps_and_resumed_on_other_ranks(tmp_path, source, seed):
    draw = random.Random(seed)
    ((want, steps),) = run(1, resume_and_record, tmp_path / "straight", source, 1)
    layouts = draw.sample([(1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (3, 1)], 4)
    for (cp, dp), last in zip(layouts, sorted(draw.sample(range(1, steps), 3)), strict=False):
        with pytest.raises(RankError, match="died"):
            run(cp * dp, resume_and_record, tmp_path, source, dp, last)
    cp, dp = layouts[-1]
    got, _ = run(cp * dp, resume_and_record, tmp_path, source, dp)[0]

    by_step = rows_by_step(tmp_path, steps)
    epoch = Counter()
    for rows in by_step:
        epoch.update(rows)
        assert max(epoch.values()) == 1
        if len(epoch) == len(ROWS):
            epoch.clear()
    assert not epoch or source == "stream"
    assert by_step == rows_by_step(tmp_path / "straight", steps)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def train_and_stop(folder, step=2, **changes):
    def stop(state, control, _):
        control.should_training_stop = state.global_step >= step

    trainer = build(folder, **changes)
    trainer.add_callback(on(step_end=stop))
    trainer.train()
    return trainer


@on_ranks(2)
def test_other_settings_are_refused_by_name(tmp_path):
    train_and_stop(tmp_path, model=with_lora(FAMILIES["llama"].build()))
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


def remove_record(folder):
    file = folder / "trainer_state.json"
    state = json.loads(file.read_text())
    del state["stateful_callbacks"]["hf_cp_trainer"]
    file.write_text(json.dumps(state))


@on_ranks(1)
def test_a_checkpoint_without_a_record_resumes_unless_its_epochs_had_another_length(tmp_path):
    straight = build(tmp_path / "straight")
    straight.train()
    for step in (5, 6, 8):
        checkpoint = tmp_path / f"straight/checkpoint-{step}"
        remove_record(checkpoint)
        resumed = build(tmp_path / str(step))
        resumed.train(str(checkpoint))
        torch.testing.assert_close(weights(resumed.model), weights(straight.model), rtol=0, atol=0)
        with pytest.raises(ValueError, match="an epoch now has 11 steps"):
            build(tmp_path, gradient_accumulation_steps=2).train(str(checkpoint))


@on_ranks(1)
def test_a_record_of_a_later_format_is_refused(tmp_path):
    train_and_stop(tmp_path)
    file = tmp_path / "checkpoint-2/trainer_state.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="Upgrade"):
        build(tmp_path).train(True)


def rates(trainer):
    return {log["step"]: log["learning_rate"] for log in trainer.state.log_history if "learning_rate" in log}


@on_ranks(1)
def test_a_finished_run_takes_no_step_unless_it_is_made_longer(tmp_path):
    first = build(tmp_path, max_steps=2)
    first.train()
    again = build(tmp_path, max_steps=2)
    again.train(True)
    assert again.state.global_step == 2
    torch.testing.assert_close(weights(again.model), weights(first.model), rtol=0, atol=0)
    longer = build(tmp_path, max_steps=4, save_steps=4)
    longer.train(True)
    assert rates(longer)[3] == pytest.approx(1e-3 / 2) and not (tmp_path / "checkpoint-3").exists()


@on_ranks(1)
def test_without_optimizer_state_the_schedule_continues(tmp_path):
    straight = build(tmp_path, max_steps=4, warmup_steps=1, save_only_model=True)
    straight.train()
    resumed = build(tmp_path, max_steps=4, warmup_steps=1)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert rates(resumed) == rates(straight)


@on_ranks(1)
def test_a_checkpoint_without_a_record_refuses_other_optimizer_and_lora_settings(tmp_path):
    train_and_stop(tmp_path, model=with_lora(FAMILIES["llama"].build()))
    remove_record(tmp_path / "checkpoint-2")
    for cause, changes in {
        "`learning_rate` was 0.001, and is now 0.1": {"learning_rate": 0.1},
        "`weight_decay`": {"weight_decay": 0.1},
        "adam_beta2": {"adam_beta2": 0.5},
        "`lora_alpha` was 1, and is now 8": {"model": with_lora(FAMILIES["llama"].build(), lora_alpha=8)},
        "`r` was 4, and is now 2": {"model": with_lora(FAMILIES["llama"].build(), r=2)},
    }.items():
        with pytest.raises(ValueError, match=cause):
            build(tmp_path, **{"model": with_lora(FAMILIES["llama"].build())} | changes).train(True)


@on_ranks(2)
def test_settings_that_would_repeat_or_drop_rows_are_refused(tmp_path):
    each_replica_reads = {"source": "stream", "accelerator_config": {"dispatch_batches": False}}
    drop_last = {"dataloader_drop_last": True}
    for cause, before, after in [
        ("replicas that read the stream", each_replica_reads, each_replica_reads | {"dp": 2}),
        ("dataloader_num_workers", {"source": "stream"}, {"source": "stream", "dataloader_num_workers": 2}),
        ("dataloader_drop_last drops", drop_last, drop_last | {"dp": 2}),
    ]:
        train_and_stop(tmp_path / cause, step=1, **before)
        with pytest.raises(ValueError, match=cause):
            build(tmp_path / cause, **after).train(True)


@pytest.mark.full
@on_ranks(1)
def test_grouping_by_length_with_persistent_workers_keeps_its_order(tmp_path):
    settings = {
        "source": "by length",
        "rows": [{"input_ids": [3 + i, 30, 31]} for i in range(8)],
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "dataloader_multiprocessing_context": "fork",
    }
    straight = build(tmp_path / "straight", **settings)
    straight.train()
    for step in (1, 2, 3):  # inside the first epoch, at its end, and inside the second
        resumed = build(tmp_path / str(step), **settings)
        resumed.train(str(tmp_path / f"straight/checkpoint-{step}"))
        torch.testing.assert_close(weights(resumed.model), weights(straight.model), rtol=0, atol=0)


@on_ranks(1)
def test_a_finished_run_that_is_resumed_keeps_its_position(tmp_path):
    build(tmp_path, max_steps=2).train()
    again = build(tmp_path, max_steps=2)
    again.train(True)
    again.save_state()
    assert RunRecord.read(tmp_path) == RunRecord.read(tmp_path / "checkpoint-2")


@on_ranks(1)
def test_a_script_on_read_chats_refuses_other_rows(tmp_path):
    def train(rows, resume):
        model = FAMILIES["llama"].build(vocab_size=264)
        args = arguments(output_dir=str(tmp_path / "out"), save_strategy="steps")
        ContextParallelTrainer(model, args, ChatCollator(chats.tokenizer()), rows).train(resume)

    file = chats.write(tmp_path, {"text": "Rain"}, {"text": "Snow"})
    train(read_chats(file)[:1], resume=None)
    with pytest.raises(ValueError, match="train_dataset's fingerprint"):
        train(read_chats(file)[1:], resume=True)
    train(read_chats(file.rename(tmp_path / "moved.jsonl"))[:1], resume=True)


def test_the_fingerprint_of_rows_in_memory_is_that_of_their_content():
    def rows(answer):
        messages = [chats.said("user", "<image>"), chats.said("assistant", answer)]
        return read_chats([{"messages": messages, "images": [PIL.Image.new("RGB", (8, 8))]}])

    first, same, other = map(fingerprint_rows, [rows("Rain"), rows("Rain"), rows("Snow")])
    assert first == same != other
