"""The commands on a GPU, each in a process of its own."""

import json
import subprocess
import sys

import PIL.Image
import pytest
import tiny
import torch
import transformers
from files import write_rows
from zoo import FAMILIES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def output_of(*words):
    done = subprocess.run([sys.executable, "-m", "hf_cp_trainer.cli", *map(str, words)], capture_output=True, text=True)
    print(done.stdout, done.stderr[-3000:])
    assert done.returncode == 0
    return done.stdout


def test_verify_checks_and_times_each_strategy(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    trials = json.loads(output_of("verify", tmp_path, "--gpu", "--json"))["trials"]
    assert [trial["strategy"] for trial in trials[:2]] == ["all_to_all", "ring"]
    for trial in trials:
        assert trial["verdict"] == "exact" and trial["wire_ms"] > 0, trial


def test_verify_compares_fp8_with_torchao(tmp_path):
    pytest.importorskip("torchao")
    transformers.LlamaConfig().save_pretrained(tmp_path)
    report = json.loads(output_of("verify", tmp_path, "--gpu", "--fp8", "--json"))
    assert 0 < report["fp8_layer_error"] < 1e-2
    for trial in report["trials"]:
        assert trial["verdict"] == "exact" and "linear layers: FP8" in trial["kernels"], trial


def test_train_estimates_its_memory_and_runs_in_bf16(tmp_path):
    FAMILIES["llava"].build().save_pretrained(tmp_path / "model")
    tiny.llava_processor().save_pretrained(tmp_path / "model")
    PIL.Image.new("RGB", (64, 64), "red").save(tmp_path / "a.png")
    rows = write_rows(tmp_path, *[[{"type": "image", "path": "a.png"}], "w20 w21"] * 6)
    output = output_of("train", tmp_path / "model", rows, "--max_steps", 2, "--output_dir", tmp_path / "out")
    assert "in bf16" in output and "GiB on each rank" in output and "Step 2/2" in output
