"""What the commands say beside their results, and what they keep the libraries from saying."""

import os
import sys
import warnings

import transformers

from hf_cp_trainer.tuning.context import past_the_limit
from hf_cp_trainer.tuning.source import ModelSource


def silence_libraries() -> None:
    """Turn off Python's warnings, and transformers' progress bars and log, except for its errors."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def note(message: str) -> None:
    """Print a note on the first rank. It goes to stderr, so that stdout stays JSON."""
    if int(os.environ.get("RANK", 0)) == 0:
        print(f"Note: {message}", file=sys.stderr, flush=True)


def extend_or_note(source: ModelSource, longest: int, max_length: int | None) -> ModelSource:
    """Return the model as the flags for RoPE extend it. Say so if the `longest` sequence is past its limit."""
    source = source.extended_to(max_length or longest)
    if message := past_the_limit(source.config(), longest):
        note(message)
    return source
