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
    assert all(run["step_s"] > 0 and len(run["steps_s"]) == 3 for run in runs)
