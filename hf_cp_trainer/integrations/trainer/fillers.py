"""Optimizer steps whose batches do not divide evenly among the replicas, as at the end of an epoch.

FSDP2 needs every replica to run the same number of micro-batches. A replica that has too few runs a *filler*: a copy of
another replica's batch, whose loss has a weight of zero. The update is then that of the real batches alone.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.batches import broadcast_batches, like, same_for_group
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator


class FilledSteps(Trainer):
    """Gives every replica the same number of micro-batches, and keeps the fillers out of the loss and the counters."""

    accelerator: ReplicaAccelerator
    _cp_filler: Any = None  # this replica's, in the current optimizer step
    _cp_batch_counts: list[int]  # of each replica's real batches in that step

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        mesh = self.accelerator.mesh
        self._cp_filler = None
        batches = same_for_group(mesh.peers, list(islice(epoch_iterator, num_batches)))
        counts = self._cp_batch_counts = mesh.replicas.all_gather_int(len(batches))
        most = max(counts)
        if min(counts) < most:
            (filler,) = broadcast_batches(mesh.replicas, batches[-1:], source=counts.index(most))
            if missing := most - len(batches):
                self._cp_filler = like(next(iter(batches), None), filler)
                batches += [self._cp_filler] * missing
        if most == 0:  # a stream has ended, and `Trainer` would ask again for each step up to `max_steps`
            self.control.should_epoch_stop = True
        return super().get_batch_samples(iter(batches), most, device)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        training_step = self.training_step  # a subclass may have replaced the whole method

        def weighted_step(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
            return self._cp_weighted(inputs, lambda: training_step(model, inputs, *args, **kwargs))

        with patched(self, "training_step", weighted_step):
            return super().train(*args, **kwargs)

    def _cp_weighted(self, inputs: Any, step: Callable[[], Tensor]) -> Tensor:
        """Run a micro-batch with the weight that it would have on one process."""
        counts, backward = self._cp_batch_counts, self.accelerator.backward
        if min(counts) < max(counts):  # a mean loss is divided by this, and then averaged over the replicas
            self.current_gradient_accumulation_steps: Any = sum(counts) / len(counts)
        is_filler = self._cp_is_filler(inputs)

        def backward_of_nothing(loss: Tensor, **kwargs: Any) -> None:
            backward(loss * 0, **kwargs)

        with patched(self.accelerator, "backward", backward_of_nothing) if is_filler else nullcontext():
            loss = step()
        return torch.zeros_like(loss) if is_filler else loss

    def _cp_is_filler(self, inputs: Any) -> bool:
        return self._cp_filler is not None and inputs is self._cp_filler

    def floating_point_ops(self, inputs: Any) -> Any:
        return 0 if self._cp_is_filler(inputs) else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self._cp_is_filler(inputs) and self.args.include_num_input_tokens_seen != "no":
            inputs = {key: torch.zeros(0) for key in inputs}  # the other replicas wait for a count
        super()._track_num_input_tokens(inputs)
