"""`--ep`, `--tp` and `--sequence_parallel`, for `train`, `evaluate` and `verify`."""

import json
import os

import pytest
from commands import command, run_commands, weights_in, write_chats, write_model
from harness import assert_same_tensors, on_ranks, repeat

from hf_cp_trainer import cli

TRAIN = "train model rows.jsonl --optim sgd --learning_rate 0.1 --max_steps 2"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("qwen3_moe")
    write_chats(10)
    return tmp_path


@pytest.mark.parametrize(
    ("ranks", "sizes", "options"),
    [
        (2, "--tp 2 --sequence_parallel --ep 2", "--pack_length 96"),
        repeat(4, "--cp 2 --tp 2 --ep 4", "--lora"),
        repeat(2, "--cp 2 --ep 2", "--lora --lora_target_modules all-linear --merge"),
    ],
)
def test_train_and_evaluate_equal_one_process(folder, ranks, sizes, options):
    def train_and_evaluate(name, sizes, ranks):
        trained, evaluated = run_commands(
            f"{TRAIN} {options} {sizes} --output_dir {name}", f"evaluate {name} rows.jsonl {sizes} --json", ranks=ranks
        )
        return trained.out, json.loads(evaluated.out)["loss"]

    summary, loss = train_and_evaluate("split", sizes, ranks)
    assert "ep=" in summary and loss == pytest.approx(train_and_evaluate("alone", "", 1)[1], rel=2e-5)
    assert_same_tensors(weights_in("split"), weights_in("alone"))


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ("", "--tp 2 --ep 2", "--cp 2 --ep 2"),
        repeat("--lora", "--tp 2 --sequence_parallel", ""),
        repeat("--weight_decay 0.1", "--ep 2", "--ep 2"),
        repeat("--lora --lora_target_modules all-linear", "--cp 2 --ep 2", "--tp 2"),
    ],
)
def test_a_run_resumes_on_another_mesh(folder, options, first, second):
    adam = "--adam_epsilon 1e-3 --learning_rate 1e-3 --lr_scheduler_type constant --warmup_steps 0"
    line = f"train model rows.jsonl {adam} {options} --max_steps 2 --save_steps 1"

    def train(sizes, flags):
        replicas = 2 if sizes == "--ep 2" else 1
        accumulation = f"--gradient_accumulation_steps {2 // replicas}"
        run_commands(f"{line} {sizes} {accumulation} {flags}", ranks=2 if sizes else 1)

    train(first, "--output_dir straight")
    train(second, "--output_dir resumed --resume_from_checkpoint straight/checkpoint-1")
    assert_same_tensors(weights_in("resumed"), weights_in("straight"))


@on_ranks(1)
def test_sizes_are_refused_before_any_rank_starts(folder):
    os.chdir(folder)
    for flags, said in {
        "--ep 3": "does not divide the 4 experts. On 3 ranks, give one of: 1.",
        "--ep 4 --num_processes 2": "`--ep` is 4, which does not divide the 2 rank",
        "--tp 4": "key/value heads",
        "--tp 2 --cp 2 --num_processes 2": "Groups of 4",
        "--sequence_parallel": "Add `--tp`",
    }.items():
        assert said in command(f"{TRAIN} {flags}", status=2).err


@pytest.mark.full
@on_ranks(1)
def test_verify(folder):
    assert cli.main(f"verify {folder}/model --tp 2 --ep 2 --sequence_parallel --packed".split()) == 0
