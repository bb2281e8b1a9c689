"""Saving, resuming, and loading without this package."""

import os
import signal

import peft
import pytest
import torch
import transformers
from harness import (
    Job,
    both_ways,
    examples_of,
    logs,
    make_trainer,
    on,
    on_ranks,
    pad_examples,
    repeat,
    run,
    text,
    weights,
    with_lora,
    world_size,
)
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.verification.ranks import RankError


def train(folder, steps, lora=False, state_dict="FULL", resume=False, name="llava", dp=1, evaluate=False, **args):
    """Three steps are an epoch. The examples have no images, so the tower never gets optimizer state."""
    model = with_lora(FAMILIES[name].build()) if lora else FAMILIES[name].build()
    if world_size() > 1:
        args |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": f"{state_dict}_STATE_DICT"}}
    args = Job(dp).arguments(
        output_dir=str(folder),
        max_steps=steps,
        optim="adamw_torch",
        learning_rate=1e-3,
        save_strategy="steps",
        save_steps=2,
        train_sampling_strategy="random",
        adam_epsilon=1e-4,
        **args,
    )
    trainer = ContextParallelTrainer(model, args, pad_examples, examples_of(6))
    if evaluate:
        trainer.evaluate(examples_of(2))
    trainer.train(resume_from_checkpoint=resume or None)
    trainer.save_model(str(folder / "final"))
    return weights(model)


def assert_resumes(folder, ranks_before, ranks_after, steps=(2, 4), **kwargs):
    """Train to the first of `steps`, resume to the second, and compare with one uninterrupted process."""
    (want,) = run(1, train, folder / "straight", steps[1], **kwargs)
    run(ranks_before, train, folder, steps[0], **kwargs)
    torch.testing.assert_close(
        run(ranks_after, train, folder, steps[1], resume=True, **kwargs)[0], want, rtol=1e-4, atol=1e-5
    )
    return want


@pytest.mark.parametrize(
    ("lora", "state_dict"), [(True, "FULL"), (False, "SHARDED"), repeat(False, "FULL"), repeat(True, "SHARDED")]
)
def test_resume_in_a_second_epoch_and_load_in_one_process(tmp_path, lora, state_dict):
    want = assert_resumes(tmp_path, 2, 2, (4, 6), lora=lora, state_dict=state_dict)
    if lora:
        model = peft.PeftModel.from_pretrained(FAMILIES["llava"].build(), tmp_path / "final")
    else:
        model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(model.state_dict(), want, rtol=1e-4, atol=1e-5)
    assert not any("context_parallel" in file.read_text() for file in (tmp_path / "final").glob("*.json"))


@pytest.mark.parametrize(
    ("ranks_before", "ranks_after", "lora", "state_dict"),
    [
        repeat(2, 3, False, "FULL"),
        (2, 3, True, "SHARDED"),
        (2, 1, False, "SHARDED"),
        repeat(2, 1, True, "FULL"),
        repeat(2, 1, True, "SHARDED"),
        (1, 2, False, "FULL"),
        repeat(1, 2, True, "FULL"),
    ],
)
def test_resume_at_another_cp_size(tmp_path, ranks_before, ranks_after, lora, state_dict):
    assert_resumes(tmp_path, ranks_before, ranks_after, lora=lora, state_dict=state_dict, name="llama")


def test_resume_with_dropout_draws_the_same_masks(tmp_path):
    want = run(2, train, tmp_path / "straight", 4, name="gpt2", neftune_noise_alpha=5.0)[0]
    run(2, train, tmp_path, 2, name="gpt2", neftune_noise_alpha=5.0)
    torch.testing.assert_close(run(2, train, tmp_path, 4, resume=True, name="gpt2", neftune_noise_alpha=5.0)[0], want)


def best_model(job, folder, lora):
    sharded = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    model = with_lora(FAMILIES["llama"].build()) if lora else FAMILIES["llama"].build()
    args = job.arguments(
        output_dir=str(folder / str(job.ours)),
        max_steps=3,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
        **sharded if job.ours and not lora else {},
    )
    trainer = job.kind()(model, args, pad_examples, examples_of(4), examples_of(4))
    trainer.train()
    assert trainer.state.best_global_step == 1
    return logs(trainer), weights(model), trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("lora", [False, True])
