"""`train`: extending the context, going on from an adapter, the towers' options, and the files that describe a run."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
import yaml
from commands import command, run_commands, weights_in, write_chats, write_model
from files import write_media, write_rows
from harness import on_ranks
from huggingface_hub import ModelCard

from hf_cp_trainer.compat.bitsandbytes import keep_4_bit_layout

TRAIN = "train model rows.jsonl --max_steps 3 --learning_rate 0.01"
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32, "rope_theta": 10000.0}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model for 32 tokens, and rows of up to 77."""
    monkeypatch.chdir(tmp_path)
    write_model("llama", max_position_embeddings=32)
    write_chats(12)
    return tmp_path


def plain_loss(model, row):
    """The loss of a row's answer, with no code of ours."""
    messages = json.loads(Path("rows.jsonl").read_text().splitlines()[row])["messages"]
    ids = tiny.tokenizer().apply_chat_template(messages, return_tensors="pt")["input_ids"]
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 9, -100)
    return model(ids, labels=labels).loss.item()


def results_in(folder):
    return json.loads(Path(folder, "all_results.json").read_text())


@on_ranks(1)
def test_a_sequence_past_the_limit_is_refused_before_the_weights_load(folder):
    os.chdir(folder)
    os.remove("model/model.safetensors")
    assert "`--rope_scaling yarn`" in command(TRAIN, status=2).err and not os.path.exists("outputs")
    short = "--max_length 32 --long_rows drop --rope_scaling yarn"
    assert "`--rope_scaling` changes nothing" in command(f"{TRAIN} {short}", status=2).err
    assert "the model's limit is 32" in command("inspect model rows.jsonl").err
    assert "--rope_scaling yarn" in command("plan model --length 64 --gpus 2").out


@on_ranks(1)
def test_the_saved_model_has_the_scaling_that_it_was_trained_with(folder):
    os.chdir(folder)
    said = command(f"{TRAIN} --rope_scaling yarn").out
    assert all(word in said for word in ("yarn with a factor of 3", "lr 1.00e-02", "grad norm", "MFU", "GiB"))
    model = transformers.AutoModelForCausalLM.from_pretrained("outputs")
    assert (model.config.max_position_embeddings, model.config.rope_parameters) == (96, YARN)
    assert results_in("outputs")["eval_loss"] == pytest.approx(plain_loss(model, -1), rel=1e-5)
    assert "rope_parameters" in command(f"{TRAIN} --rope_scaling linear --resume", status=2).err


@on_ranks(1)
def test_an_adapter_carries_its_scaling_and_trains_on(folder):
    os.chdir(folder)
    command(f"{TRAIN} --lora --lora_r 4 --rope_scaling yarn --merge --output_dir first")
    base = transformers.AutoModelForCausalLM.from_pretrained("model", rope_parameters=YARN, max_position_embeddings=96)
    loss = plain_loss(peft.PeftModel.from_pretrained(base, "first"), -1)
    assert results_in("first")["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert plain_loss(transformers.AutoModelForCausalLM.from_pretrained("first/merged"), -1) == pytest.approx(
        loss, rel=1e-5
    )

    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    said = command("train ../first/checkpoint-3 ../rows.jsonl --max_steps 1").out
    assert f"Evaluation loss {loss:.4f}\nStep 1" in said
    assert Path("outputs/context_config.json").read_text() == Path("../first/context_config.json").read_text()
    first, second = weights_in("../first"), weights_in("outputs")
    torch.testing.assert_close(second, first, rtol=0, atol=3e-4)
    assert not any(second[name].equal(first[name]) for name in first)
    assert "Leave `--lora_r` out" in command("train ../first ../rows.jsonl --lora_r 8", status=2).err
    assert "replace its adapter" in command("train outputs ../rows.jsonl", status=2).err

    os.rename("../model", "../moved")
    assert "--lora_from" in command("inspect ../first ../rows.jsonl", status=2).err
    assert command("inspect ../moved ../rows.jsonl --lora_from ../first").err == ""


