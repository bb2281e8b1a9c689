"""A model of the bytes that a rank receives in one step, and of their time. None of it is measured.

It covers FSDP2, the experts' exchange and tensor parallelism, and leaves out context parallelism's own exchanges.
Every layer is recomputed, tokens are routed evenly, and no transfer overlaps another.
"""

from collections import Counter
from dataclasses import dataclass

from hf_cp_trainer.layers.parallel.experts import splittable_experts
from hf_cp_trainer.memory import sizes
from hf_cp_trainer.memory.estimate import BF16
from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.model.parts import ModelParts

GB = 10**9
LAYER_GATHERS = 2  # for forward and for backward
EXPERT_EXCHANGES = 5  # there and back in forward, there in recomputation, and both ways in backward
BLOCK_COLLECTIVES = 6  # an all-gather and a reduce-scatter, or their all-reduce, in forward, recomputation and backward


@dataclass(frozen=True)
class Traffic:
    """The bytes that a rank receives from `inside` its node, and over the network `between` nodes."""

    inside: float = 0
    between: float = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.inside + other.inside, self.between + other.between)


@dataclass(frozen=True)
class Network:
    """The links between a job's ranks.

    Args:
        ranks: The number of ranks on all nodes.
        ranks_per_node: The number on each node.
        inside_gb_per_second: What a rank can receive from its own node.
        between_gb_per_second: What it can receive from other nodes, while all ranks do so.
    """

    ranks: int
    ranks_per_node: int
    inside_gb_per_second: float
    between_gb_per_second: float

    def seconds(self, traffic: Traffic) -> float:
        return (traffic.inside / self.inside_gb_per_second + traffic.between / self.between_gb_per_second) / GB

    def ring(self, nbytes: float, size: int, stride: int = 1) -> Traffic:
        """Return the traffic of an all-gather or a reduce-scatter. A node's ranks share what enters the node.

        Args:
            nbytes: The size of the full tensor.
            size: The number of ranks in a group.
            stride: The distance from one of them to the next.
        """
        received = nbytes * (size - 1) / size
        on_node = self._members_on_a_node(size, stride)
        between = received / on_node if on_node < size else 0
        return Traffic(received - between, between)

    def all_to_all(self, nbytes: float, size: int) -> Traffic:
        """Return the traffic among `size` consecutive ranks, if each deals `nbytes` out evenly to all of them."""
        on_node = self._members_on_a_node(size, stride=1)
        return Traffic(nbytes * (on_node - 1) / size, nbytes * (size - on_node) / size)

    def _members_on_a_node(self, size: int, stride: int) -> int:
        """Return the fewest ranks that a group has on one of its nodes. Every other rank waits for those."""
        members: Counter[tuple[int, int]] = Counter()
        for rank in range(self.ranks):
            first_of_group = rank - (rank // stride % size) * stride
            members[first_of_group, rank // self.ranks_per_node] += 1
        return min(members.values())


def step_traffic(
    parts: ModelParts, length: int, cp: int, sharding: Sharding, lora: bool, network: Network
) -> dict[str, Traffic]:
    """Return what a rank receives in one micro-batch, for `"fsdp"`, for the `"experts"`' tokens and for `"tp"`.

    Args:
        parts: The model.
        length: The number of tokens in a replica's batch.
        cp: The size of a CP group.
        sharding: The division of the weights.
        lora: Only LoRA adapters are trained. Their gradients count as nothing.
        network: The links between the ranks.
    """
    tokens = sharding.tokens(length, cp)
    return {
        "fsdp": _fsdp_traffic(parts, sharding, lora, network),
        "experts": _expert_traffic(parts, tokens, sharding, network),
        "tp": _tp_traffic(parts, tokens, sharding, network),
    }


def _fsdp_traffic(parts: ModelParts, sharding: Sharding, lora: bool, network: Network) -> Traffic:
    """Return the gathers of the weights, and the reductions of their gradients."""
    reductions = 0 if lora else 1
    layers = sharding.gathered(parts)

    def traffic(parameters: int, gathers: int, split: int) -> Traffic:
        return network.ring(BF16 * parameters * (gathers + reductions), sharding.ranks // split, stride=split)

    outside_layers = sizes.count_parameters(parts.model) - sizes.count_parameters(parts.layers)
    return (
        traffic(outside_layers, gathers=1, split=1)
        + traffic(sum(layer.whole for layer in layers), LAYER_GATHERS, split=1)
        + traffic(sum(layer.experts for layer in layers), LAYER_GATHERS, sharding.splits.ep)
        + traffic(sum(layer.projections for layer in layers), LAYER_GATHERS, sharding.splits.tp)
    )


def _expert_traffic(parts: ModelParts, tokens: int, sharding: Sharding, network: Network) -> Traffic:
    """Return the assignments' ways to their experts and back."""
    if sharding.splits.ep == 1:
        return Traffic()
    values = tokens * parts.find(sizes.exchanged_width) * len(parts.find(splittable_experts))
    return network.all_to_all(BF16 * values * EXPERT_EXCHANGES, sharding.splits.ep)


def _tp_traffic(parts: ModelParts, tokens: int, sharding: Sharding, network: Network) -> Traffic:
    """Return the collectives around the split blocks. Sequence parallelism moves the same bytes in other ones."""
    values = tokens * sharding.token_split * parts.width * len(parts.find(sizes.split_blocks))
    return network.ring(BF16 * values * BLOCK_COLLECTIVES, sharding.splits.tp)
