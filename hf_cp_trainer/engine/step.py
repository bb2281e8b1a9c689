"""What all the calls of a job, and of one step, have in common."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor.experimental import context_parallel

from hf_cp_trainer.compat.torch import buffers_sharded
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.distributed.randomness import RankRandomness
from hf_cp_trainer.errors import announce
from hf_cp_trainer.layers.attention.strategy import ulysses_size
from hf_cp_trainer.media.towers import TowerFindings
from hf_cp_trainer.memory.planner import MemoryPlanner
from hf_cp_trainer.model.parts import ModelParts, config_size


@dataclass(frozen=True)
class Job:
    """The ranks, the options and the precision."""

    mesh: Mesh
    config: ContextParallelConfig = field(default_factory=ContextParallelConfig)
    dtype: torch.dtype | None = None  # of mixed precision
    autocast: Callable[[], AbstractContextManager] = nullcontext  # what the model's `forward` runs in
    context_parallel: Callable[..., AbstractContextManager] | None = None  # in place of torch's, on the CP axis
    fsdp: bool = False  # FSDP2 is to shard the weights, in the units of `ShardedModel.sharding_weights`
    gather_keys: bool = False  # the ring all-gathers keys and values
    tokenwise: dict[type, Sequence[int]] = field(default_factory=dict)  # see `gathering_for_functions`
    _attention_groups: dict[int, tuple[Group, Group]] = field(default_factory=dict)

    def ulysses_size(self, parts: ModelParts) -> int:
        mesh = self.mesh
        heads = config_size(parts.config, "num_attention_heads") or mesh.peers.size
        return ulysses_size(self.config.strategy, mesh.cp.size, mesh.cp_ranks_per_node, max(1, heads // mesh.tp_size))

    def strategy(self, parts: ModelParts) -> str:
        if self.config.strategy == "transformer_engine":
            return f"Transformer Engine's ring of {self.mesh.cp.size}"
        inner = self.ulysses_size(parts)
        return f"Ulysses (all-to-all) among {inner}, ring of {self.mesh.cp.size // inner}"

    def attention_groups(self, parts: ModelParts) -> tuple[Group, Group]:
        """Return the Ulysses group and the ring. All ranks must ask together."""
        inner = self.ulysses_size(parts)
        if inner not in self._attention_groups:
            self._attention_groups[inner] = self.mesh.split_cp(inner)
            if self.config.strategy == "auto" and self.mesh.cp.size > 1:
                announce(f"Context parallelism over {self.mesh.cp.size} ranks: {self.strategy(parts)}.")
        return self._attention_groups[inner]

    def buffers_sharded(self, buffers: list[Tensor], dims: list[int]) -> AbstractContextManager:
        """A context in which the buffers hold this rank's zigzag chunks."""
        assert self.mesh.device_mesh is not None
        shard = self.context_parallel or partial(context_parallel, self.mesh.device_mesh["cp"])
        return buffers_sharded(shard, buffers, dims)


@dataclass(frozen=True)
class Step:
    """One micro-batch's forward and backward, or one batch of an evaluation. All its models are sharded throughout."""

    job: Job
    trained: nn.Module  # any other model of the step runs unsplit if it must
    training: bool
    randomness: RankRandomness
    memory: MemoryPlanner
    exits: ExitStack  # closes with the step
    asked_for_cache: set[nn.Module] = field(default_factory=set)  # the models whose calls had `use_cache`


@dataclass
class Findings:
    """What running the decoder has shown."""

    positions_skip_padding: bool | None = None  # known once the probe has passed
    towers: TowerFindings = field(default_factory=TowerFindings)
    shows_shards: bool = False  # code of the user's has been inside the decoder or a tower, on this rank
    kernels: str = ""  # for each kind of layer
    reads_only_targets: bool = False  # for its own loss, the model reads no token that has no target