@pytest.mark.parametrize(
    "flags",
    [
        "--lora --lora_dropout 0.1 --pack_length 96 --rope_scaling yarn --warmup_steps 1 --save_strategy no",
        pytest.param("--rope_theta 5e4 --optim sgd --seed 7 --weight_decay 0.1", marks=pytest.mark.full),
    ],
)
@on_ranks(1)
def test_run_yaml_repeats_a_run_bit_for_bit(folder, flags):
    os.chdir(folder)
    command(f"{TRAIN} {flags} --hub_token hf_secret")
    first = weights_in("outputs")
    recorded = Path("outputs/run.yaml").read_text()
    assert not any("hf_secret" in Path("outputs", name).read_text() for name in ("run.yaml", "README.md"))
    os.chdir("model")
    command("train --config ../outputs/run.yaml")
    torch.testing.assert_close(weights_in("../outputs"), first, rtol=0, atol=0)
    assert yaml.safe_load(Path("../outputs/run.yaml").read_text()) == yaml.safe_load(recorded)
    assert {"run.yaml", "all_results.json", "README.md"} <= set(os.listdir("../outputs/_earlier-runs/1"))
    command("inspect --config ../outputs/run.yaml")


@on_ranks(1)
def test_the_card_has_the_results_and_users_text_stays_text(folder):
    os.chdir(folder)
    name = "a: ```b\n# [c](d) <img src=x>.jsonl"
    shutil.copy("rows.jsonl", name)
    command(["train", "model", name, "--max_steps=2", "--rope_scaling=none", "--run_name", "````\n---\nx: | y"])
    card = ModelCard.load("outputs/README.md")
    assert card.data.library_name == "transformers" and f"{results_in('outputs')['eval_loss']:.4f}" in card.text
    assert f"| transformers | {transformers.__version__} |" in card.text and "held-out rows, before" in card.text
    before, block, after = card.text.split("`````")
    shown = yaml.safe_load(block.removeprefix("yaml"))
    assert shown["data"] == [str(folder / name)] and "<img" not in before + after
    assert shown.items() <= yaml.safe_load(Path("outputs/run.yaml").read_text()).items()


@on_ranks(1)
def test_a_users_own_files_are_not_written_over(folder):
    os.chdir(folder)
    os.mkdir("outputs")
    Path("outputs/README.md").write_text("mine")
    Path("outputs/run.yaml").write_text("rope_scaling: none")
    assert "your own outputs/run.yaml" in command(f"{TRAIN} --config outputs/run.yaml", status=2).err
    os.rename("outputs/run.yaml", "outputs/job.yaml")
    command(f"{TRAIN} --config outputs/job.yaml")
    assert Path("outputs/README.md").read_text() == "mine"


@pytest.fixture
def vision_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("llava")
    write_rows(tmp_path, *[write_media(tmp_path)["image"]] * 4)
    return tmp_path


def changes(folder):
    """How far each weight has moved from the base model's."""
    before, after = (
        transformers.AutoModelForImageTextToText.from_pretrained(x).state_dict() for x in ("model", folder)
    )
    return {name: after[name] - before[name] for name in before}


def test_towers_are_frozen_or_have_their_own_rate(vision_folder):
    step = "train model rows.jsonl --cp 2 --optim sgd --learning_rate 0.1 --max_grad_norm 1e9 --max_steps"
    run_commands(
        f"{step} 1 --output_dir all",
        f"{step} 1 --output_dir frozen --freeze_towers",
        f"{step} 1 --output_dir slow --tower_learning_rate 0.025",
        f"{step} 2 --output_dir straight --tower_learning_rate 0.025 --save_steps 1",
        f"{step} 2 --output_dir resumed --tower_learning_rate 0.025 --resume_from_checkpoint straight/checkpoint-1",
    )
    usual = changes("all")
    for folder, factor in (("frozen", 0), ("slow", 0.25)):
        expected = {name: x * factor if "vision" in name or "projector" in name else x for name, x in usual.items()}
        torch.testing.assert_close(changes(folder), expected, rtol=1e-3, atol=2e-7)
    assert usual["model.multi_modal_projector.linear_1.weight"].abs().max() > 1e-4
    torch.testing.assert_close(changes("resumed"), changes("straight"), rtol=0, atol=0)


