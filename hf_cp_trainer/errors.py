"""Refusals and warnings."""

import torch
from transformers.utils import logging

CHOICES = logging.get_logger("transformers.hf_cp_trainer.choices")
USE_TRAINER = "Train this model with `transformers.Trainer`."


class UnsupportedError(ValueError):
    """The model or set-up cannot be trained exactly. The message names the cause and the remedy."""


def is_shareable(error: BaseException) -> bool:
    """Whether a rank that met `error` can still communicate. If not it must exit, so that the launcher ends the job."""
    fatal = (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
    return isinstance(error, Exception) and not isinstance(error, fatal)


def warn_once(message: str) -> None:
    logging.get_logger("transformers.hf_cp_trainer").warning_once(message)


def summarize(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def announce(message: str) -> None:
    """Say once what was chosen for this job. A caller that prints its own summary disables `CHOICES`."""
    CHOICES.warning_once(message)
