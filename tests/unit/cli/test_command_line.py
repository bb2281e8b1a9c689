"""Reading the command line and `--config` files."""

import dataclasses
import os
import re
import subprocess
import sys

import pytest
from files import ROOT

from hf_cp_trainer import cli
from hf_cp_trainer.cli.command_line import parse
from hf_cp_trainer.cli.commands import COMMANDS, TRAIN_EPILOG
from hf_cp_trainer.options.methods import ARGUMENTS_CLASSES, argument_names


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("--version", 0, "hf-cp-trainer 0."),
        ("--help", 0, "evaluate"),
        ("train --help", 0, "Default: train."),
        ("trian model data", 2, "Did you mean `train`?"),
        ("train model data --lr_schedular_type cosine", 2, "Did you mean `--lr_scheduler_type`?"),
        ("train model data --method dpo --bta 0.1", 2, "Did you mean `--beta`?"),
        ("train model data --beta 0.1", 2, "It needs `--method dpo`"),
        ("generate model data --max-new-token 3", 2, "Did you mean `--max_new_tokens`?"),
        ("verify model --cp two", 2, "'two' is not an integer"),
    ],
)
def test_help_and_mistakes_are_answered_without_the_slow_imports(line, status, said):
    command = [sys.executable, "-X", "importtime", "-m", "hf_cp_trainer.cli", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == status and said in done.stdout + done.stderr
    assert "argparse" in done.stderr and not re.search(r"\| +(torch|transformers|trl|numpy)\b", done.stderr)
    assert len(done.stdout.splitlines()) < 150


@pytest.mark.parametrize("method", ARGUMENTS_CLASSES)
def test_the_names_that_are_read_from_source_are_the_classes_fields(method):
    fields = {field.name for field in dataclasses.fields(ARGUMENTS_CLASSES[method].load()) if field.init}
    assert fields <= argument_names(method)
    assert {name for name in argument_names(method) - fields if not name.startswith("_")} == set()


def test_the_short_help_has_the_real_defaults_and_help_all_has_every_flag(capsys):
    flags = vars(parse(["train", "model", "data"]))
    shown = dict(re.findall(r"--(\w+) (\w[\w-]*)", TRAIN_EPILOG))
    for name in shown.keys() - {"learning_rate", "max_steps", "eval_steps", "lora", "bf16", "activation_checkpointing"}:
        assert str(flags[name]) == shown[name], name
    with pytest.raises(SystemExit):
        cli.main(["train", "--method", "grpo", "--help-all"])
    printed = capsys.readouterr().out
    assert all(f"--{name}" in printed for name in ("adam_beta1", "num_generations", "lora_r"))


def test_flags_may_stand_anywhere_and_have_dashes():
    line = (
        "train --lora model --pack-length 1,024 a.jsonl --packing false b.jsonl --no-check-media --learning-rate=1e-3"
    )
    flags = parse(line.split())
    assert (flags.model, flags.data) == ("model", ["a.jsonl", "b.jsonl"])
    assert (flags.lora, flags.packing, flags.check_media) == (True, False, False)
    assert (flags.pack_length, flags.learning_rate) == (1024, 1e-3)


@pytest.mark.parametrize("command", COMMANDS)
def test_one_config_file_serves_every_command(folder, command):
    lines = [
        "model: model",
        "data: a.jsonl",
        "method: dpo",
        "beta: 0.3",
        "learning-rate: 1e-3",
        "trust_remote_code: yes",
    ]
    (folder / "job.yaml").write_text("\n".join([*lines, "max_new_tokens: 7", "columns: a=b", "lora: true"]))
    flags = parse([command, "--config", "job.yaml"])
    assert flags.model == "model" and flags.trust_remote_code is True
    if command == "train":
        assert (flags.data, flags.beta, flags.learning_rate, flags.columns) == (["a.jsonl"], 0.3, 1e-3, ["a=b"])
        flags = parse("train other b.jsonl --config job.yaml --beta 0.5 --no_lora --columns c=d".split())
        assert (flags.model, flags.data, flags.beta) == ("other", ["b.jsonl"], 0.5)
        assert (flags.lora, flags.columns) == (False, ["c=d"])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("lora_rank: 8", "Did you mean `--lora_r`?"),
        ("cp: many", "`cp: many`, which is not valid"),
        ("lora: perhaps", "`lora: perhaps`, which is not valid"),
        ("max_length: true", "`max_length: True`, which is not valid"),
        ("cp: [2]", "which is not valid"),
        ("format_version: 2", "later release"),
        ("- cp", "no mapping"),
    ],
)
def test_a_bad_config_file_is_named(folder, capsys, content, said):
    (folder / "job.yaml").write_text(content)
    assert cli.main("train model data --config job.yaml".split()) == 2
    assert said in capsys.readouterr().err


def test_a_config_file_may_hold_mappings_and_a_name_that_reads_as_a_date(folder):
    lines = ["parallelism_config: {cp_size: 2}", "liger_kernel_config: {rope: false}", "output_dir: 2026-01-31"]
    (folder / "job.yaml").write_text("\n".join(lines))
    flags = parse("train model data --config job.yaml".split())
    assert (flags.parallelism_config, flags.liger_kernel_config) == ({"cp_size": 2}, {"rope": False})
    assert flags.output_dir == "2026-01-31"


def test_a_flags_value_is_not_taken_for_the_model(capsys):
    assert cli.main("train --learning_rate 1e-3".split()) == 2
    assert "Give MODEL" in capsys.readouterr().err


def test_a_methods_flag_without_trl_gets_the_pip_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    assert cli.main("train model data --method dpo --beta 0.1".split()) == 2
    assert "pip install '.[trl]'" in capsys.readouterr().err
