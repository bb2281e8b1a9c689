"""The `hf-cp-trainer` command.

Each subcommand is a module with `FLAG_GROUPS` (dataclasses whose fields are flags), `add_arguments` and `run`.
"""

import argparse
import sys
import traceback
from collections.abc import Sequence

from transformers import HfArgumentParser

from hf_cp_trainer.cli import inspect, plan, train, verify
from hf_cp_trainer.cli.flags import apply_config_file
from hf_cp_trainer.integrations.accelerate.finite import NotFiniteError
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.tuning.launcher import fail_rank, is_our_rank

COMMANDS = {"train": train, "inspect": inspect, "plan": plan, "verify": verify}

# Exit statuses
FAILED = 1
REFUSED = 2
INTERRUPTED = 130


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's. Return the exit status, which is 2 for bad input."""
    words = list(sys.argv[1:] if words is None else words)
    parser, command_parsers = _build_parsers()
    flags = parser.parse_args(words)
    command = flags.command
    try:
        if getattr(flags, "config", None):
            flags = apply_config_file(command_parsers[command], words[1:], flags.config)
        flags.words = words
        flags.model = Pretrained(flags.model, flags.trust_remote_code)
        return COMMANDS[command].run(flags)
    except KeyboardInterrupt:
        return INTERRUPTED
    except NotFiniteError as error:
        return _fail(str(error), FAILED)
    except (OSError, ValueError) as error:
        return _fail(str(error), REFUSED)
    except ImportError as error:
        first_sentence = " ".join(str(error).split()).split(". ")[0]
        remedy = "In the checkout, run: pip install '.[train]'"
        return _fail(f"a package is missing ({error.name or first_sentence}). {remedy}", REFUSED)
    except Exception:
        if not is_our_rank():
            raise
        fail_rank(traceback.format_exc(), FAILED)


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the program's parser, and each subcommand's by name."""
    parser = argparse.ArgumentParser(
        prog="hf-cp-trainer", description="Tune a model on sequences that span several GPUs."
    )
    subparsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    command_parsers = {}
    for name, module in COMMANDS.items():
        dataclass_flags = HfArgumentParser(module.FLAG_GROUPS, add_help=False)
        command = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, parents=[dataclass_flags]
        )
        command.add_argument("model", metavar="MODEL", help="A hub name or a folder.")
        command.add_argument(
            "--trust_remote_code", "--trust-remote-code", action="store_true", help="Run the checkpoint's own code."
        )
        module.add_arguments(command)
        command_parsers[name] = command
    return parser, command_parsers


def _fail(message: str, status: int) -> int:
    """Print an error, through the launcher if this is one of its ranks, and return the exit status."""
    line = f"hf-cp-trainer: {message}"
    if is_our_rank():
        fail_rank(line, status)
    print(line, file=sys.stderr)
    return status
