"""Reading a command line. What needs no slow import comes first: the help, and the check of the flags' names."""

import argparse
import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from hf_cp_trainer.cli.commands import COMMANDS, Command
from hf_cp_trainer.cli.parsers import (
    PROGRAM,
    UsageError,
    command_parser,
    is_switch,
    program_parser,
    takes_number_or_choice,
)
from hf_cp_trainer.options.config_file import read_config_file
from hf_cp_trainer.options.methods import ARGUMENTS_CLASSES, argument_names

_TRUTH = {"true": True, "yes": True, "false": False, "no": False}


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Return the flags of a command line, with its subcommand as `command` and the words themselves as `words`.

    A flag overrides a `--config` file, which overrides what the run that made `MODEL` has recorded.
    """
    name = _subcommand(words)
    command = COMMANDS[name]
    own_words = list(_normalized(words[1:], command))
    parser = command_parser(name)
    given, other_words = parser.parse_known_intermixed_args(own_words)
    file = Path(given.config) if given.config else None
    in_file = read_config_file(file) if file else {}
    own_in_file = {key: value for key, value in in_file.items() if key in command.flags}
    parser.set_defaults(**_converted(parser, own_in_file, file))
    given, _ = parser.parse_known_intermixed_args(own_words)

    method = given.method if command.trains else None
    known = set(command.flags)
    if method:
        ARGUMENTS_CLASSES[method].check_installed()
        known |= argument_names(method)
    _check_flag_names(other_words, known, name)
    _check_keys(in_file.keys() - known, known, name, file)
    if not given.help_all:
        _find_model(parser, given, in_file)  # so that its absence shows before the slow imports

    parser = command_parser(name, method)
    if given.help_all:
        parser.print_help()
        parser.exit()
    parser.set_defaults(**_converted(parser, {key: in_file[key] for key in in_file.keys() & known}, file))
    flags = _parse_words(parser, own_words, in_file, command)
    if command.data != "none":
        from hf_cp_trainer.tuning.run_file import recorded_preparation

        recorded = recorded_preparation(flags)
        parser.set_defaults(**{key: recorded[key] for key in recorded.keys() & known - in_file.keys()})
        flags = _parse_words(parser, own_words, in_file, command)
    if name in ("evaluate", "generate") and not given.model and in_file.get("output_dir"):
        from hf_cp_trainer.cli.notes import note

        note(f"{file} names the model before its run. For the tuned one, give {in_file['output_dir']} as MODEL.")
    flags.command = name
    flags.words = list(words)
    return flags


def _subcommand(words: Sequence[str]) -> str:
    """Return the subcommand that the words begin with. For `--help` or `--version` in its place, print and exit."""
    if words and words[0] in COMMANDS:
        return words[0]
    program_parser().parse_known_args(words[:1] or ["--help"])
    remedy = _suggestion(words[0], [*COMMANDS, "--help", "--version"]) or f"Give one of {', '.join(COMMANDS)}."
    raise UsageError(f"`{words[0]}` is no command. {remedy}")


def _normalized(words: Sequence[str], command: Command) -> Iterator[str]:
    """Yield the words with underscores in the flags' names, and with `--switch false` as `--no_switch`."""
    switches = {name for name, option in command.flags.items() if is_switch(option)}
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        if not word.startswith("--"):
            yield word
            continue
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        if name in switches and not equals and remaining and remaining[0].lower() in _TRUTH:
            value = remaining.pop(0)
        if name in switches and value.lower() in _TRUTH:
            yield f"--{name}" if _TRUTH[value.lower()] else f"--no_{name}"
        else:
            yield f"--{name}{equals}{value}"


def _check_flag_names(words: Sequence[str], known: Collection[str], command_name: str) -> None:
    """Refuse the first of these words that is a flag of an unknown name."""
    for word in words:
        flag = word.partition("=")[0]
        name = flag.lstrip("-")
        is_flag = flag.startswith("-") and name[:1].isalpha()
        is_known = flag.startswith("--") and (name in known or name.removeprefix("no_") in known)
        if is_flag and not is_known:
            raise UsageError(f"`{flag}` is no option of `{command_name}`. {_remedy(name, known, command_name)}")


