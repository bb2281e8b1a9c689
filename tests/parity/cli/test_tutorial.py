"""The tutorial's commands run as they are written, on a tiny model and with every length shrunk."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from commands import run_commands
from zoo import FAMILIES

ROOT = Path(__file__).parents[3]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a folder of that name takes the hub model's place
SHRUNK = {
    "4096": "64",
    "32768": "512",
    "2k 4k 8k 16k": "128 256",
    "--max_steps 32": "--max_steps 2",
    'cp "$source/$name.py"': 'head -c 2000 "$source/$name.py" >',
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The tutorial's shell lines, in a working directory that has the model."""
    monkeypatch.chdir(tmp_path)
    FAMILIES["llama"].build(max_position_embeddings=128).save_pretrained(MODEL)
    tiny.tokenizer().save_pretrained(MODEL)
    blocks = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE | re.DOTALL)
    text = "".join(blocks).replace("\\\n", "")
    for written, shrunk in SHRUNK.items():
        assert written in text
        text = text.replace(written, shrunk)
    return text


def bash(text, **variables):
    path = os.pathsep.join([*variables.pop("PATH", []), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | variables | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(["bash", "-ec", text], env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def assert_results(printed):
    assert json.loads(Path("smollm2-32k/context_config.json").read_text())["max_position_embeddings"] == 512
    assert Path("result.png").read_bytes().startswith(b"\x89PNG")
    assert "Needles of the compared model" in printed and "answer" in json.loads(printed.splitlines()[-1])


def test_the_commands_run(script):
    lines = script.splitlines()
    commands = [line.removeprefix("hf-cp-trainer ") for line in lines if line.startswith("hf-cp-trainer ")]
    bash("\n".join(line for line in lines if not line.startswith("hf-cp-trainer ")))
    inspect, train, evaluate, generate = commands
    printed = run_commands(train, evaluate) + run_commands(inspect, generate, ranks=1)
    assert_results("".join(each.out for each in printed))


@pytest.mark.full
def test_the_commands_run_from_a_wheel(script, tmp_path):
    shutil.copytree(ROOT / "hf_cp_trainer", "source/hf_cp_trainer")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    bash("pip wheel -q --no-deps ./source && rm -r source && pip install -q --no-deps --target site *.whl")
    site = tmp_path / "site"
    printed = bash(
        f"python -c 'import hf_cp_trainer; print(hf_cp_trainer.__file__)'\n{script}",
        PATH=[str(site / "bin")],
        PYTHONPATH=str(site),
    )
    assert printed.startswith(str(site))
    assert_results(printed)
