"""What the commands say beside their results, and what they keep the libraries from saying."""

import logging
import os
import sys
import warnings

import transformers

from hf_cp_trainer.tuning.context import past_the_limit
from hf_cp_trainer.tuning.source import ModelSource


def silence_libraries() -> None:
    """Turn off Python's warnings, and transformers' progress bars and log, except for its errors.

    DTensor's warning about gathering split weights in two steps is turned off too.
    """
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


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


def note_if_not_scaled(source: ModelSource, extended: ModelSource) -> None:
    """Say so if `--rope_scaling` names a scaling, and `extended` is still the model of `source`."""
    if source.options.rope_scaling not in (None, "none") and extended.extension == source.extension:
        note("`--rope_scaling` changes nothing, since no sequence is past the limit. `--max_length` sets a longer one.")
