"""`train` ends with the model that was asked for, or says why not."""

import contextlib
import io
import json
import os
import resource
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import chats
import peft
import pytest
import torch
import transformers
from harness import on_ranks
from safetensors.torch import load_file

from hf_cp_trainer import ChatCollator, Pretrained, cli, read_chats
from hf_cp_trainer.cli import startup
from hf_cp_trainer.tuning import ranks
from hf_cp_trainer.tuning.launcher import launch
from hf_cp_trainer.tuning.trainer import TuningTrainer

IDS = torch.arange(10, 30)[None]


def prepare(template=chats.PLAIN_TEMPLATE, **settings):
    """Write a model whose EOS is not its template's closing token, and two data sets."""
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
    """Run the command in this process, check its exit status, and return what it prints."""
    words = f"train {line}".split()
    words[3:3] = "--learning_rate 0.01 --eval_rows 0".split()
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        assert cli.main(words) == status, printed.getvalue()
    return printed.getvalue()


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def file_contents(folder):
    return {x: x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def assert_same_weights(folder, other):
    got = load_file(next(Path(folder).glob("*model.safetensors")))
    want = load_file(next(Path(other).glob("*model.safetensors")))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def after_step(step, action):
    """A context in which `action(trainer)` runs as the step after this one begins."""

    def training_step(self, *args, **kwargs):
        if self.state.global_step == step:
            action(self)
        return super(TuningTrainer, self).training_step(*args, **kwargs)

    return mock.patch.object(TuningTrainer, "training_step", training_step)


def press_ctrl_c(_):
    raise KeyboardInterrupt


def send_sigterm(trainer):
    manager = trainer._cp_sigterm_callback.jit_manager
    manager.kill_wait = 0
    os.kill(os.getpid(), signal.SIGTERM)
    while not manager.is_checkpoint_requested:
        time.sleep(0.01)


@on_ranks(1)
def test_a_used_folder_holds_one_run_and_loses_none():
    prepare()
    train("model a.jsonl --lora --merge --save_steps 2")
    first = logits("outputs/merged")
    Path("outputs/notes.txt").write_text("mine")
    with after_step(3, press_ctrl_c):
        assert "outputs/_earlier-runs/1" in train("model b.jsonl --save_steps 2", 130)
    assert "checkpoint-2, at step 2 of 6" in train("model b.jsonl --save_steps 2 --resume")
    train("model b.jsonl --output_dir clean")
    torch.testing.assert_close(logits("outputs"), logits("clean"))
    torch.testing.assert_close(logits("outputs/_earlier-runs/1"), first)
    assert Path("outputs/notes.txt").exists() and not Path("outputs/merged").exists()


@on_ranks(1)
def test_no_input_is_replaced():
    prepare()
    train("model a.jsonl --lora --merge")
    before = file_contents(".")
    for line in ("model a.jsonl --output_dir ./model/", "outputs/merged a.jsonl"):
        assert "would replace its MODEL" in train(line, 2)
    assert file_contents(".") == before


@on_ranks(1)
def test_resuming_with_other_settings_is_refused_and_changes_nothing():
    prepare()
    Path("model").rename("other")
    prepare()
    shutil.copytree("model", "edited")
    config = transformers.AutoConfig.from_pretrained("edited")
    config.rope_parameters["rope_theta"] = 50.0
    config.save_pretrained("edited")
    train("model a.jsonl --lora --max_steps 4 --save_steps 2")
    before = file_contents("outputs")
    for cause, line in {
        "DATA's fingerprint": "model b.jsonl",
        "MODEL's fingerprint": "other a.jsonl",
        "MODEL's rope_parameters": "edited a.jsonl",
        "`lora_alpha` was 32, and is now 8": "model a.jsonl --lora_alpha 8",
        "`learning_rate`": "model a.jsonl --learning_rate 0.1",
        "`lr_scheduler_type`": "model a.jsonl --lr_scheduler_type cosine",
        "`max_length`": "model a.jsonl --max_length 30 --long_rows truncate",
    }.items():
        assert cause in train(f"{line} --lora --max_steps 4 --resume", 2)
    assert "at least 4 steps" in train(
        "model a.jsonl --lora --max_steps 3 --resume_from_checkpoint outputs/checkpoint-2", 2
    )
    assert file_contents("outputs") == before
    Path("a.jsonl").rename("moved.jsonl")
    assert "Step 6/6" in train("model moved.jsonl --lora --max_steps 6 --logging_steps 2 --save_steps 5 --resume")
    assert Path("outputs/checkpoint-5").exists() and Path("outputs/_earlier-runs/1/adapter_config.json").exists()


@pytest.mark.parametrize("saving", ["steps", "no"])
@on_ranks(1)
def test_a_finished_run_that_is_resumed_stays_as_it_is(saving):
    prepare()
    line = f"model a.jsonl --max_steps 2 --save_strategy {saving} --resume"
    train(line)
    before = file_contents("outputs")
    assert "Step" not in train(line) and file_contents("outputs") == before


@on_ranks(1)
def test_nan_names_its_step_and_rows():
    prepare()
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    model.model.embed_tokens.weight.data[chats.tokenizer().encode("4")[0]] = torch.nan
    model.save_pretrained("model")
    printed = train("model a.jsonl --lora", 1)
    assert f"step {printed.count('Step ') + 1} are NaN" in printed and "It held Row 5 of a.jsonl. " in printed
    assert os.listdir("outputs") == ["run.yaml"]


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
    batches = "--per_device_eval_batch_size 2 --dataloader_drop_last"  # which must drop no held-out row
    printed = train(f"model a.jsonl --eval_rows 3 --max_steps 1 --report_to tensorboard {batches}")
    batch = ChatCollator(transformers.AutoTokenizer.from_pretrained("model"))(list(read_chats("a.jsonl"))[3:])
    loss = transformers.AutoModelForCausalLM.from_pretrained("outputs")(**batch).loss
    assert f"Evaluation loss {loss:.4f}\nSaved" in printed
    assert not Path("runs").exists() and len(list(Path("outputs/runs").iterdir())) == 1


@on_ranks(1)
def test_bad_flags_get_one_line_before_the_weights_load():
    prepare()
    causes = {
        "--lora_r 8": "Add `--lora`",
        "--lora --lora_target_modules q_proj v_prj": "v_prj` names no layer",
        "--lora --lora_dropout 1": "less than 1",
        "--lora --lora_from model": "Give an adapter's folder",
        '--processor_options {"pading_side":"left"}': "Did you mean `padding_side`?",
        "--pack_length 99 --per_device_train_batch_size 2": "a batch is one pack",
        "--report_to swanlab": "is not installed",
        "--metric_for_best_model accuracy": "The only metric is `loss`",
        '--lr_scheduler_kwargs {"foo":1}': "do not suit the linear schedule",
        '--lr_scheduler_kwargs {"foo":1} --lr_scheduler_type constant': "ignores `--lr_scheduler_kwargs`",
        "--lr_scheduler_kwargs {foo}": "Give a JSON object",
        "--gradient_accumulation_steps 0": "Give 1 or more",
        "--max_steps 0": "Give 1 or more",
        "--num_train_epochs 0": "Give more than 0",
        "--do_train false": "always trains",
        "--optim_args momentum=0.9": "has `momentum`",
        "--optim sgd --optim_args momentum=0.9,foo=1": "has `foo`",
        "--use_liger_kernel --use_cpu": "needs a GPU",
        "--eval_steps 2": "no row is held out",
        "--dataloader_drop_last --per_device_train_batch_size 8": "would drop all 6 examples",
    }
    with mock.patch.object(Pretrained, "model", side_effect=AssertionError):
        for flags, cause in causes.items():
            last_line = train(f"model a.jsonl {flags}", 2).splitlines()[-1]
            assert last_line.startswith("hf-cp-trainer: ") and cause in last_line, flags
    assert not Path("outputs").exists()
    optimizer = '--optim sgd --optim_args momentum=0 --lr_scheduler_type cosine --lr_scheduler_kwargs {"num_cycles":1}'
    train(f'model a.jsonl --no_lora --lora_r 8 --processor_options {{"padding_side":"left"}} --max_steps 1 {optimizer}')


@on_ranks(1)
def test_a_disk_that_is_full_gets_one_line():
    prepare()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    assert train("model a.jsonl", 2).splitlines()[-1].startswith("hf-cp-trainer: Cannot write to outputs")
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert "Step 1/6" in train("model a.jsonl --resume")


@on_ranks(1)
def test_another_error_in_a_save_is_not_blamed_on_the_disk():
    prepare()
    with mock.patch.object(TuningTrainer, "_save", side_effect=torch.OutOfMemoryError):
        with pytest.raises(torch.OutOfMemoryError):
            train("model a.jsonl --max_steps 1")


@on_ranks(1)
def test_a_rewound_run_saves_its_own_model():
    prepare()
    train("model a.jsonl --save_steps 2")
    train("model b.jsonl --save_steps 2 --resume_from_checkpoint outputs/checkpoint-2 --ignore_data_skip")
    assert_same_weights("outputs", "outputs/checkpoint-6")
    assert_same_weights("outputs/_earlier-runs/1", "outputs/_earlier-runs/1/checkpoint-6")
    assert not logits("outputs").equal(logits("outputs/_earlier-runs/1"))


# The loss falls, so with `--greater_is_better` the first checkpoint is the best.
EVALUATED = "model a.jsonl --eval_rows 2 --eval_steps 1 --save_steps 1 --lr_scheduler_type constant"
BEST = "--load_best_model_at_end --greater_is_better true"


@on_ranks(1)
def test_a_finished_run_that_is_resumed_for_its_best_model_saves_that():
    prepare()
    train(EVALUATED)
    train(f"{EVALUATED} {BEST} --resume")
    assert_same_weights("outputs", "outputs/checkpoint-1")
    before = file_contents("outputs")
    train(f"{EVALUATED} {BEST} --resume")
    assert file_contents("outputs") == before


@on_ranks(1)
def test_the_last_checkpoint_stays_beside_the_best():
    prepare()
    line = f"{EVALUATED} {BEST} --save_total_limit 1"
    train(f"{line} --max_steps 6 --output_dir straight")
    with after_step(2, send_sigterm):
        assert "saved step 3" in train(f"{line} --max_steps 4 --enable_jit_checkpoint", 143)
    assert "at step 3 of 4" in train(f"{line} --max_steps 4 --resume")
    assert "holds the best weights" in train(f"{line} --max_steps 6 --resume_from_checkpoint outputs", 2)
    train(f"{line} --max_steps 6 --resume")
    assert_same_weights("outputs/checkpoint-6", "straight/checkpoint-6")
    assert_same_weights("outputs", "straight")


@on_ranks(1)
def test_a_generation_config_with_ignored_flags_is_saved():
    prepare()
    Path("model/generation_config.json").write_text('{"temperature": 0.7, "eos_token_id": 258}')
    for flags, folder in (("", "outputs"), ("--lora --merge", "outputs/merged")):
        train(f"model a.jsonl --max_steps 1 {flags}")
        config = transformers.GenerationConfig.from_pretrained(folder)
        assert (config.temperature, config.eos_token_id) == (0.7, [258, 257])


@on_ranks(1)
def test_an_adapters_tokenizer_ends_at_the_closing_token_unless_it_was_trained_on_plain_text():
    prepare()
    train("model a.jsonl --lora --max_steps 2 --save_steps 1")
    assert transformers.AutoTokenizer.from_pretrained("outputs").eos_token == "</s>"
    chats.write(Path(), {"text": "Rain"})
    train("model rows.jsonl --lora")
    assert transformers.AutoTokenizer.from_pretrained("outputs").eos_token == "<image>"


@on_ranks(1)
def test_the_remedy_for_a_refused_resume_starts_from_the_adapter():
    prepare()
    train("model a.jsonl --lora --lora_r 4 --lora_alpha 64 --max_steps 2")
    assert "outputs/checkpoint-2 as MODEL" in train("model b.jsonl --lora --resume", 2)
    assert "would replace its adapter" in train("outputs/checkpoint-2 b.jsonl", 2)
    train("outputs/checkpoint-2 b.jsonl --output_dir next --max_steps 2 --warmup_steps 1 --save_steps 1")
    train("model b.jsonl --lora --lora_from outputs/checkpoint-2 --output_dir other --max_steps 2 --warmup_steps 1")
    assert_same_weights("other", "next")
    torch.testing.assert_close(logits("next/checkpoint-1"), logits("outputs"))  # the first step's rate is zero
    assert not logits("next").equal(logits("outputs"))


@on_ranks(1)
def test_the_users_own_files_are_neither_moved_nor_changed():
    prepare()
    Path("README.md").write_text("# My project")
    for _ in range(2):
        train("model a.jsonl --lora --max_steps 1 --output_dir .")
    assert Path("README.md").read_text() == "# My project"
    Path("merged").mkdir()
    Path("merged/model.safetensors").write_text("mine")
    assert "your own merged" in train("model a.jsonl --lora --merge --output_dir .", 2)
    Path("config.json").write_text('{"max_steps": 1}')
    before = file_contents(".")
    assert "your own config.json" in train("model a.jsonl --output_dir . --config config.json", 2)
    assert file_contents(".") == before


@on_ranks(1)
def test_no_fused_kernels_gets_to_the_trainer():
    prepare()
    seen = []
    with after_step(0, lambda trainer: seen.append(trainer.cp_config.fused_kernels)):
        train("model a.jsonl --max_steps 1")
        train("model a.jsonl --max_steps 1 --no_fused_kernels")
    assert seen == [True, False]


@on_ranks(1)
def test_ranks_on_rtx_40_cards_get_the_variables_that_accelerate_demands():
    prepare()
    with (
        mock.patch.object(torch.cuda, "device_count", return_value=2),
        mock.patch.object(ranks, "check_cuda_p2p_ib_support", return_value=False),
        mock.patch.object(sys, "executable", shutil.which("sh")),
        mock.patch.object(startup, "launch", partial(launch_shell, "echo $NCCL_P2P_DISABLE$NCCL_IB_DISABLE > $RANK")),
    ):
        train("model a.jsonl")
    assert [Path(rank).read_text() for rank in "01"] == ["11\n", "11\n"]


def launch_shell(script, _, *args):
    return launch(["-c", script], *args)
