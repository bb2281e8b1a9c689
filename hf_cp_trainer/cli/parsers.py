"""Building the argparse parsers from the groups of options."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import Field
from functools import partial
from types import NoneType, UnionType
from typing import Literal, NoReturn, get_args, get_origin

from hf_cp_trainer.cli.commands import COMMANDS, TRAIN_EPILOG
from hf_cp_trainer.options.methods import ARGUMENTS_CLASSES
from hf_cp_trainer.version import __version__

PROGRAM = "hf-cp-trainer"
_DATA_USAGE = {"required": " DATA [DATA ...]", "optional": " [DATA ...]", "none": ""}
_FORMATTER = partial(argparse.RawDescriptionHelpFormatter, max_help_position=34)


class UsageError(ValueError):
    """The command line, or a value in a config file, cannot be parsed."""


class Parser(argparse.ArgumentParser):
    """Raises for a bad command line, where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removesuffix(".") + ".")


class ExtendOverDefault(argparse.Action):
    """Collects the values of a flag that is given several times. They replace those of a `--config` file."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Sequence[object] | None,
        option_string: str | None = None,
    ) -> None:
        collected = getattr(namespace, self.dest)
        if collected is self.default:
            collected = []
        setattr(namespace, self.dest, [*collected, *(values or ())])


def program_parser() -> Parser:
    """Return the parser of the words before a subcommand."""
    commands = "\n".join(f"  {name:10}{command.summary}" for name, command in COMMANDS.items())
    parser = Parser(
        PROGRAM,
        usage="%(prog)s COMMAND MODEL [DATA ...] [options]",
        description=f"Tune a model on sequences that span several GPUs.\n\ncommands:\n{commands}",
        epilog=f"`{PROGRAM} COMMAND --help` lists a command's options.",
        formatter_class=_FORMATTER,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    return parser


def command_parser(name: str, method: str | None = None) -> Parser:
    """Return a subcommand's parser.

    Args:
        name: The subcommand.
        method: With it, the fields of that method's `TrainingArguments` are flags too. That takes seconds.
    """
    command = COMMANDS[name]
    parser = Parser(
        f"{PROGRAM} {name}",
        usage=f"%(prog)s MODEL{_DATA_USAGE[command.data]} [options]",
        description=command.summary,
        epilog=TRAIN_EPILOG if command.trains else None,
        formatter_class=_FORMATTER,
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", nargs="?", help="A hub name or a folder, of a model or an adapter.")
    if command.data != "none":
        parser.add_argument("data", metavar="DATA", nargs="*", help="Files, folders or hub names.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of any options. Flags override it.")
    parser.add_argument("--help_all", "--help-all", action="store_true", help="List every flag, and exit.")
    sections: dict[str, argparse._ArgumentGroup] = {}
    for group in command.groups:
        if group.title not in sections:
            sections[group.title] = parser.add_argument_group(group.title)
        for option in command.flags_of(group):
            _add_flag(sections[group.title], option)
    if method:
        _add_training_arguments(parser, method, taken=set(command.flags))
    return parser


def is_switch(option: Field) -> bool:
    """Whether a flag takes no value."""
    return _value_type(option) is bool


def takes_number_or_choice(parser: argparse.ArgumentParser, name: str) -> bool:
    """Whether the flag `--name` takes one number, or one of some choices."""
    action = parser._option_string_actions[f"--{name}"]
    return action.nargs is None and (action.type in (int, float, _integer) or bool(action.choices))


def _add_flag(section: argparse._ArgumentGroup, option: Field) -> None:
    """Add the flag of a field. A switch also gets `--no_NAME`, and the help shows the one that changes the default."""
    name = option.name
    help_text = option.metadata["help"]
    add = partial(section.add_argument, dest=name, default=option.default)
    if is_switch(option):
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS if option.default else help_text)
        add(f"--no_{name}", action="store_false", help=help_text if option.default else argparse.SUPPRESS)
        return
    if option.default is not None:
        help_text += f" Default: {option.default}."
    kind = _value_type(option)
    if get_origin(kind) is Literal:
        add(f"--{name}", choices=get_args(kind), help=help_text)
        return
    if get_origin(kind) is list:
        add = partial(add, nargs="+", action=ExtendOverDefault)
        (kind,) = get_args(kind)
    convert, metavar = _CONVERTERS[kind]
    add(f"--{name}", type=convert, metavar=option.metadata["metavar"] or metavar, help=help_text)


def _value_type(option: Field) -> object:
    """Return a field's annotation without `| None`."""
    if not isinstance(option.type, UnionType):
        return option.type
    return next(kind for kind in get_args(option.type) if kind is not NoneType)


def _integer(text: str) -> int:
    """Parse an integer whose digits may be grouped by commas or underscores."""
    try:
        return int(text.replace(",", ""))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer") from None


_CONVERTERS: dict[object, tuple[Callable[[str], object], str]] = {
    int: (_integer, "N"),
    float: (float, "X"),
    str: (str, "TEXT"),
}


def _add_training_arguments(parser: Parser, method: str, taken: set[str]) -> None:
    """Add the flags that transformers makes of a method's arguments class, but for the names that are `taken`."""
    from transformers import HfArgumentParser

    from hf_cp_trainer.tuning.arguments import flag_defaults

    arguments_class = ARGUMENTS_CLASSES[method].load()
    section = parser.add_argument_group(arguments_class.__name__)
    for action in HfArgumentParser(arguments_class, add_help=False)._actions:
        if action.dest not in taken:
            action.option_strings = action.option_strings[:1]  # the other is the same with dashes
            section._add_action(action)
    parser.set_defaults(**flag_defaults(method))
