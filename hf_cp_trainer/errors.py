"""Errors that every rank raises together."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .collectives import Group


class UnsupportedError(ValueError):
    """The model or set-up cannot be trained exactly. The message names the cause and the remedy."""


def agree(group: Group, error: BaseException | None = None, offer: int = 0) -> int:
    """Meet the other ranks. If any brings an error, all raise. Otherwise return the least `offer`."""
    fine, least = group.least([error is None, offer])
    if fine:
        return least
    messages = group.gather_objects(None if error is None else f"{type(error).__name__}: {error}")
    if error is not None:
        raise error
    rank, message = next((rank, message) for rank, message in enumerate(messages) if message)
    raise ValueError(f"Rank {rank} of this group failed with {message}")


def is_shareable(error: BaseException) -> bool:
    """Whether a rank that met `error` can still communicate. If not it must exit, so that the launcher ends the job."""
    fatal = (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
    return isinstance(error, Exception) and not isinstance(error, fatal)


@contextmanager
def together(group: Group) -> Iterator[None]:
    """Run a block that does not communicate. If it fails on one rank, it fails on all."""
    try:
        yield
    except Exception as error:
        if is_shareable(error):
            agree(group, error)
        raise
    agree(group)
