"""Optimizer steps whose batches do not divide evenly among the replicas, as at the end of an epoch.

FSDP2 needs every replica to run the same number of micro-batches. A replica that has too few runs a *filler*: a copy of
another replica's batch, whose loss has a weight of zero. The update is then that of the real batches alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.batches import broadcast_batches, like, same_for_group
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.plan.batch import Inputs


@dataclass
class _FilledStep:
    """An optimizer step in which some replica has fillers.

    Args:
        counts: Each replica's number of real batches.
        filler: This replica's filler, if it has one.
        is_real: For each micro-batch that has not run yet, whether each replica's batch is real.
    """

    counts: list[int]
    filler: Inputs | None = None
    is_real: list[tuple[bool, ...]] = field(default_factory=list)


class FilledSteps(Trainer):
    """Gives every replica the same number of micro-batches, and keeps the fillers out of the loss and the counters."""

    accelerator: ReplicaAccelerator
    current_gradient_accumulation_steps: Any  # `Trainer`'s integer, which is a fraction in a step with fillers
    _cp_filled_step: _FilledStep | None = None
    _cp_has_real_batch: tuple[bool, ...] = ()  # for each replica, in the latest micro-batch

    # Drawing an optimizer step's batches

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | None]:
        """Return an optimizer step's micro-batches, and `num_items_in_batch`. Every rank must call it.

        The ranks of a CP group all get their first rank's batches. A replica that has fewer batches than another gets
        fillers after its own. An override may copy or change the batches, but must keep their number.

        Args:
            epoch_iterator: Yields this replica's batches.
            num_batches: The most batches to draw.
            device: Where to put the count.
        """
        mesh = self.accelerator.mesh
        self._cp_filled_step = None
        batches = same_for_group(mesh.peers, list(islice(epoch_iterator, num_batches)))
        counts = mesh.replicas.all_gather_int(len(batches))
        max_count = max(counts)
        if min(counts) < max_count:
            self._cp_filled_step = _FilledStep(counts)
            (copy,) = broadcast_batches(mesh.replicas, batches[-1:], source=counts.index(max_count))
            if len(batches) < max_count:
                self._cp_filled_step.filler = like(next(iter(batches), None), copy)
                batches += [self._cp_filled_step.filler] * (max_count - len(batches))
        if max_count == 0:  # a stream has ended, and `Trainer` would ask again for each step up to `max_steps`
            self.control.should_epoch_stop = True
        return super().get_batch_samples(iter(batches), max_count, device)

    def _cp_find_real_batches(self, batches: list[Inputs]) -> list[bool]:
        """Return whether each of this replica's batches in the current optimizer step is real.

        The fillers come last, unless a subclass has reordered the batches and left them the same objects.
        """
        step = self._cp_filled_step
        if step is None or step.filler is None:
            return [True] * len(batches)
        num_real = step.counts[self.accelerator.mesh.replicas.rank]
        is_real = [batch is not step.filler for batch in batches]
        if is_real.count(True) == num_real:
            return is_real
        return [position < num_real for position in range(len(batches))]

    def _cp_agree_on_fillers(self, step: _FilledStep, batches: list[Inputs]) -> None:
        """Tell every replica at which positions the others have fillers."""
        by_replica = self.accelerator.mesh.replicas.all_gather_object(self._cp_find_real_batches(batches))
        if any(len(is_real) != max(step.counts) for is_real in by_replica):
            raise UnsupportedError(
                "`get_batch_samples` changed the number of batches in a step that the replicas do not fill evenly, so "
                "the fillers cannot be told from real batches. Keep their number, or set `dataloader_drop_last`."
            )
        step.is_real = list(zip(*by_replica, strict=True))

    # Running them

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Wrap the two methods from outside, since a subclass may have replaced them or may copy the batches."""
        stock_get_batch_samples = self.get_batch_samples
        stock_training_step = self.training_step

        def get_batch_samples(*args: Any, **kwargs: Any) -> tuple[list[Inputs], Tensor | None]:
            self.accelerator.loss_watch.gathered_count = False
            batches, num_items_in_batch = stock_get_batch_samples(*args, **kwargs)
            if self._cp_filled_step is not None:
                self._cp_agree_on_fillers(self._cp_filled_step, batches)
            return batches, num_items_in_batch

        def training_step(*args: Any, **kwargs: Any) -> Tensor:
            self._cp_begin_micro_batch()
            with self.accelerator.running_micro_batch(self._cp_has_real_batch):
                loss = stock_training_step(*args, **kwargs)
            return torch.zeros_like(loss) if self._cp_is_filler() else loss

        with (
            patched(self, "get_batch_samples", get_batch_samples),
            patched(self, "training_step", training_step),
            patched(self, "_cp_has_real_batch", ()),
        ):
            return super().train(*args, **kwargs)

    def _cp_begin_micro_batch(self) -> None:
        """Look up the next micro-batch's fillers, and give a real batch the weight that it has on one process."""
        step = self._cp_filled_step
        if step is None or not step.is_real:
            self._cp_has_real_batch = (True,) * self.accelerator.mesh.replicas.size
            return
        self._cp_has_real_batch = step.is_real.pop(0)
        # A mean loss is divided by this, and then averaged over the replicas.
        self.current_gradient_accumulation_steps = sum(step.counts) / len(step.counts)

    def _cp_is_filler(self, *_: object) -> bool:
        """Whether this replica's latest micro-batch is a filler."""
        return bool(self._cp_has_real_batch) and not self._cp_has_real_batch[self.accelerator.mesh.replicas.rank]

    # Counters

    def floating_point_ops(self, inputs: Inputs) -> float:
        return 0 if self._cp_is_filler() else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: Inputs) -> None:
        """Count no tokens for a filler. This gather is `Trainer`'s, so it says nothing about the loss."""
        accelerator = self.accelerator
        with (
            accelerator.running_micro_batch(self._cp_has_real_batch),
            patched(accelerator.loss_watch, "gathered_count", False),
        ):
            super()._track_num_input_tokens(inputs)