def test_evaluate_and_save_on_one_step_and_load_the_best(tmp_path, lora):
    both_ways(best_model, folder=tmp_path, lora=lora)


@pytest.mark.parametrize("lora", [False, True])
def test_resume_from_one_process_after_an_evaluation(tmp_path, lora):
    assert_resumes(tmp_path, 1, 2, lora=lora, name="llama", evaluate=True)


def test_either_kind_of_state_dict_resumes_from_the_other(tmp_path):
    (want,) = run(1, train, tmp_path / "straight", 6, name="llama")
    for steps, state_dict in ((2, "SHARDED"), (4, "FULL"), (6, "SHARDED")):
        got = run(2, train, tmp_path, steps, state_dict=state_dict, resume=steps > 2, name="llama")[0]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("ranks_after", "name"), [(1, "qwen2_5_vl"), (2, "qwen3_moe")])
def test_resume_from_weights_that_were_renamed_on_disk(tmp_path, ranks_after, name):
    assert_resumes(tmp_path, 1, ranks_after, name=name)


@pytest.mark.parametrize(("ranks", "state_dict"), [(1, "FULL"), repeat(2, "SHARDED")])
def test_an_earlier_runs_files_are_not_resumed(tmp_path, ranks, state_dict):
    run(2, train, tmp_path, 2, name="llama", weight_decay=50.0)
    (tmp_path / "checkpoint-2/notes.txt").write_text("mine")
    assert_resumes(tmp_path, ranks, ranks, name="llama", state_dict=state_dict)
    assert (tmp_path / "_earlier-runs/1/checkpoint-2/notes.txt").exists()
    assert not (tmp_path / "checkpoint-2/optimizer.bin").exists()
    assert (tmp_path / "_earlier-runs/1/checkpoint-2/optimizer.bin").exists()


def kill_during_last_save(folder, saves):
    """Save after steps 2 and 4, or twice after step 2. The job dies in the second save."""

    def kill(_):
        saves_begun.append(trainer.state.global_step)
        if len(saves_begun) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def save_again(state, control, model):
        control.should_save = saves == "twice" and state.global_step == 2

    saves_begun = []
    args = {"output_dir": folder, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer(FAMILIES["llama"].build(), [text(9)], args=args, callbacks=[on(epoch_end=save_again)])
    trainer._save_scaler = kill  # the weights and the optimizer are written by then
    trainer.train()


@on_ranks(2)
def assert_resumes_at_step_2(folder, incomplete):
    steps = []
    trainer = make_trainer(FAMILIES["llama"].build(), [text(9)], args={"output_dir": folder, "max_steps": 3})
    trainer.add_callback(on(train_begin=lambda state, *_: steps.append(state.global_step)))
    with pytest.raises(ValueError, match="not a complete checkpoint"):
        trainer.train(f"{folder}/{incomplete}")
    trainer.train(resume_from_checkpoint=True)
    assert steps == [2]


@pytest.mark.parametrize(("saves", "incomplete"), [("once", "checkpoint-4"), ("twice", "checkpoint-2")])
def test_a_save_that_is_killed_is_skipped_and_spoils_no_earlier_one(tmp_path, saves, incomplete):
    with pytest.raises(RankError, match="died"):
        run(2, kill_during_last_save, str(tmp_path), saves)
    assert_resumes_at_step_2(folder=str(tmp_path), incomplete=incomplete)


@on_ranks(2)
def test_a_lora_checkpoint_holds_no_frozen_weight(tmp_path):
    model = FAMILIES["llama"].build()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.config.tie_word_embeddings = True
    make_trainer(with_lora(model), [text(9)], args={"output_dir": str(tmp_path), "save_strategy": "steps"}).train()
    saved = torch.load(tmp_path / "checkpoint-1/pytorch_model_fsdp.bin")
    assert saved and all("lora_" in name for name in saved)
