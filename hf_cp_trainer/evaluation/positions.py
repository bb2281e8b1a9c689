"""The loss of a data set's labelled tokens, by their position in their own example."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.evaluation.scoring import Scorer
from hf_cp_trainer.tensors import ceil_div
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.workers import default_num_workers


class Bin(NamedTuple):
    """The labelled tokens at the positions from `start` to before `stop`, and their mean loss."""

    start: int
    stop: int
    tokens: int
    loss: float


class PositionLosses:
    """The summed loss and the number of labelled tokens, at each position up to the last that has any."""

    def __init__(self) -> None:
        self.sums = torch.zeros(0, dtype=torch.float64)
        self.counts = torch.zeros(0, dtype=torch.int64)

    def add(self, positions: Tensor, sums: Tensor, counts: Tensor) -> None:
        """Add to the sums and the counts at these positions, which may repeat."""
        missing = int(positions.max()) + 1 - self.length if len(positions) else 0
        if missing > 0:
            self.sums = F.pad(self.sums, (0, missing))
            self.counts = F.pad(self.counts, (0, missing))
        self.sums.index_add_(0, positions, sums)
        self.counts.index_add_(0, positions, counts)

    @property
    def length(self) -> int:
        return len(self.sums)

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def loss(self) -> float:
        """The mean over all labelled tokens."""
        return float(self.sums.sum()) / self.tokens

    def bins(self, width: int) -> list[Bin]:
        """Return the bins of this many positions that hold any labelled token."""
        bins = []
        for start in range(0, self.length, width):
            if tokens := int(self.counts[start : start + width].sum()):
                bins.append(Bin(start, start + width, tokens, float(self.sums[start : start + width].sum()) / tokens))
        return bins


def bin_width(length: int, max_bins: int) -> int:
    """Return the least power of two that covers `length` in `max_bins`. A model's limit is then mostly on an edge."""
    return 1 << (ceil_div(length, max_bins) - 1).bit_length()


@dataclass(frozen=True)
class LossTest:
    """The rows whose loss is measured, and what the data check found in them."""

    data: Data
    survey: Survey

    @property
    def longest_example(self) -> int:
        return self.data.longest_example(self.survey)

    @property
    def longest_batch(self) -> int:
        return self.data.options.pack_length or self.longest_example

    def run(self, scorer: Scorer, share_prefixes: bool) -> PositionLosses:
        """Score every example once. Every rank must call it, and gets the result of all."""
        examples, _ = self.data.split(self.survey)
        lengths = [self.survey.lengths[example] or 0 for example in examples]
        # The longest come first: the replicas of a round then finish together, and a lack of memory shows at once.
        if pack_length := self.data.options.pack_length:
            prefixes = [self.survey.prefixes[example] for example in examples] if share_prefixes else None
            batches = list(PackingSampler(lengths, pack_length, prefixes=prefixes))
            batches.sort(key=lambda pack: -sum(lengths[index] for index in pack))
        else:
            batches = [[index] for index in sorted(range(len(examples)), key=lambda index: -lengths[index])]
        self.data.collator.share_media = share_prefixes
        media_share = 1 if 0 in lengths else self.survey.share("media")
        num_workers = default_num_workers(media_share * self.longest_batch, scorer.accelerator.mesh.peers.size)
        rows = self.data.rows.select(examples)
        own = PositionLosses()
        for _, scores in scorer.score(rows, batches, self.data.collator, title="Loss", num_workers=num_workers):
            own.add(scores.positions, scores.losses, torch.ones_like(scores.positions))
        total = PositionLosses()
        for share in scorer.from_all_replicas(own):
            total.add(torch.arange(share.length), share.sums, share.counts)
        return total
