"""How a job divides its weights among the ranks."""

from dataclasses import dataclass
from typing import NamedTuple

from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.memory import sizes
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tensors import ceil_div


class Gathered(NamedTuple):
    """The numbers of parameters that a rank computes a layer with, by what has split them.

    Args:
        whole: Those that only FSDP2 shards.
        experts: The rank's part of the stacked experts.
        projections: Its part of the projections that tensor parallelism can split.
        in_place: How many of all those are in large weights of the layer's own unit, which need no buffer.
    """

    whole: int
    experts: int
    projections: int
    in_place: int = 0

    @property
    def total(self) -> int:
        return self.whole + self.experts + self.projections


@dataclass(frozen=True)
class Sharding:
    """The division of the weights. FSDP2 shards each weight over the ranks that compute with the same part of it.

    Args:
        ranks: The number of all ranks.
        splits: How consecutive ranks split the experts, and the projections of attention and of the MLPs.
    """

    ranks: int = 1
    splits: Splits = Splits()  # noqa: RUF009

    @property
    def token_split(self) -> int:
        """How many ranks of tensor parallelism divide their tokens. A split block runs on the tokens of them all."""
        return self.splits.tp if self.splits.sequence_parallel else 1

    @property
    def width_split(self) -> int:
        """What divides a split block's activations, relative to the tokens that a rank holds outside it."""
        return self.splits.tp // self.token_split

    def tokens(self, length: int, cp: int) -> int:
        """Return how many of a replica's tokens a rank holds between the layers."""
        return ceil_div(length, cp * self.token_split)

    def gathered(self, parts: ModelParts) -> list[Gathered]:
        """Return the parameters that a rank has of each layer while it runs."""
        experts = parts.find(sizes.expert_parameter_counts)
        projections = parts.find(sizes.split_parameter_counts)
        large = parts.find(sizes.large_parameter_counts)
        layers = []
        for layer, count in parts.find(sizes.layer_parameter_counts).items():
            whole = count - experts[layer] - projections[layer]
            in_inner_units = experts[layer] * (self.splits.ep > 1) + projections[layer] * (self.splits.tp > 1)
            in_place = max(0, large[layer] - in_inner_units)
            split = (experts[layer] // self.splits.ep, projections[layer] // self.splits.tp)
            layers.append(Gathered(whole, *split, in_place))
        return layers

    def buffered(self, layer: Gathered) -> int:
        """Return how many of these parameters pass through an all-gather's buffer. One rank's own are only copied."""
        own_experts = layer.experts if 1 < self.splits.ep == self.ranks else 0
        own_projections = layer.projections if 1 < self.splits.tp == self.ranks else 0
        return layer.total - layer.in_place - own_experts - own_projections
