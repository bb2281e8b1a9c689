"""`train --method dpo`, `kto` and `grpo`, against TRL's own trainers and against one process."""

import json
import os
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import transformers
import trl
from commands import command, run_commands, weights_in, write_lines, write_model
from harness import on_ranks, run
from PIL import Image

TRAIN = "train model rows.jsonl --optim sgd --learning_rate 0.1 --max_steps 2 --eval_rows 0"
REWARDS = """
def even(completion_ids, **kwargs):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]

def weighted(completion_ids, reference, weight, **kwargs):
    assert all(answer.startswith("w") for answer in reference), reference
    return [w * ids[0] / 200 for w, ids in zip(weight, completion_ids, strict=True)]

def named(prompts, question, answer, reference, chosen, **kwargs):
    assert [prompt[-1]["content"] for prompt in prompts] == question
    assert answer == reference == ["4"] * len(prompts) and chosen == [None] * len(prompts)
    return [1.0] * len(prompts)
"""
GRPO = f"{TRAIN} --method grpo --reward rewards.py:even --num_generations 4 --max_completion_length 6"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("llama", max_position_embeddings=2048)
    write_lines(pairs(4))
    Path("rewards.py").write_text(REWARDS)
    return tmp_path


def pairs(count, prompt_length=20):
    return [
        {
            "prompt": tiny.turn("user", i, prompt_length + 3 * i),
            "chosen": tiny.turn("assistant", 50 + i, 4 + i),
            "rejected": tiny.turn("assistant", 70 + i, 7),
        }
        for i in range(count)
    ]


def assert_same_update(folder, expected_folder):
    """Compare how far two runs have moved each weight. An adapter's weights are compared as they are."""
    base = weights_in("model")
    actual, expected = ({k: x - base.get(k, 0) for k, x in weights_in(f).items()} for f in (folder, expected_folder))
    assert max(x.abs().max() for name, x in expected.items() if "lora_A" not in name) > 1e-5
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=3e-7)


def train_with_trl(folder, method, options):
    """Train on all rows in each step, with no code of ours."""
    os.chdir(folder)
    rows = datasets.Dataset.from_list(list(map(json.loads, Path("rows.jsonl").read_text().splitlines())))
    args = getattr(trl, f"{method}Config")(
        "trl", optim="sgd", learning_rate=0.1, max_steps=2, max_length=None, bf16=False, use_cpu=True, **options
    )
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained("model") for _ in range(2))
    trainer = getattr(trl, f"{method}Trainer")(
        model, reference, args, train_dataset=rows, processing_class=tiny.tokenizer()
    )
    trainer.train()
    trainer.save_model()


def test_dpo_gives_trls_model_also_past_its_default_limit(folder):
    write_lines([*pairs(2), *pairs(1, prompt_length=1100)])
    run(1, train_with_trl, folder, "DPO", {"per_device_train_batch_size": 3, "beta": 0.3})
    run_commands(f"{TRAIN} --method dpo --cp 2 --per_device_train_batch_size 3 --beta 0.3")
    assert_same_update("outputs", "trl")


def test_kto_gives_trls_model(folder):
    """With the loss that has no KL term, since that depends on the order of the rows."""
    run(1, train_with_trl, folder, "KTO", {"per_device_train_batch_size": 8, "loss_type": "apo_zero_unpaired"})
    run_commands(f"{TRAIN} --method kto --cp 2 --per_device_train_batch_size 8 --loss_type apo_zero_unpaired")
    assert_same_update("outputs", "trl")


