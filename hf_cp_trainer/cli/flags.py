"""What the subcommands share in reading their flags: positive integers, and defaults from a YAML file."""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path

import transformers
import yaml

from hf_cp_trainer.errors import summarize

_POSITIONALS = ("model", "data")


def positive_int(text: str) -> int:
    """Parse an integer of at least 1, whose digits may be grouped by commas or underscores."""
    digits = text.replace("_", "").replace(",", "")
    if not digits.isdigit() or int(digits) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(digits)


def silence_libraries() -> None:
    """Turn off Python's warnings and transformers' log, except for its errors."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()


def apply_config_file(parser: argparse.ArgumentParser, words: Sequence[str], file: Path) -> argparse.Namespace:
    """Parse a subcommand's words again, with the values of a YAML file as the defaults."""
    flags = vars(parser.parse_args(_POSITIONALS))
    parser.exit_on_error = False
    defaults = {}
    for key, value in _read_mapping(file).items():
        name = str(key).replace("-", "_")
        if name not in flags or name in _POSITIONALS:
            raise ValueError(f"{file} has `{key}`, which is no option. `hf-cp-trainer train --help` lists them.")
        try:
            defaults[name] = _convert(parser, name, value)
        except argparse.ArgumentError as error:
            raise ValueError(f"{file} has `{key}: {value}`, which is not valid: {error.message}.") from None
    parser.set_defaults(**defaults)
    return parser.parse_args(words)


def _read_mapping(file: Path) -> dict[object, object]:
    try:
        values = yaml.safe_load(file.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not YAML. {summarize(error)}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{file} is no mapping. Write one `name: value` on each line.")
    return values


def _convert(parser: argparse.ArgumentParser, name: str, value: object) -> object:
    """Convert and check a number or a text as the flag `--name` would. Other values stay as YAML has read them."""
    takes_no = name.endswith("_strategy") or parser.get_default(name) == "no"
    if value is False and takes_no:  # YAML reads a bare `no` as false
        value = "no"
    if type(value) not in (int, float, str):
        return value
    return getattr(parser.parse_args([*_POSITIONALS, f"--{name}={value}"]), name)
