"""The `hf-cp-trainer` command.

`commands` lists the subcommands. Each has a module with a `run(flags)`, which is imported once its flags are read.
"""

import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from hf_cp_trainer.cli.command_line import parse
from hf_cp_trainer.errors import NotFiniteError
from hf_cp_trainer.tuning.launcher import fail_rank, is_our_rank

# Exit statuses
FAILED = 1
REFUSED = 2
INTERRUPTED = 130

_EXTRAS = {"trl": "trl", "bitsandbytes": "4bit"}  # by the package that each brings. `train` brings the others.


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's. Return the exit status, which is 2 for bad input."""
    try:
        flags = parse(sys.argv[1:] if words is None else words)
        if flags.command == "verify" and not flags.gpu:  # it forks, and importing torchao would start CUDA
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return import_module(f"{__name__}.{flags.command}").run(flags)
    except KeyboardInterrupt:
        return INTERRUPTED
    except NotFiniteError as error:
        return _fail(str(error), FAILED)
    except (OSError, ValueError) as error:
        return _fail(str(error), REFUSED)
    except ImportError as error:
        first_sentence = " ".join(str(error).split()).split(". ")[0]
        remedy = f"In the checkout, run: pip install '.[{_EXTRAS.get(error.name or '', 'train')}]'"
        return _fail(f"a package is missing ({error.name or first_sentence}). {remedy}", REFUSED)
    except Exception:
        if not is_our_rank():
            raise
        fail_rank(traceback.format_exc(), FAILED)


def _fail(message: str, status: int) -> int:
    """Print an error, through the launcher if this is one of its ranks, and return the exit status."""
    line = f"hf-cp-trainer: {message}"
    if is_our_rank():
        fail_rank(line, status)
    print(line, file=sys.stderr)
    return status
