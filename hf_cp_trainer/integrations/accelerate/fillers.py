"""Weighting the last batches of an epoch in a user's own loop, so that fillers do not count.

FSDP2 needs every replica to run as many batches as the others, so one that has none left gets a copy of another's.
The loop may copy its batches, or read several ahead. So a backward pass is matched to its batch by position: the n-th
backward pass of an epoch belongs to the n-th batch, or to the latest one if no more have been drawn.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.integrations.accelerate.ddp_losses import LossWatch
from hf_cp_trainer.integrations.accelerate.loaders import Loader, last_round_of


@dataclass
class _Epoch:
    """One pass over a loader.

    Args:
        waiting: How many batches were drawn, and have had no backward pass.
        last_round: The sizes of the last round's real batches, from when it is drawn until it has been trained on.
        has_run_forward: Whether the model has run since the first batch was drawn.
        has_run_backward: Whether a backward pass has run since then.
        has_ended: Whether the loader is exhausted.
    """

    waiting: int = 0
    last_round: list[int] | None = None
    has_run_forward: bool = False
    has_run_backward: bool = False
    has_ended: bool = False


class FillerTracker:
    """Follows a loop through its batches, and says what weight each backward pass has."""

    def __init__(self, replicas: Group, loss_watch: LossWatch) -> None:
        self._replicas = replicas
        self._loss_watch = loss_watch
        self._epoch = _Epoch()  # that of the latest batch

    def observe(self, loader: Loader, batches: Iterator) -> Iterator:
        """Yield an epoch's batches, and count them."""
        epoch = _Epoch()
        try:
            for batch in batches:
                self._epoch = epoch
                self._loss_watch.gathered_count = False
                epoch.waiting += 1
                if loader.end_of_dataloader:
                    epoch.last_round = last_round_of(loader)
                yield batch
        finally:
            epoch.has_ended = True
            was_evaluation = epoch.has_run_forward and not epoch.has_run_backward
            if was_evaluation or not epoch.waiting:
                epoch.last_round = None

    def record_forward(self) -> None:
        self._epoch.has_run_forward = True

    def record_backward(self) -> None:
        epoch = self._epoch
        epoch.has_run_backward = True
        epoch.waiting = max(0, epoch.waiting - 1)
        if epoch.has_ended and not epoch.waiting:
            epoch.last_round = None

    def record_optimizer_step(self) -> None:
        """End the last round, if it has been trained on. A loop that calls `next` may never exhaust its loader."""
        if not self._epoch.waiting:
            self._epoch.last_round = None

    @property
    def runs_filler(self) -> bool:
        """Whether this replica's current batch is a filler."""
        sizes = self._current_last_round()
        return sizes is not None and self._replicas.rank >= len(sizes)

    def loss_weight(self) -> float:
        """Return the factor with which the mean over the replicas becomes the mean over the round's real examples."""
        sizes = self._current_last_round()
        if sizes is None:
            return 1.0
        if self.runs_filler:
            return 0.0
        if self._loss_watch.gathered_count:  # the loop divides by the count of all replicas itself
            return 1.0
        return self._replicas.size * sizes[self._replicas.rank] / sum(sizes)

    def _current_last_round(self) -> list[int] | None:
        """Return the sizes of the last round's real batches, if the next backward pass belongs to that round."""
        return self._epoch.last_round if self._epoch.waiting <= 1 else None
