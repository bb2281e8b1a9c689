"""Running the command in a test, on tiny models and rows in the working directory."""

import contextlib
import io
import json
import os
import shlex
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import tiny
import torch
from accelerate import Accelerator
from harness import run
from safetensors.torch import load_file
from zoo import FAMILIES

from hf_cp_trainer import cli


class Printed(NamedTuple):
    out: str
    err: str


def command(line, status=0):
    """Run a command line in this process, which must be a rank of the harness, and return what it has printed."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        mock.patch.object(Accelerator, "end_training"),  # which would end the process group
    ):
        actual = cli.main(shlex.split(line) if isinstance(line, str) else line)
    assert actual == status, out.getvalue() + err.getvalue()
    return Printed(out.getvalue(), err.getvalue())


def run_commands(*lines, ranks=2):
    """Run command lines on fresh ranks, in the working directory. Return what the first rank has printed for each."""
    return run(ranks, _run_in, os.getcwd(), lines)[0]


def _run_in(folder, lines):
    os.chdir(folder)
    printed = []
    for line in lines:
        printed.append(command(line))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    return printed


def write_model(family, **config):
    FAMILIES[family].build(**config).save_pretrained("model")
    (tiny.llava_processor() if family == "llava" else tiny.tokenizer()).save_pretrained("model")


def write_lines(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_chats(count):
    """Write conversations whose questions grow by five words each, and whose answers have eight."""
    write_lines(
        {"messages": tiny.turn("user", i, 10 + 5 * i) + tiny.turn("assistant", 50 + i, 8)} for i in range(count)
    )


def weights_in(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)
