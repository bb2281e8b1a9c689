"""`train` ends with the model that was asked for, or says why not."""

import contextlib
import io
import json
import resource
import signal
from pathlib import Path

import chats
import peft
import pytest
import torch
import transformers
from harness import on_ranks
from safetensors.torch import load_file

from hf_cp_trainer import ChatCollator, cli, read_chats
from hf_cp_trainer.tuning.trainer import TuningTrainer

IDS = torch.arange(10, 30)[None]


def prepare(template=chats.PLAIN_TEMPLATE, **settings):
    """A model whose EOS is not its template's closing, and two data sets."""
    tokenizer = chats.tokenizer(template)
    tokenizer.eos_token = "<image>"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=258, **sizes, **settings)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    for name in "ab":
        rows = [[chats.said("user", f"{name}{i}?"), chats.said("assistant", name * 3 ** (i % 4))] for i in range(6)]
        chats.write(Path(), *({"messages": row} for row in rows)).rename(f"{name}.jsonl")


def train(line, status=0):
    """Return what it prints."""
    words = f"train {line}".split()
    words[3:3] = "--learning_rate 0.01 --eval_rows 0".split()
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
        assert cli.main(words) == status, printed.getvalue()
    return printed.getvalue()


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def files(folder):
    return {x: x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


@contextlib.contextmanager
def dying_at(step):
    def mortal(self, *args, **kwargs):
        if self.state.global_step == step:
            raise KeyboardInterrupt
        return super(TuningTrainer, self).training_step(*args, **kwargs)

    TuningTrainer.training_step = mortal
    yield
    del TuningTrainer.training_step


@on_ranks(1)
def test_a_used_folder_holds_one_run_and_loses_none():
    prepare()
    train("model a.jsonl --lora --merge --save_steps 2")
    first = logits("outputs/merged")
    Path("outputs/notes.txt").write_text("mine")
    with dying_at(3):
        assert "outputs/earlier-runs/1" in train("model b.jsonl --save_steps 2", 130)
    assert "checkpoint-2, at step 2 of 6" in train("model b.jsonl --save_steps 2 --resume")
    train("model b.jsonl --output_dir clean")
    torch.testing.assert_close(logits("outputs"), logits("clean"))
    torch.testing.assert_close(logits("outputs/earlier-runs/1"), first)
    assert Path("outputs/notes.txt").exists() and not Path("outputs/merged").exists()


@on_ranks(1)
def test_no_input_is_replaced():
    prepare()
    train("model a.jsonl --lora --merge")
    before = files(".")
    for line in ("model a.jsonl --output_dir ./model/", "outputs/merged a.jsonl"):
        assert "would replace its MODEL" in train(line, 2)
    assert files(".") == before


@on_ranks(1)
def test_resuming_with_other_settings_is_refused_and_changes_nothing():
    prepare()
    Path("model").rename("other")
    prepare()
    train("model a.jsonl --lora --max_steps 4 --save_steps 2")
    before = files("outputs")
    for cause, line in {
        "DATA's fingerprint": "model b.jsonl",
        "MODEL's fingerprint": "other a.jsonl",
        "`lora_alpha` was 32, and is now 8": "model a.jsonl --lora_alpha 8",
        "`learning_rate`": "model a.jsonl --learning_rate 0.1",
        "`lr_scheduler_type`": "model a.jsonl --lr_scheduler_type cosine",
        "`max_length`": "model a.jsonl --max_length 30 --long_rows truncate",
    }.items():
        assert cause in train(f"{line} --lora --max_steps 4 --resume", 2)
    assert "a run of 4 steps" in train(
        "model a.jsonl --lora --max_steps 3 --resume_from_checkpoint outputs/checkpoint-2", 2
    )
    assert files("outputs") == before
    Path("a.jsonl").rename("moved.jsonl")
    assert "Step 6/6" in train("model moved.jsonl --lora --max_steps 6 --logging_steps 2 --save_steps 5 --resume")
    assert Path("outputs/checkpoint-5").exists() and Path("outputs/earlier-runs/1/adapter_config.json").exists()


@pytest.mark.parametrize("saving", ["steps", "no"])
@on_ranks(1)
def test_a_finished_run_that_is_resumed_stays_as_it_is(saving):
    prepare()
    line = f"model a.jsonl --max_steps 2 --save_strategy {saving} --resume"
    train(line)
    before = files("outputs")
    assert "Step" not in train(line) and files("outputs") == before


@on_ranks(1)
def test_nan_names_its_step_and_rows():
    prepare()
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    model.model.embed_tokens.weight.data[chats.tokenizer().encode("4")[0]] = torch.nan
    model.save_pretrained("model")
    printed = train("model a.jsonl --lora", 1)
    assert f"step {printed.count('Step ') + 1} are NaN" in printed and "It held Row 5 of a.jsonl. " in printed
    assert not files("outputs")


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
@on_ranks(1)
def test_an_adapter_on_a_tied_weight_is_saved_alone_and_merges_exactly(target):
    prepare(tie_word_embeddings=True)
    train(f"model a.jsonl --lora --merge --lora_target_modules q_proj {target}")
    adapted = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("model"), "outputs")
    torch.testing.assert_close(logits("outputs/merged"), adapted(input_ids=IDS).logits, rtol=1e-4, atol=1e-5)
    assert all("lora_" in name for name in load_file("outputs/checkpoint-6/adapter_model.safetensors"))
    for folder in ("outputs", "outputs/merged"):
        assert json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"] == [258, 257]


@on_ranks(1)
def test_the_evaluation_loss_is_the_mean_over_tokens():
    prepare()
    printed = train("model a.jsonl --eval_rows 3 --max_steps 1 --report_to tensorboard")
    batch = ChatCollator(transformers.AutoTokenizer.from_pretrained("model"))(list(read_chats("a.jsonl"))[3:])
    loss = transformers.AutoModelForCausalLM.from_pretrained("outputs")(**batch).loss
    assert f"Evaluation loss {loss:.4f}\nSaved" in printed
    assert not Path("runs").exists() and len(list(Path("outputs/runs").iterdir())) == 1


@on_ranks(1)
def test_flags_that_would_be_ignored_are_refused():
    prepare()
    for flags, cause in {
        "--lora_r 8": "Add `--lora`",
        "--lora --lora_target_modules q_proj v_prj": "v_prj` names no layer",
        '--processor_options {"pading_side":"left"}': "Did you mean `padding_side`?",
        "--pack_length 99 --per_device_train_batch_size 2": "a batch is one pack",
        "--report_to swanlab": "is not installed",
    }.items():
        (line,) = train(f"model a.jsonl {flags}", 2).splitlines()
        assert cause in line
    assert not Path("outputs").exists()
    train('model a.jsonl --no_lora --lora_r 8 --processor_options {"padding_side":"left"} --max_steps 1')


@on_ranks(1)
def test_a_disk_that_takes_no_more_gets_one_line():
    prepare()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    assert train("model a.jsonl", 2).splitlines()[-1].startswith("hf-cp-trainer: Cannot write to outputs")
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert "Step 1/6" in train("model a.jsonl --resume")
