"""Comparing plain FSDP2 with each size of expert parallelism, in memory and in modelled time on the wire."""

from dataclasses import dataclass

from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.memory.splits import MODES, Cluster, Split
from hf_cp_trainer.memory.wire import Network, Traffic, step_traffic
from hf_cp_trainer.model.parts import ModelParts


@dataclass(frozen=True)
class Candidate:
    """One division of the weights, with each split of the GPUs that it allows.

    Args:
        sharding: The division.
        splits: The splits, by rising `cp`.
        traffic: For each split's `cp`, the result of `step_traffic`.
        best: The best split, or `None` if none fits.
        mode: That split's mode.
    """

    sharding: Sharding
    splits: list[Split]
    traffic: dict[int, dict[str, Traffic]]
    best: Split | None
    mode: str

    @classmethod
    def of(
        cls,
        parts: ModelParts,
        length: int,
        lora: bool,
        media: float,
        sharding: Sharding,
        cluster: Cluster,
        network: Network,
    ) -> "Candidate":
        """Estimate a job's memory and traffic. The first four arguments are those of `Cluster.splits`."""
        splits = cluster.splits(
            parts, length, lora, media, ep=sharding.ep, tp=sharding.tp, sequence_parallel=sharding.sequence_parallel
        )
        traffic = {split.cp: step_traffic(parts, length, split.cp, sharding, lora, network) for split in splits}
        return cls(sharding, splits, traffic, *cluster.best(splits))

    @property
    def shown(self) -> Split:
        """The best split, or the one with the fewest tokens on a rank if none fits."""
        return self.best or self.splits[-1]

    def split(self, cp: int) -> Split:
        return next(split for split in self.splits if split.cp == cp)

    def total_traffic(self, cp: int) -> Traffic:
        return sum(self.traffic[cp].values(), Traffic())


def choose(candidates: list[Candidate], ep: int | None, network: Network) -> Candidate:
    """Return the candidate with that `ep`, or else the best.

    The best is plain FSDP2, unless only others fit. Among those it has the fastest mode, then the smallest `cp`, and
    then the least time on the wire.
    """
    by_ep = {candidate.sharding.ep: candidate for candidate in candidates}
    if ep is not None:
        return by_ep[ep]
    if by_ep[1].best:
        return by_ep[1]

    def cost(candidate: Candidate) -> tuple[int, int, float]:
        cp = candidate.shown.cp
        return MODES.index(candidate.mode), cp, network.seconds(candidate.total_traffic(cp))

    return min((candidate for candidate in candidates if candidate.best), key=cost, default=by_ep[1])