def assert_two_ranks_equal_one(line):
    """Also resume from the first step, and repeat the run from its `run.yaml`."""
    run_commands(f"{line} --output_dir one", ranks=1)
    run_commands(
        f"{line} --cp 2 --output_dir two --save_steps 1",
        f"{line} --cp 2 --output_dir resumed --resume_from_checkpoint two/checkpoint-1",
        "train --config two/run.yaml --output_dir again",
    )
    assert_same_update("two", "one")
    for folder in ("resumed", "again"):
        torch.testing.assert_close(weights_in(folder), weights_in("two"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "line",
    [
        f"{TRAIN} --method dpo --lora --eval_rows 1",
        f"{GRPO} --beta 0.1 --eval_rows 1",
        pytest.param(f"{TRAIN} --method dpo --precompute_ref_log_probs", marks=pytest.mark.full),
        pytest.param(f"{TRAIN} --method kto --eval_rows 1", marks=pytest.mark.full),
        pytest.param(f"{TRAIN} --method kto --lora", marks=pytest.mark.full),
        pytest.param(f"{GRPO} --lora --beta 0.1", marks=pytest.mark.full),
    ],
)
def test_two_ranks_give_the_model_of_one_process(folder, line):
    assert_two_ranks_equal_one(line)


@pytest.mark.parametrize(
    "line",
    [
        f"{TRAIN} --method dpo",
        pytest.param(f"{TRAIN} --method kto", marks=pytest.mark.full),
        pytest.param(f"{GRPO} --generation_kwargs '{{\"suppress_tokens\": [{tiny.IMAGE}]}}'", marks=pytest.mark.full),
    ],
)
def test_images_train_the_tower(folder, line):
    write_model("llava")
    rows = pairs(4)
    for number, row in enumerate(rows):
        Image.effect_noise((12, 12), 50).convert("RGB").save(f"{number}.png")
        row["prompt"][0]["content"] += " <image>"
        row["images"] = [f"{number}.png"]
    write_lines(rows)
    assert_two_ranks_equal_one(line)
    before = weights_in("model")
    assert any("vision" in name and not x.equal(before[name]) for name, x in weights_in("two").items())


@on_ranks(1)
def test_the_reference_of_an_adapter_that_trains_on_is_that_adapter(folder):
    os.chdir(folder)
    command(f"{TRAIN} --method dpo --lora --learning_rate 3 --output_dir first")
    said = command(TRAIN.replace("model", "first") + " --method dpo").out
    assert "loss 0.6931" in said  # the policy begins as its reference
    assert not list(Path("outputs").rglob("ref"))


@on_ranks(1)
def test_a_reward_gets_the_rows_columns_and_its_answer(folder):
    os.chdir(folder)
    write_lines({"messages": row["prompt"] + row["chosen"], "weight": 2} for row in pairs(4))
    command(f"{GRPO} --reward rewards.py:weighted")
    history = json.loads(Path("outputs/trainer_state.json").read_text())["log_history"]
    assert history[0]["rewards/weighted/mean"] > 0


@on_ranks(1)
def test_a_reward_may_name_a_column_that_is_read_as_the_question(folder):
    os.chdir(folder)
    write_lines({"question": tiny.sentence(i, 5), "Answer": "4", "chosen": None} for i in range(2))
    command(f"{GRPO} --reward rewards.py:named --columns question=instruction")


@on_ranks(1)
def test_grpo_takes_images_beside_text_and_columns_that_trl_would_read(folder):
    os.chdir(folder)
    write_model("llava")
    Image.new("RGB", (12, 12)).save("a.png")
    row = {"instruction": "<image> w11", "chosen": "w12", "rejected": "w13", "completion": None, "messages": None}
    write_lines([row | {"image": "a.png"}, row | {"instruction": "w11"}])
    line = f"{GRPO} --gradient_accumulation_steps 2 --generation_kwargs '{{\"suppress_tokens\": [{tiny.IMAGE}]}}'"
    assert "--steps_per_generation 1" in command(line, status=2).err
    command(f"{line} --steps_per_generation 1")


@on_ranks(1)
def test_what_cannot_train_is_refused_before_the_weights_load(folder):
    os.chdir(folder)
    os.remove("model/model.safetensors")
    Path("broken.py").write_text("1 / 0")
    write_lines([{"messages": tiny.turn("user", 0, 3) + tiny.turn("assistant", 1, 3)}], "chats.jsonl")
    for line, said in {
        f"{TRAIN} --method grpo": "--reward FILE.py:FUNCTION",
        f"{TRAIN} --reward rewards.py:even": "--method grpo",
        f"{TRAIN} --beta 0.1": "--method dpo",
        f"{TRAIN} --method dpo --pack_length 64": "Leave `--pack_length` out",
        f"{TRAIN} --method dpo --max_length 16": "the limit is 16",
        f"{TRAIN} --method kto --per_device_train_batch_size 1": "2 or more",
        f"{GRPO} --reward rewards.py:odd": "even, weighted",
        f"{GRPO} --reward broken.py:even": "ZeroDivisionError",
        f"{GRPO} --reward rewards.py:weighted": "no row has that column",
        f"{GRPO} --max_completion_length 4096": "--rope_scaling",
        "train model chats.jsonl --method dpo": "`chosen` and `rejected`",
        TRAIN: "--method",
    }.items():
        assert said in command(line, status=2).err, line
    assert not os.path.exists("outputs")


@on_ranks(1)
def test_inspect_shows_what_each_method_trains_on(folder):
    os.chdir(folder)
    chosen, rejected = tiny.sentence(50, 4), tiny.sentence(70, 7)
    said = command("inspect model rows.jsonl --method dpo --show 1").out
    assert said.index("preferred") < said.index(f"[[{chosen} </s>]]") < said.index("rejected") < said.index(rejected)
    said = command("inspect model rows.jsonl --method grpo --show 1").out
    assert said.rstrip().endswith("</s> assistant") and chosen not in said


@pytest.mark.full
@pytest.mark.parametrize("line", [f"{TRAIN} --method dpo", f"{GRPO} --lora --beta 0.1"])
def test_with_expert_parallelism(folder, line):
    write_model("qwen3_moe", max_position_embeddings=2048)
    run_commands(f"{line} --output_dir one", ranks=1)
    run_commands(f"{line} --cp 2 --ep 2 --output_dir two")
    assert_same_update("two", "one")
