"""The package's errors, and its messages to the log."""

import logging
from functools import cache

# They are children of transformers' logger, so its verbosity and its handlers apply.
CHOICES = logging.getLogger("transformers.hf_cp_trainer.choices")
_WARNINGS = logging.getLogger("transformers.hf_cp_trainer")
USE_TRAINER = "Train this model with `transformers.Trainer`."


class UnsupportedError(ValueError):
    """The model or the set-up cannot be trained exactly under context parallelism.

    The message names the cause and the remedy. It is raised before the weights are updated.
    It is a `ValueError`, like the errors for a malformed batch or option.
    """


class NotFiniteError(ValueError):
    """Training produced NaN or infinity. It is raised on every rank."""


@cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one before."""
    _WARNINGS.warning(message)


def summarize(error: BaseException) -> str:
    """Return the error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


@cache
def announce(message: str) -> None:
    """Log once what was chosen for this job. A caller that prints its own summary disables `CHOICES`."""
    CHOICES.warning(message)
