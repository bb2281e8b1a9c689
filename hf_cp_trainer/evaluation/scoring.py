"""Running a model on batches under context parallelism, for one score at each labelled token."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from tqdm import tqdm

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.accelerate.accelerator import ContextParallelAccelerator
from hf_cp_trainer.layers.rope import long_ropes
from hf_cp_trainer.model.parts import vocabulary
from hf_cp_trainer.plan.batch import IGNORE, Inputs, check_range

T = TypeVar("T")


class Scores(NamedTuple):
    """One value for each labelled token of a batch, on the host.

    Attributes:
        positions: The token's place in its own example, from 0.
        losses: Its negative log-probability.
        is_argmax: Whether it was the likeliest token, if that was asked for.
    """

    positions: Tensor
    losses: Tensor
    is_argmax: Tensor | None


@dataclass(frozen=True)
class Scorer:
    """A model that the accelerator has prepared. Every rank must call each method."""

    accelerator: ContextParallelAccelerator
    model: nn.Module

    def score(
        self,
        examples: Sequence[T],
        batches: list[list[int]],
        collate: Callable[[list[T]], Inputs],
        *,
        title: str,
        num_workers: int = 0,
        with_argmax: bool = False,
    ) -> Iterator[tuple[int, Scores]]:
        """Deal the batches out to the replicas. Yield the index and the scores of each of this replica's.

        Args:
            examples: What `collate` takes.
            batches: The indices of each batch's examples.
            collate: Makes one sequence with `labels`: an example, or a pack with `position_ids`.
            title: Of the progress bar.
            num_workers: The processes that make the batches ahead.
            with_argmax: Also find the likeliest tokens, which runs the head a second time.
        """
        mesh = self.accelerator.mesh
        loader: DataLoader = DataLoader(
            examples,  # type: ignore[arg-type]
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=num_workers,
            multiprocessing_context="fork" if num_workers else None,  # any other way imports torch again
        )
        rounds = self.accelerator.prepare_data_loader(loader)
        progress = tqdm(rounds, title, delay=3, leave=False, disable=None if mesh.world.rank == 0 else True)
        for number, batch in enumerate(progress):
            scores = self._score_batch(dict(batch), with_argmax)
            index = number * mesh.replicas.size + mesh.replicas.rank
            if index < len(batches):  # otherwise it was a filler
                yield index, scores

    def from_all_replicas(self, value: T) -> list[T]:
        """Return each replica's value."""
        return self.accelerator.mesh.replicas.all_gather_object(value)

    @torch.no_grad()
    def _score_batch(self, inputs: Inputs, with_argmax: bool) -> Scores:
        labels = inputs.pop("labels")
        is_scored = labels[:, 1:] != IGNORE
        targets = labels[:, 1:][is_scored]
        positions = inputs.get("position_ids", torch.arange(labels.shape[1])[None]).cpu()
        self._reset_dynamic_rope(inputs["input_ids"])
        with self.accelerator.context_parallel():
            logits = self.model(**inputs).logits
            if logits.shape[:2] != labels.shape:
                raise UnsupportedError(
                    f"The model gave logits for {logits.shape[1]:,} tokens of a sequence of {labels.shape[1]:,}, so "
                    "they have no positions. Take its loss from `train --eval_rows`."
                )
            check_range("labels", targets, vocabulary(self.accelerator.sharded_model.parts.head))
            logits = logits[:, :-1][is_scored].float()  # still sharded
            losses = F.cross_entropy(logits, targets, reduction="none")
            is_argmax = (logits.argmax(-1) == targets).cpu() if with_argmax else None
        return Scores(positions[:, 1:][is_scored.cpu()], losses.cpu().double(), is_argmax)

    def _reset_dynamic_rope(self, input_ids: Tensor) -> None:
        """Make each batch's scores independent of the earlier ones.

        Dynamic RoPE keeps the frequencies of the longest sequence so far, until it gets a short one.
        """
        if long_ropes(self.accelerator.sharded_model.parts):
            with self.accelerator.context_parallel():
                self.model(input_ids=input_ids.new_zeros(1, 2))
