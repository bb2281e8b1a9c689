"""Errors that every rank raises together, so that none is left waiting in a collective."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import is_shareable

_ON_EVERY_RANK = "_cp_on_every_rank"


def agree(group: Group, error: BaseException | None = None, offers: Sequence[int] = (0, 0)) -> list[int]:
    """Meet the other ranks. If any brings an error, all raise. Otherwise return the least of each of two `offers`."""
    fine, *least = group.least([error is None, *offers])
    if fine:
        return least
    reports = group.gather_objects(error and (f"{type(error).__name__}: {error}", isinstance(error, ValueError)))
    if error is None:
        rank, (message, _) = next((rank, report) for rank, report in enumerate(reports) if report)
        error = ValueError(f"Rank {rank} of this group failed with {message}")
    vars(error)[_ON_EVERY_RANK] = all(is_value_error for _, is_value_error in filter(None, reports))
    raise error


def is_value_error_on_every_rank(error: BaseException) -> bool:
    """Whether the other ranks of the group are known to be handling a `ValueError` at the same place."""
    return vars(error).get(_ON_EVERY_RANK, False)


class Rendezvous:
    """A block in which the ranks meet once. Up to the meeting, an error on one rank is raised on all.

    The ranks meet when the block calls `meet`, or on an error. So the code before `meet` must not wait for the group.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.has_met = group, False

    def meet(self, offers: Sequence[int] = (0, 0)) -> list[int]:
        """Return the least of the ranks' offers."""
        self.has_met = True
        return agree(self.group, offers=offers)

    def check(self) -> None:
        """Raise if another rank has failed. Right after it, the block may wait for the group."""
        self.meet()
        self.has_met = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None and not self.has_met and is_shareable(error):
            agree(self.group, error)


@contextmanager
def together(group: Group) -> Iterator[None]:
    """Run a block that does not communicate. If it fails on one rank, it fails on all."""
    with Rendezvous(group) as rendezvous:
        yield
        rendezvous.meet()
