"""`generate`, against plain greedy generation."""

import json
import os
from pathlib import Path

import peft
import pytest
import tiny
import transformers
from commands import command, write_chats, write_lines, write_model
from harness import on_ranks
from PIL import Image

GENERATE = "rows.jsonl --max_new_tokens 12"
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, "rope_theta": 10000.0}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("llama", max_position_embeddings=32)
    write_chats(4)
    return tmp_path


def printed(line):
    return [json.loads(row) for row in command(line).out.splitlines()]


def greedy(model, inputs):
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=2)
    return tiny.tokenizer().decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).split()


def questions():
    rows = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    template = tiny.tokenizer().apply_chat_template
    return [template(row["messages"][:-1], add_generation_prompt=True, return_tensors="pt") for row in rows]


@on_ranks(1)
def test_the_last_question_is_answered_greedily_whatever_the_checkpoint_prefers(folder):
    os.chdir(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    transformers.GenerationConfig(do_sample=True, temperature=2.0, num_beams=2).save_pretrained("model")
    lines = printed(f"generate model {GENERATE}")
    assert [line["answer"].split() for line in lines] == [greedy(model, inputs) for inputs in questions()]
    assert [line["reference"] for line in lines] == [tiny.sentence(50 + i, 8) for i in range(4)]
    sampled = printed(f"generate model {GENERATE} --temperature 1")
    assert lines != sampled == printed(f"generate model {GENERATE} --temperature 1")


@on_ranks(1)
def test_an_adapter_answers_with_its_scaling(folder):
    os.chdir(folder)
    command("train model rows.jsonl --lora --rope_scaling yarn --max_steps 3 --learning_rate 0.03")
    base = transformers.AutoModelForCausalLM.from_pretrained("model", rope_parameters=YARN, max_position_embeddings=64)
    model = peft.PeftModel.from_pretrained(base, "outputs")
    answers = [line["answer"].split() for line in printed(f"generate outputs {GENERATE}")]
    assert answers == [greedy(model, inputs) for inputs in questions()]
    assert answers != [line["answer"].split() for line in printed(f"generate model {GENERATE}")]


@on_ranks(1)
def test_an_image_is_prepared_as_the_processor_does(folder):
    os.chdir(folder)
    write_model("llava")
    image = Image.effect_noise((20, 16), 50).convert("RGB")
    image.save("a.png")
    write_lines([{"id": "a", "messages": [{"role": "user", "content": "<image> w11 w12"}], "images": ["a.png"]}])
    (line,) = printed(f"generate model {GENERATE}")
    inputs = tiny.llava_processor()(image, "user <image> w11 w12 </s> assistant", return_tensors="pt")
    assert line["answer"].split() == greedy(transformers.AutoModelForImageTextToText.from_pretrained("model"), inputs)
    assert (line["id"], line["reference"], line["prompt_tokens"]) == ("a", None, inputs["input_ids"].shape[1])


@on_ranks(1)
def test_it_says_what_the_model_is_not_given(folder):
    os.chdir(folder)
    write_lines([{"prompt": "w11 w12", "answer": "w13"}])
    out, err = command(f"generate model {GENERATE}")
    assert json.loads(out)["reference"] == "w13"
    assert "no part of the prompts: answer" in err and "without the chat template" in err
    assert "template" not in command(f"generate model {GENERATE} --columns prompt=instruction").err


@on_ranks(1)
def test_a_prompt_that_cannot_fit_is_refused_before_the_weights_load(folder):
    os.chdir(folder)
    os.remove("model/model.safetensors")
    assert "does not split" in command(f"generate model rows.jsonl --max_new_tokens {10**11}", status=2).err
    write_model("gpt2")
    assert "learnt a position" in command("generate model rows.jsonl --max_new_tokens 100000", status=2).err
