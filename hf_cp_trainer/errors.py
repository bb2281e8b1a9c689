"""The package's error, and its messages to the log."""

import torch
from transformers.utils import logging

CHOICES = logging.get_logger("transformers.hf_cp_trainer.choices")
USE_TRAINER = "Train this model with `transformers.Trainer`."


class UnsupportedError(ValueError):
    """The model or the set-up cannot be trained exactly under context parallelism.

    The message names the cause and the remedy. It is raised before the weights are updated.
    It is a `ValueError`, like the errors for a malformed batch or option.
    """


def can_tell_other_ranks(error: BaseException) -> bool:
    """Whether a rank that has caught `error` can still tell the others.

    If it cannot, it must exit, so that the launcher ends the job.
    """
    fatal = (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
    return isinstance(error, Exception) and not isinstance(error, fatal)


def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one before."""
    logging.get_logger("transformers.hf_cp_trainer").warning_once(message)


def summarize(error: BaseException) -> str:
    """Return the error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def announce(message: str) -> None:
    """Log once what was chosen for this job. A caller that prints its own summary disables `CHOICES`."""
    CHOICES.warning_once(message)