def _check_keys(keys: Collection[str], known: Collection[str], command_name: str, file: Path | None) -> None:
    """Refuse a config file's key that is no option. One of another command is passed over, so a file serves all."""
    own_flags = {name for command in COMMANDS.values() for name in command.flags}
    unknown = set(keys) - own_flags - {"model", "data"}
    if unknown and not COMMANDS[command_name].trains:
        unknown -= {name for method in ARGUMENTS_CLASSES for name in argument_names(method)}
    if unknown:
        key = min(unknown)
        raise UsageError(f"{file} has `{key}`, which is no option. {_remedy(key, known, command_name)}")


def _remedy(name: str, known: Collection[str], command_name: str) -> str:
    """Say where a flag of an unknown name belongs, or which one may have been meant."""
    if COMMANDS[command_name].trains:
        methods = [method for method, source in ARGUMENTS_CLASSES.items() if name in source.own_fields()]
        if methods:
            return f"It needs `--method {'` or `'.join(methods)}`."
    flags = [f"--{option}" for option in (*known, "config", "help")]
    return _suggestion(f"--{name}", flags) or f"`{PROGRAM} {command_name} --help-all` lists them."


def _suggestion(word: str, choices: Collection[str]) -> str | None:
    """Return a question that names the closest choice, or else the shortest that contains the word."""
    same_first_word = [choice for choice in choices if choice.partition("_")[0] == word.partition("_")[0]]
    close = difflib.get_close_matches(word, same_first_word, n=1, cutoff=0.75)
    close += difflib.get_close_matches(word, choices, n=1, cutoff=0.75)
    close += sorted((choice for choice in choices if word.lstrip("-") in choice), key=len)
    return f"Did you mean `{close[0]}`?" if close else None


def _find_model(parser: argparse.ArgumentParser, flags: argparse.Namespace, in_file: Mapping[str, object]) -> str:
    """Return `MODEL` from the command line, or else from the config file."""
    model = flags.model or in_file.get("model")
    if not model:
        raise UsageError(f"Give MODEL, as in: {parser.format_usage().removeprefix('usage:').strip()}")
    return str(model)


def _parse_words(
    parser: argparse.ArgumentParser, words: Sequence[str], in_file: Mapping[str, object], command: Command
) -> argparse.Namespace:
    """Parse the words. Take `MODEL` and `DATA` from the config file, unless the words have them."""
    flags = parser.parse_intermixed_args(words)
    flags.model = _find_model(parser, flags, in_file)
    if command.data == "none":
        return flags
    if not flags.data and (data := in_file.get("data")):
        flags.data = list(map(str, data if isinstance(data, list) else [data]))
    if not flags.data and command.data == "required":
        raise UsageError("Give DATA after MODEL: a file, a folder or a hub name.")
    return flags


def _converted(parser: argparse.ArgumentParser, values: Mapping[str, object], file: Path | None) -> dict[str, object]:
    """Return a file's values, each checked and converted as its flag would be."""
    result = {}
    for name, value in values.items():
        try:
            result[name] = _convert(parser, name, value)
        except UsageError as error:
            reason = str(error).partition(": ")[2]
            raise UsageError(f"{file} has `{name}: {value}`, which is not valid: {reason}") from None
    return result


def _convert(parser: argparse.ArgumentParser, name: str, value: object) -> object:
    """Convert a value as the flag `--name` would. Switches, lists and mappings stay as YAML has read them."""
    takes_no = name.endswith("_strategy") or parser.get_default(name) == "no"
    if value is False and takes_no:  # YAML reads a bare `no` as false
        value = "no"
    if value is None:
        return None
    if isinstance(value, bool | list | dict) and not takes_number_or_choice(parser, name):
        return value
    return getattr(parser.parse_args([f"--{name}={value}"]), name)
