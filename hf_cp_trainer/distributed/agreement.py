"""Agreement between ranks: small named records, and errors that every rank raises together.

Each exchange is one all-gather of a fixed size, which carries an error flag beside the record.
So a rank that has failed can join whichever exchange the others reach next, and none is left waiting.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Self, TypeVar

import torch

from hf_cp_trainer.distributed.group import Group

Record = TypeVar("Record", bound=tuple[int, ...])  # a `NamedTuple` of integers and booleans
MAX_FIELDS = 7
_ON_EVERY_RANK = "_cp_on_every_rank"


class Rendezvous:
    """A block in which the ranks exchange a record. An error before that is raised on every rank.

    The code before the exchange must not wait for the group in any other way.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.has_exchanged = False

    def all_gather(self, record: Record) -> list[Record]:
        """Return each rank's record. Raise if another rank has failed."""
        self.has_exchanged = True
        kind: Callable[..., Record] = type(record)
        return [kind(*values) for values in _exchange(self.group, record)]

    def check(self) -> None:
        """Raise if another rank has failed. Right after it, the block may wait for the group once."""
        self.has_exchanged = True
        _exchange(self.group, ())
        self.has_exchanged = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and not self.has_exchanged and can_tell_other_ranks(error):
            _exchange(self.group, (), error)


def minimum(records: Sequence[Record]) -> Record:
    """Return the minimum over the ranks of each field. So a boolean field is true if it is on every rank."""
    kind: Callable[..., Record] = type(records[0])
    return kind(*map(min, zip(*records, strict=True)))


@contextmanager
def together(group: Group) -> Iterator[None]:
    """Run a block that does not communicate. If it fails on one rank, it fails on all."""
    with Rendezvous(group) as rendezvous:
        yield
        rendezvous.check()


def barrier(group: Group) -> None:
    """Wait for all ranks."""
    _exchange(group, ())


def is_value_error_on_every_rank(error: BaseException) -> bool:
    """Whether the other ranks of the group are known to be handling a `ValueError` at the same place."""
    return bool(vars(error).get(_ON_EVERY_RANK))


def _exchange(group: Group, values: tuple[int, ...], error: BaseException | None = None) -> list[list[int]]:
    """All-gather an error flag and the values. Raise on every rank if any has an error."""
    unused = [0] * (MAX_FIELDS - len(values))
    gathered = group.all_gather_ints([error is not None, *values, *unused])
    if not any(has_failed for has_failed, *_ in gathered):
        return [of_rank[1 : 1 + len(values)] for of_rank in gathered]

    own_report = None if error is None else (f"{type(error).__name__}: {error}", isinstance(error, ValueError))
    reports = {rank: report for rank, report in enumerate(group.all_gather_object(own_report)) if report}
    if error is None:
        rank = min(reports)
        error = ValueError(f"Rank {rank} of this group failed with {reports[rank][0]}")
    vars(error)[_ON_EVERY_RANK] = all(is_value_error for _, is_value_error in reports.values())
    raise error


def can_tell_other_ranks(error: BaseException) -> bool:
    """Whether a rank that has caught `error` can still tell the others.

    If it cannot, it must exit, so that the launcher ends the job.
    """
    fatal = (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
    return isinstance(error, Exception) and not isinstance(error, fatal)
