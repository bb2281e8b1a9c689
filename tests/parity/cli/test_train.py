"""`hf-cp-trainer train` and `inspect`, as a user runs them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import peft
import psutil
import pytest
import tiny
import torch
import transformers
from accelerate import Accelerator
from files import CONFIGS, ROOT, write_media, write_rows
from harness import on_ranks
from safetensors.torch import load_file
from zoo import FAMILIES

from hf_cp_trainer import cli

PACKED_LORA = "--lora --pack_length 48 --num_train_epochs 3 --save_steps 1 --learning_rate 0.01 --eval_rows 2"


def prepare(folder):
    FAMILIES["llava"].build().save_pretrained(folder / "model")
    tiny.llava_processor().save_pretrained(folder / "model")
    questions = []
    for i in range(6):
        questions += [write_media(folder)["image"], tiny.sentence(i, 3 + 4 * i)]
    write_rows(folder, *questions)
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return prepare(tmp_path)


def adapter_in(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


def start(options, *launcher, path=ROOT):
    command = [sys.executable, *launcher, "-m", "hf_cp_trainer.cli", "train", "model", "rows.jsonl", *options.split()]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": f"{ROOT}:{path}"}
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output[-4000:]
    return output


def interrupt(process, line, number):
    """Send the signal after that line. Return once every rank has ended."""
    assert any(line in printed for printed in process.stdout)
    ranks = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    output = process.communicate(timeout=60)[0]  # the ranks hold the pipe open
    survivors = [x for x in psutil.wait_procs(ranks, timeout=5)[1] if x.status() != psutil.STATUS_ZOMBIE]
    assert len(ranks) >= 2 and not survivors
    return output


@pytest.mark.parametrize("batches", ["--pack_length 48", pytest.param("--packing", marks=pytest.mark.full)])
@on_ranks(2)
def test_replicas_resume_inside_a_later_epoch(folder, batches):
    os.chdir(folder)
    line = f"train model rows.jsonl --lora {batches} --eval_rows 2 --max_steps 8 --save_steps 7 --learning_rate 0.01"
    with mock.patch.object(Accelerator, "end_training"):  # which would end the process group
        assert cli.main(f"{line} --output_dir straight".split()) == 0
        torch.distributed.barrier()
        assert cli.main(f"{line} --output_dir out --resume_from_checkpoint straight/checkpoint-7".split()) == 0
    torch.distributed.barrier()
    torch.testing.assert_close(adapter_in("out"), adapter_in("straight"), rtol=0, atol=0)


@pytest.mark.full
def test_a_killed_run_resumes_to_the_weights_of_one_plain_process(folder):
    finish(start(f"{PACKED_LORA} --output_dir straight"))
    interrupt(start(f"{PACKED_LORA} --cp 2 --output_dir out"), "Step 7/", signal.SIGKILL)
    output = finish(start(f"{PACKED_LORA} --cp 2 --output_dir out --resume --merge"))
    assert "Step 1/" not in output and "tokens/s" in output and "Warning" not in output
    torch.testing.assert_close(adapter_in("out"), adapter_in("straight"), rtol=1e-3, atol=1e-4)
    ids = torch.arange(10, 30)[None]
    adapted = peft.PeftModel.from_pretrained(FAMILIES["llava"].build(), "out")
    merged = transformers.AutoModelForImageTextToText.from_pretrained("out/merged")
    torch.testing.assert_close(merged(ids).logits, adapted(input_ids=ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.full
def test_replicas_resume_exactly_and_ctrl_c_leaves_no_rank(folder):
    options = f"{PACKED_LORA} --num_processes 2 --lora_dropout 0.1 --num_train_epochs 6"
    finish(start(f"{options} --output_dir straight"))
    process = start(f"{options} --output_dir out")
    assert "Traceback" not in interrupt(process, "Step 5/", signal.SIGINT) and process.returncode == 130
    finish(start(f"{options} --output_dir out --resume"))
    torch.testing.assert_close(adapter_in("out"), adapter_in("straight"), rtol=0, atol=0)


@pytest.mark.full
def test_under_accelerate_launch(folder):
    launcher = f"-m accelerate.commands.launch --config_file {CONFIGS / 'cpu_2.yaml'} --main_process_port 0".split()
    output = finish(start("--max_steps 2 --output_dir out", *launcher))
    assert "cp=2" in output and output.count("12 rows") == 1
    assert transformers.AutoModelForImageTextToText.from_pretrained("out").num_parameters()


@pytest.mark.full
def test_bad_input_that_only_the_ranks_find(folder):
    output = finish(start("--cp 2 --resume_from_checkpoint nowhere"), status=2)
    assert output.count("nowhere is not a complete checkpoint") == 1 and "Traceback" not in output


@pytest.mark.full
def test_a_killed_rank_gets_one_line(folder):
    process = start("--cp 2 --max_steps 1000")
    assert any("Step 2/" in printed for printed in process.stdout)
    psutil.Process(process.pid).children()[1].kill()
    (line,) = [x for x in finish(process, status=137).splitlines() if not x.startswith("Step")]
    assert "was ended by SIGKILL" in line


@pytest.mark.full
def test_a_second_run_cannot_use_the_folder_of_a_running_one(folder):
    process = start("--max_steps 100000")
    assert any("Step 2/" in printed for printed in process.stdout)
    assert "Another run is writing to outputs" in finish(start(""), status=2)
    process.kill()


SLOW_STEP = """
import sys, time
from hf_cp_trainer.tuning.trainer import TuningTrainer
def slow(self, *args, step=TuningTrainer.training_step):
    time.sleep(40 * (self.state.global_step == 2))
    return step(self, *args)
