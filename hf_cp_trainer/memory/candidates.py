"""Comparing plain FSDP2 with each size of expert parallelism, in memory and in modelled time on the wire."""

from dataclasses import dataclass

from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.memory.cluster import MODES, Arrangement, Cluster
from hf_cp_trainer.memory.estimate import Recipe
from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.memory.wire import Network, Traffic, step_traffic
from hf_cp_trainer.model.parts import ModelParts


@dataclass(frozen=True)
class Candidate:
    """One division of the weights, with each arrangement of the GPUs that it allows.

    Args:
        splits: The division.
        arrangements: The arrangements, by rising `cp`.
        traffic: For each one's `cp`, the result of `step_traffic`.
        best: The best arrangement, or `None` if none fits.
        mode: Its mode.
    """

    splits: Splits
    arrangements: list[Arrangement]
    traffic: dict[int, dict[str, Traffic]]
    best: Arrangement | None
    mode: str

    @classmethod
    def of(cls, parts: ModelParts, recipe: Recipe, splits: Splits, cluster: Cluster, network: Network) -> "Candidate":
        """Estimate a job's memory and traffic."""
        arrangements = cluster.arrangements(parts, recipe, splits)
        sharding = Sharding(cluster.gpus, splits)
        traffic = {x.cp: step_traffic(parts, recipe.length, x.cp, sharding, recipe.lora, network) for x in arrangements}
        return cls(splits, arrangements, traffic, *cluster.best(arrangements))

    @property
    def shown(self) -> Arrangement:
        """The best arrangement, or the one with the fewest tokens on a rank if none fits."""
        return self.best or self.arrangements[-1]

    def arrangement(self, cp: int) -> Arrangement:
        return next(arrangement for arrangement in self.arrangements if arrangement.cp == cp)

    def total_traffic(self, cp: int) -> Traffic:
        return sum(self.traffic[cp].values(), Traffic())


def choose(candidates: list[Candidate], ep: int | None, network: Network) -> Candidate:
    """Return the candidate with that `ep`, or else the best.

    The best is plain FSDP2, unless only others fit. Among those it has the fastest mode, then the smallest `cp`, and
    then the least time on the wire.
    """
    by_ep = {candidate.splits.ep: candidate for candidate in candidates}
    if ep is not None:
        return by_ep[ep]
    if by_ep[1].best:
        return by_ep[1]

    def cost(candidate: Candidate) -> tuple[int, int, float]:
        cp = candidate.shown.cp
        return MODES.index(candidate.mode), cp, network.seconds(candidate.total_traffic(cp))

    return min((candidate for candidate in candidates if candidate.best), key=cost, default=by_ep[1])
