"""Accelerate's counters and collectives, with each CP group counted as one process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.integrations.accelerate.ddp_losses import LossWatch, is_count
from hf_cp_trainer.integrations.accelerate.loaders import last_round_of
from hf_cp_trainer.loss.logits.tensor import ShardedLogits, gather_logits

Nested = TypeVar("Nested")  # a tensor, or lists, tuples and dicts of tensors


class _Process(NamedTuple):
    """What `num_processes` and `process_index` show."""

    num_processes: int
    process_index: int


class ReplicaCollectives(Accelerator):
    """An `Accelerator` that takes one value from each replica. The ranks of a CP group hold copies of the same one."""

    mesh: Mesh
    loss_watch: LossWatch
    _shown_process: _Process | None = None
    _is_shown_as_main = False
    _has_real_batch: Sequence[bool] | None = None  # for each replica, while a trainer runs a micro-batch

    # Counting processes

    @property
    def num_processes(self) -> int:
        """The number of ranks. Inside a step, a CP group counts as one process."""
        return (self._shown_process or self.state).num_processes

    @property
    def process_index(self) -> int:
        """This process's index, among the `num_processes`."""
        return (self._shown_process or self.state).process_index

    @property
    def is_main_process(self) -> bool:
        """Whether this is the job's first rank."""
        return self._is_shown_as_main or super().is_main_process

    def counting_replicas(self) -> AbstractContextManager:
        """Return a context in which a CP group is one process, as it is for `gather`. Losses expect that."""
        mesh = self.mesh
        num_processes = mesh.replicas.size
        if self.loss_watch.in_step:
            num_processes = self.loss_watch.mark_processes(num_processes)
        return patched(self, "_shown_process", _Process(num_processes, mesh.replicas.rank))

    def counting_ranks(self) -> AbstractContextManager:
        """Return a context that suspends `counting_replicas`."""
        return patched(self, "_shown_process", None)

    def every_rank_as_main(self) -> AbstractContextManager:
        """Return a context in which `is_main_process` is true on every rank."""
        return patched(self, "_is_shown_as_main", True)

    # Fillers

    def running_micro_batch(self, has_real_batch: Sequence[bool]) -> AbstractContextManager:
        """Return a context for one of a trainer's micro-batches, in which fillers stay out of metrics and counts.

        The loader cannot tell, because a trainer reads an optimizer step's batches ahead.

        Args:
            has_real_batch: For each replica, whether its batch is not a filler.
        """
        return patched(self, "_has_real_batch", has_real_batch)

    def _runs_filler(self) -> bool:
        return self._has_real_batch is not None and not self._has_real_batch[self.mesh.replicas.rank]

    def _contribution(self, x: Tensor) -> Tensor:
        """Return what this replica gives to a collective: `x`, but zero for a count that was taken on a filler."""
        runs_filler = self._runs_filler()
        if (self.loss_watch.gathered_count and not runs_filler) or not is_count(x):
            return x
        self.loss_watch.gathered_count = True
        return torch.zeros_like(x) if runs_filler and x.ndim == 0 else x

    # Collectives

    def gather(self, tensor: Nested) -> Nested:
        """Concatenate the replicas' tensors along the first axis, in which they may differ.

        Args:
            tensor: A tensor, or nested lists, tuples and dicts of tensors.
        """
        tensor = gather_logits(tensor, "gather")
        if self.mesh.world.size == 1:
            return super().gather(tensor)
        return recursively_apply(self._gather_tensor, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Nested, use_gather_object: bool = False) -> Nested:
        """Gather as `gather` does, without the examples that only fill the replicas' last batches.

        Args:
            input_data: Nested tensors, or a list of other objects.
            use_gather_object: Pickle the data even if it holds only tensors.
        """
        input_data = gather_logits(input_data, "gather_for_metrics")
        if self.mesh.world.size == 1:
            return super().gather_for_metrics(input_data, use_gather_object)

        has_real_batch = self._has_real_batch
        num_examples = None
        state = self.gradient_state
        if has_real_batch is None and state.end_of_dataloader:
            if last_round := last_round_of(state.active_dataloader):
                has_real_batch = [replica < len(last_round) for replica in range(self.mesh.replicas.size)]
            if state.remainder > 0:
                num_examples = state.remainder

        def gather_real(x: Tensor) -> Tensor:
            gathered = self._gather_tensor(x, has_real_batch)
            return gathered[:num_examples] if gathered.ndim else gathered

        if not use_gather_object and _holds_only_tensors(input_data):
            return recursively_apply(gather_real, input_data)
        objects: Any = input_data
        if self.mesh.replicas.size > 1:
            objects = self._gather_objects(objects, has_real_batch)
        return objects if num_examples is None else objects[:num_examples]

    def reduce(self, tensor: Nested, reduction: str = "sum", scale: float = 1.0) -> Nested:
        """Reduce tensors over the replicas.

        Args:
            tensor: A tensor, or nested lists, tuples and dicts of tensors.
            reduction: `"sum"`, or another of `Accelerator.reduce`, such as `"mean"`.
            scale: As for `Accelerator.reduce`.
        """
        if self.mesh.world.size > 1:
            tensor = recursively_apply(self._contribution, tensor)
        total = super().reduce(tensor, reduction, scale)
        copies = self.mesh.peers.size
        if reduction != "sum" or copies == 1:
            return total
        return recursively_apply(partial(_divide_keeping_dtype, divisor=copies), total)

    def pad_across_processes(self, tensor: Nested, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Nested:
        """Pad tensors to the largest size that any rank has. Sharded logits stay sharded.

        Args:
            tensor: A tensor, or nested lists, tuples and dicts of tensors.
            dim: The axis to pad.
            pad_index: The value to pad with.
            pad_first: Pad at the start, and not at the end.
        """
        stock_pad = super().pad_across_processes

        def pad(x: Tensor) -> Tensor:
            if not isinstance(x, ShardedLogits) or not -x.ndim <= dim < x.ndim:
                return stock_pad(x, dim, pad_index, pad_first)
            missing = max(self.mesh.world.all_gather_int(x.shape[dim])) - x.shape[dim]
            if not missing:
                return x
            later_axes = x.ndim - 1 - dim % x.ndim
            padding = [missing, 0] if pad_first else [0, missing]
            return F.pad(x, [0, 0] * later_axes + padding, value=pad_index)

        return recursively_apply(pad, tensor, error_on_other_type=True)

    def _gather_tensor(self, x: Tensor, is_kept: Sequence[bool] | None = None) -> Tensor:
        """Concatenate the `x` of all replicas, or of those that are kept."""
        x = self._contribution(x)
        replicas = self.mesh.replicas
        if replicas.size == 1:
            return x
        x = torch.atleast_1d(x.detach())
        lengths = replicas.all_gather_int(len(x))  # an epoch's last batches may differ in size
        return torch.cat(_kept(replicas.all_gather_uneven(x, lengths), is_kept))

    def _gather_objects(self, items: list, is_kept: Sequence[bool] | None = None) -> list:
        """Concatenate the lists of all replicas, or of those that are kept."""
        lists = _kept(self.mesh.replicas.all_gather_object(items), is_kept)
        return [item for replica_items in lists for item in replica_items]


def _kept(values: list[Nested], is_kept: Sequence[bool] | None) -> list[Nested]:
    return values if is_kept is None else list(compress(values, is_kept))


def _divide_keeping_dtype(x: Tensor, divisor: int) -> Tensor:
    return x / divisor if x.is_floating_point() else x // divisor


def _holds_only_tensors(data: object) -> bool:
    try:
        recursively_apply(lambda x: x, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
