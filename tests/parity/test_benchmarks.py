"""The benchmark scripts, on a shrunken model."""

import json
import pathlib
import subprocess
import sys

import pytest

BENCHMARKS = pathlib.Path(__file__).parents[2] / "benchmarks"


@pytest.mark.full
def test_the_suite_records_each_run(tmp_path):
    small = ["--shrink", "32", "--layers", "1", "--length", "64"]
    subprocess.run([sys.executable, BENCHMARKS / "suite.py", "growth", *small], cwd=tmp_path, check=True)
    runs = [json.loads(line) for line in (tmp_path / "outputs/benchmarks.jsonl").read_text().splitlines()]
    assert [run["workload"] for run in runs] == ["packed", "packed", "window", "window"]
    assert all(run["step_s"] > 0 and len(run["steps_s"]) == 5 for run in runs)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["text", "video", "questions"])
def test_a_whole_run_from_files(tmp_path, kind):
    command = [sys.executable, BENCHMARKS / "whole_run.py", kind, "--shrink", "64", "--max_steps", "4"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    result = json.loads(printed.splitlines()[-1])
    assert "Step 4/4" in printed and result["tokens_per_s"] > 0 and 0 < result["wait_s"] < result["start_s"]
