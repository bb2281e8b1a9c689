"""The `hf-cp-trainer` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import transformers

from hf_cp_trainer.cli import plan, verify
from hf_cp_trainer.verification.ranks import summarize


def positive(word: str) -> int:
    if not word.replace("_", "").replace(",", "").isdigit() or not int(word.replace(",", "")):
        raise argparse.ArgumentTypeError(f"{word!r} is not a positive integer")
    return int(word.replace(",", ""))


def _read_config(model: str) -> transformers.PreTrainedConfig:
    path = Path(model)
    if not path.exists() and (model.startswith(("/", ".", "~")) or model.count("/") > 1):
        raise ValueError(f"There is no folder {model}. Give a folder with a config.json, or a hub name.")
    try:
        return transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # a field of the wrong type raises one of the hub's own classes
        raise ValueError(f"Cannot read the config of {model}. {summarize(error)}") from error


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hf-cp-trainer", description="Check a model before a long run.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("verify", verify), ("plan", plan)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.register("type", "positive", positive)
        command.add_argument("model", metavar="MODEL", help="a hub name or a folder")
        command.add_argument("--lora", action="store_true", help="train LoRA adapters instead of all the weights")
        command.add_argument("--json", action="store_true", help="print one JSON object")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(words)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        return args.run(_read_config(args.model), args)
    except (OSError, ValueError) as error:
        print(f"hf-cp-trainer: {error}", file=sys.stderr)
        return 2
