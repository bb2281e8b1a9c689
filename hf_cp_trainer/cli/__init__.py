"""The `hf-cp-trainer` command."""

import argparse
import sys
import traceback
from collections.abc import Sequence

from hf_cp_trainer.cli import inspect, plan, train, verify
from hf_cp_trainer.cli.flags import with_config_file
from hf_cp_trainer.integrations.accelerate.finite import NotFiniteError
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.tuning.launcher import fail_rank, is_our_rank

FAILED, REFUSED, INTERRUPTED = 1, 2, 130  # exit statuses
COMMANDS = {"train": train, "inspect": inspect, "plan": plan, "verify": verify}


def positive(word: str) -> int:
    if not word.replace("_", "").replace(",", "").isdigit() or not int(word.replace(",", "")):
        raise argparse.ArgumentTypeError(f"{word!r} is not a positive integer")
    return int(word.replace(",", ""))


def main(words: Sequence[str] | None = None) -> int:
    """Return the exit status, which is 2 for bad input."""
    words = list(sys.argv[1:] if words is None else words)
    parser = argparse.ArgumentParser(prog="hf-cp-trainer", description="Tune a model on rows that span several GPUs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.register("type", "positive", positive)
        command.add_argument("model", metavar="MODEL", help="a hub name or a folder")
        command.add_argument(
            "--trust_remote_code", "--trust-remote-code", action="store_true", help="run the checkpoint's own code"
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, words=words, parser=command)
    args = parser.parse_args(words)
    try:
        args = with_config_file(args)
        args.model = Pretrained(args.model, args.trust_remote_code)
        return args.run(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except NotFiniteError as error:
        return _fail(f"hf-cp-trainer: {error}", FAILED)
    except (OSError, ValueError) as error:
        return _fail(f"hf-cp-trainer: {error}", REFUSED)
    except ImportError as error:
        cause = error.name or " ".join(str(error).split()).split(". ")[0]
        remedy = "In the checkout, run: pip install '.[train]'"
        return _fail(f"hf-cp-trainer: a package is missing ({cause}). {remedy}", REFUSED)
    except Exception:
        if not is_our_rank():
            raise
        fail_rank(traceback.format_exc(), FAILED)


def _fail(message: str, status: int) -> int:
    if is_our_rank():
        fail_rank(message, status)
    print(message, file=sys.stderr)
    return status
