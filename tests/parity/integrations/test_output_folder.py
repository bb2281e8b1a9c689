"""A script in an output folder that an earlier run has used: no file is mixed in, and none is lost."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import transformers
from harness import arguments, examples_of, on, on_ranks, pad_examples, weights, with_lora
from huggingface_hub.utils import filter_repo_objects
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.integrations.trainer.output_folder import LOCK

LLAMA = FAMILIES["llama"]
# The loss falls, so the first checkpoint is the best.
BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}


def build(model=None, tokenizer=None, callbacks=None, **changes):
    args = arguments(**{"max_steps": 3, "save_strategy": "steps", "save_steps": 1} | changes)
    rows = examples_of(1)
    return ContextParallelTrainer(
        model or LLAMA.build(), args, pad_examples, rows, rows, tokenizer, callbacks=callbacks
    )


def train(resume=None, **settings):
    trainer = build(**settings)
    trainer.train(resume)
    return trainer


def train_until_interrupted(step, resume=None, **settings):
    def interrupt(state, *_):
        if state.global_step == step:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train(resume, callbacks=[on(step_end=interrupt)], **settings)


def names(folder, pattern="*"):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).glob(pattern))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@on_ranks(2)
def test_a_used_folder_loads_as_the_last_run_and_keeps_the_others(tmp_path):
    def tune(model, steps):
        trainer = train(model=model, output_dir=str(tmp_path), max_steps=steps, save_total_limit=1)
        trainer.save_model()
        trainer.save_model()
        return weights(model)

    tune(with_lora(LLAMA.build()), 3)
    want = tune(LLAMA.build(), 2)
    torch.testing.assert_close(load(tmp_path).state_dict(), want)
    assert names(tmp_path, "checkpoint-*") == ["checkpoint-2"]
    tune(with_lora(LLAMA.build()), 1)
    assert names(tmp_path, "*.safetensors") + names(tmp_path, "config.json") == ["adapter_model.safetensors"]
    earlier = tmp_path / "_earlier-runs"
    assert names(earlier, "*/checkpoint-*") == ["1/checkpoint-3", "3/checkpoint-2"]
    assert names(earlier, "*/*.safetensors") == ["2/adapter_model.safetensors", "4/model.safetensors"]


@on_ranks(1)
def test_a_run_that_dies_before_its_first_checkpoint_does_not_resume_an_earlier_run():
    train()
    train_until_interrupted(1)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(resume=True)
    assert len(names("out/_earlier-runs/1")) == 3


@on_ranks(1)
def test_a_rewind_moves_the_later_checkpoints_aside():
    train()
    train_until_interrupted(3, resume="out/checkpoint-1", max_grad_norm=0.01)
    assert names("out", "checkpoint-*") == ["checkpoint-1", "checkpoint-2"]
    assert names("out/_earlier-runs/1") == ["checkpoint-2", "checkpoint-3"]


@on_ranks(1)
def test_save_model_moves_all_of_the_earlier_model_and_nothing_else():
    first = train(model=with_lora(LLAMA.build()), tokenizer=tiny.tokenizer(), save_strategy="no")
    first.save_model()
    first.save_state()
    LLAMA.build().save_pretrained("out/merged")
    earlier_files = names("out")
    Path("out/notes.txt").write_text("mine")
    second = train(save_strategy="no")
    Path("out/processor_config.json").write_text("{}")  # as a script's `processor.save_pretrained` would
    second.save_model()
    assert names("out/_earlier-runs/1") == earlier_files
    model_files = ["config.json", "generation_config.json", "model.safetensors", "training_args.bin"]
    assert names("out") == sorted([*model_files, "_earlier-runs", "notes.txt", "processor_config.json"])


@on_ranks(1)
def test_a_model_that_is_tuned_in_its_own_folder_keeps_its_tokenizer_and_an_adapter_its_base():
    build(tokenizer=tiny.tokenizer()).save_model()
    files = names("out")
    train(model=load("out"), save_strategy="no").save_model()
    assert names("out/_earlier-runs/1") == files and set(files) < set(names("out"))
    train(model=with_lora(load("out"))).save_model()
    assert names("out", "*.safetensors") == ["adapter_model.safetensors", "model.safetensors"]
    train()
    with pytest.raises(ValueError, match="would replace its base model"):
        train(model=with_lora(load("out/checkpoint-3")))


@on_ranks(1)
def test_a_callback_may_save_the_model_into_the_runs_own_checkpoint():
    trainer = build(callbacks=[on(save=lambda *_: trainer.save_model("out/checkpoint-1"))], max_steps=1)
    trainer.train()
    assert Path("out/checkpoint-1/trainer_state.json").exists() and not names("out", "**/_earlier-runs")


@pytest.mark.parametrize("pushes", ["each checkpoint", "at the end"])
@on_ranks(1)
def test_the_hub_gets_only_this_runs_files(pushes):
    uploads = []

    def upload_folder(folder_path, ignore_patterns, **_):
        files = [name for name in names(folder_path, "**/*") if Path(folder_path, name).is_file()]
        uploads.append(set(filter_repo_objects(files, ignore_patterns=ignore_patterns)))
        return mock.Mock()

    train(model=with_lora(LLAMA.build())).save_model()
    hub = mock.Mock(upload_folder=upload_folder)
    with mock.patch("transformers.trainer.hf_api", return_value=hub):
        trainer = train(push_to_hub=pushes == "each checkpoint", hub_model_id="user/model")
        trainer.create_model_card = lambda **_: None  # it would look the base model up
        trainer.push_to_hub()
    model_files = {"config.json", "generation_config.json", "model.safetensors", "training_args.bin"}
    assert uploads == [model_files] * (4 if pushes == "each checkpoint" else 1)
    assert names("out/_earlier-runs", "*/adapter_model.safetensors")


@on_ranks(1)
def test_the_best_checkpoint_is_the_resumed_runs_own():
    want = weights(train(**BEST).model)
    train(**BEST, learning_rate=0.1)
    resumed = train("out/_earlier-runs/1/checkpoint-2", **BEST, output_dir="elsewhere")
    torch.testing.assert_close(weights(resumed.model), want, rtol=0, atol=0)
    shutil.rmtree("out/_earlier-runs/1/checkpoint-1")
    with pytest.raises(ValueError, match="checkpoint-1, is missing"):
        train("out/_earlier-runs/1/checkpoint-2", **BEST, output_dir="elsewhere")


@on_ranks(1)
def test_an_earlier_runs_checkpoint_is_not_taken_for_a_best_step_that_was_not_saved():
    train(learning_rate=0.1)
    used = train(**BEST, save_steps=2)
    clean = train(**BEST, save_steps=2, output_dir="clean")
    torch.testing.assert_close(weights(used.model), weights(clean.model), rtol=0, atol=0)


@on_ranks(1)
def test_a_folder_that_another_job_writes_checkpoints_to_is_refused():
    train()
    holder = f"import os; os.lockf(os.open('out/{LOCK}', os.O_CREAT | os.O_WRONLY), os.F_LOCK, 0); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match="Another run is writing to out"):
            train()
        train(save_strategy="no")
        other.communicate(os.linesep.encode())
    assert len(names("out", "checkpoint-*")) == 3
