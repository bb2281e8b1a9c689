"""Flags from dataclasses, and their values from a YAML file."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import transformers
import yaml

from hf_cp_trainer.errors import summarize


def add_fields(parser: argparse.ArgumentParser, title: str, kind: type) -> None:
    """Each field becomes a flag, with `_` or `-`, as `HfArgumentParser` spells them."""
    group = parser.add_argument_group(title)
    for action in transformers.HfArgumentParser(kind, add_help=False)._actions:
        group._add_action(action)


def with_config_file(args: argparse.Namespace) -> argparse.Namespace:
    """If `--config` names a file, parse the command line again with its values as the defaults."""
    if not getattr(args, "config", None):
        return args
    args.parser.set_defaults(**_read_defaults(args.parser, args.config))
    return args.parser.parse_args(args.words[1:])


def _read_defaults(parser: argparse.ArgumentParser, file: Path) -> dict[str, Any]:
    """Single values come back as text, which the parser converts and checks like a flag's."""
    try:
        values = yaml.safe_load(file.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not YAML. {summarize(error)}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{file} is no mapping. Write one `name: value` on each line.")
    actions, defaults = {x.dest: x for x in parser._actions[::-1] if x.option_strings}, {}
    for key, value in values.items():
        if (action := actions.get(str(key).replace("-", "_"))) is None:
            raise ValueError(f"{file} has `{key}`, which is no option. `hf-cp-trainer train --help` lists them.")
        if value is False and "no" in (action.choices or ()):  # YAML reads a bare `no` so
            value = "no"
        if action.choices and value not in action.choices:
            raise ValueError(f"{file} has `{key}: {value}`. Choose one of {', '.join(map(str, action.choices))}.")
        if action.nargs == "+" and isinstance(value, str):
            value = [value]
        defaults[action.dest] = str(value) if type(value) in (int, float) else value
    return defaults


def silence_libraries() -> None:
    """For commands that train nothing."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