@pytest.mark.full
def test_a_checkpoint_as_the_model_keeps_the_adapters_that_its_run_had_frozen(vision_folder):
    *_, of_checkpoint, of_final_model = run_commands(
        f"{TRAIN} --cp 2 --lora --lora_target_modules all-linear --learning_rate 0.05 --output_dir first",
        "train first rows.jsonl --cp 2 --freeze_towers --max_steps 1 --output_dir second",
        "evaluate second/checkpoint-1 rows.jsonl --json",
        "evaluate second rows.jsonl --json",
    )
    assert json.loads(of_checkpoint.out)["loss"] == json.loads(of_final_model.out)["loss"]


@on_ranks(1)
def test_4_bit_weights_leave_out_those_that_a_layer_reads_itself(folder):
    os.chdir(folder)
    write_model("nemotron_h")
    command(f"{TRAIN} --lora --load_in_4bit")
    assert all(weight.any() for weight in weights_in("outputs").values())


@on_ranks(1)
def test_flags_that_would_have_no_effect_are_refused(vision_folder):
    os.chdir(vision_folder)
    assert "No weight of the towers" in command(f"{TRAIN} --lora --tower_learning_rate 1e-3", status=2).err
    assert "Add `--lora`" in command(f"{TRAIN} --load_in_4bit", status=2).err
    assert "embed_tokens" in command(f"{TRAIN} --lora --lora_modules_to_save embed", status=2).err


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.full)])
def test_modules_to_save_are_trained_and_merged(folder, is_tied):
    write_model("llama", tie_word_embeddings=is_tied)
    run_commands(f"{TRAIN} --cp 2 --lora --lora_modules_to_save embed_tokens norm --merge")
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    merged = transformers.AutoModelForCausalLM.from_pretrained("outputs/merged")
    assert not merged.model.norm.weight.equal(base.model.norm.weight)
    assert merged.lm_head.weight.equal(base.lm_head.weight) != is_tied
    for model in (merged, peft.PeftModel.from_pretrained(base, "outputs")):
        assert plain_loss(model, -1) == pytest.approx(results_in("outputs")["eval_loss"], rel=1e-5)


def test_4_bit_weights_train_as_on_one_process(folder):
    line = f"{TRAIN} --lora --load_in_4bit --rope_scaling none --optim sgd"
    run_commands(f"{line} --cp 2 --output_dir two --merge")
    run_commands(f"{line} --output_dir one", ranks=1)
    torch.testing.assert_close(weights_in("two"), weights_in("one"), rtol=1e-3, atol=1e-6)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = transformers.AutoModelForCausalLM.from_pretrained("model", quantization_config=nf4)
    keep_4_bit_layout(base)
    loss = plain_loss(peft.PeftModel.from_pretrained(base, "two"), -1)
    assert results_in("two")["eval_loss"] == pytest.approx(loss, rel=1e-4)
    assert "quantization_config" not in Path("two/merged/config.json").read_text()


@on_ranks(1)
def test_dynamic_rope_trains_past_the_limit_that_it_keeps(folder):
    os.chdir(folder)
    command(f"""{TRAIN} --rope_scaling '{{"rope_type": "dynamic", "factor": 3}}'""")
    config = transformers.AutoConfig.from_pretrained("outputs")
    assert (config.max_position_embeddings, config.rope_parameters["rope_type"]) == (32, "dynamic")


@on_ranks(1)
def test_an_adapters_checkpoint_resumes_as_its_own_model(folder):
    os.chdir(folder)
    command(f"{TRAIN} --rope_scaling yarn --lora --lora_target_modules q_proj --save_steps 2")
    checkpoint = "outputs/checkpoint-2"
    command(f"{TRAIN.replace('model', checkpoint)} --resume_from_checkpoint {checkpoint} --output_dir again")
    torch.testing.assert_close(weights_in("again"), weights_in("outputs"), rtol=0, atol=0)
