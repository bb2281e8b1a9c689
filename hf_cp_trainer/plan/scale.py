"""The loss's scale: the number of tokens that a summed loss is divided by."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.plan.batch import IGNORE

COUNT = "num_items_in_batch"


def count_targets(targets: Tensor | None) -> int:
    """Return the number of targets that are not ignored."""
    return 0 if targets is None else int((targets != IGNORE).sum())


@dataclass(frozen=True)
class LossScale:
    """An optimizer step's loss is the mean over all its labelled tokens, in every micro-batch and every replica.

    Each call sums its tokens' losses and divides by `tokens`. Gradients are then summed over the micro-batches and
    averaged over the replicas, so `tokens` is the *mean* of the replicas' counts, and nothing multiplies by the number
    of processes. The ranks of a CP group all hold their replica's loss, and count once.

    With no `tokens`, a call's loss is the mean over its own.
    """

    tokens: float | None = None

    @classmethod
    def of_step(cls, targets: Iterable[Tensor], replicas: Group) -> "LossScale":
        """Count an optimizer step's targets, given those of this replica's micro-batches. All replicas must call it."""
        local_count = sum(map(count_targets, targets))
        total = sum(replicas.all_gather_int(local_count))
        return cls(max(1, total) / replicas.size)

    @classmethod
    def given(cls, count: Tensor | float | None) -> "LossScale":
        """Return the scale that a caller's `num_items_in_batch` asks for."""
        return cls(None if count is None else float(count))

    def as_count(self, device: torch.device) -> Tensor | None:
        """Return the scale as a value for `num_items_in_batch`."""
        if self.tokens is None:
            return None
        return torch.tensor(int(self.tokens) if self.tokens.is_integer() else self.tokens, device=device)

    def for_caller_dividing_by(self, micro_batches: int) -> "LossScale":
        """Return the scale for a caller that will itself divide each loss by the number of micro-batches."""
        return self if self.tokens is None else LossScale(self.tokens / micro_batches)

    def after_merge(self, before: int, after: int, replicas: Group) -> "LossScale":
        """Return the scale once a merge of media has changed the call's number of targets from `before` to `after`."""
        if before == after or self.tokens is None:
            return self
        if replicas.size > 1 or self.tokens != before:
            raise ValueError(
                f"`prepare_model_inputs_for_cp` changed the number of labelled tokens from {before} to {after}, but "
                "the optimizer step's count is already taken. Label the added tokens -100, and the placeholders too."
            )
        return LossScale(float(max(1, after)))

    def from_sum(self, total: Tensor, scored: Tensor) -> Tensor:
        """Scale a summed loss. `scored` is the number of labelled tokens in it."""
        return total / (scored if self.tokens is None else self.tokens)

    def from_mean(self, mean: Tensor, scored: Tensor) -> Tensor:
        """Scale a mean loss over `scored` labelled tokens, which is NaN if there are none."""
        return mean if self.tokens is None else mean.where(scored > 0, 0) * (scored / self.tokens)