TuningTrainer.training_step = slow
"""


@pytest.mark.full
@pytest.mark.parametrize("signalled", ["the command", "every process"])
def test_sigterm_saves_at_the_end_of_a_long_step(folder, signalled):
    (folder / "sitecustomize.py").write_text(SLOW_STEP)
    process = start("--cp 2 --max_steps 9 --enable_jit_checkpoint", path=folder)
    assert any("Step 2/" in printed for printed in process.stdout)
    command = psutil.Process(process.pid)
    for target in [command, *(command.children(recursive=True) if signalled == "every process" else ())]:
        target.terminate()
    assert "saved step 3" in finish(process, status=143)
    assert {x.name for x in Path("outputs").iterdir()} == {"checkpoint-3", "run.yaml"}
    assert "Step 4/9" in finish(start("--max_steps 9 --resume"))


@on_ranks(1)
def test_flags_override_a_yaml_file():
    prepare(Path())
    Path("run.yaml").write_bytes(
        "learning_rate: 1e-3\r\nsave_strategy: no\r\nmax-steps: 9\r\nlora: true".encode("utf-8-sig")
    )
    assert cli.main("train model rows.jsonl --config run.yaml --max_steps 1 --output_dir out".split()) == 0
    args = torch.load("out/training_args.bin", weights_only=False)
    assert (args.learning_rate, args.save_strategy, args.max_steps) == (1e-3, "no", 1)
    assert Path("out/adapter_config.json").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("lora_rank: 4", "no option"), ("max_steps: many", "invalid int"), ("long_rows: cut", "invalid choice")],
)
def test_a_bad_yaml_file_gets_one_line(tmp_path, capsys, text, cause):
    (tmp_path / "run.yaml").write_text(text)
    assert cli.main(["train", "model", "rows.jsonl", "--config", str(tmp_path / "run.yaml")]) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert cause in printed


@pytest.mark.full
def test_ranks_start_from_an_adapter(folder):
    finish(start("--lora --max_steps 2 --learning_rate 0.01"))
    finish(start("--lora --lora_from outputs --cp 2 --max_steps 1 --learning_rate 0 --output_dir next"))
    torch.testing.assert_close(adapter_in("next"), adapter_in("outputs"), rtol=0, atol=0)


def test_inspect(folder, capsys):
    assert cli.main("inspect model rows.jsonl --json --show 2".split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["row_count"], found["layouts"], len(found["rows"])) == (12, {"messages": 12}, 2)
    assert found["rows"][1]["labels"] == [-100] * 6 + found["rows"][1]["input_ids"][6:] and found["media_share"] > 0
    (folder / "other.jinja").write_text("w99 " + tiny.TEMPLATE)
    assert (
        cli.main("inspect model rows.jsonl --chat-template other.jinja --max_length 30 --long_rows drop".split()) == 0
    )
    output = capsys.readouterr().out
    assert "w99" in output and "[[" in output and "Dropped:" in output and "Row 12" in output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train model nothing.jsonl", "There is no file"),
        ("train ./nothing rows.jsonl", "There is no folder"),
        ("train model rows.jsonl --cp 2 --max_length 20", "Row 1 of rows.jsonl"),
        ("train model rows.jsonl --cp 2 --num_processes 3", "do not fill"),
        ("train model rows.jsonl --eval_rows 12", "between 0 and 11"),
        ("train model rows.jsonl --merge", "Add `--lora`"),
        ("train model rows.jsonl --config rows.jsonl", "not YAML"),
        ("inspect model rows.jsonl --chat-template nothing", "nothing"),
    ],
)
def test_bad_input_gets_one_line(folder, capsys, line, cause):
    capsys.readouterr()
    assert cli.main(line.split()) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert cause in printed


def test_a_missing_extra_gets_the_pip_command(folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert cli.main("train model rows.jsonl --lora".split()) == 2
    assert capsys.readouterr().err.endswith("(peft). In the checkout, run: pip install '.[train]'\n")
