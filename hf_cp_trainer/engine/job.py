"""What all the steps of a job have in common."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import context_parallel

from hf_cp_trainer.compat.torch import buffers_sharded
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.errors import announce
from hf_cp_trainer.layers.attention.strategy import ulysses_size
from hf_cp_trainer.layers.fp8.recipe import Fp8Recipe
from hf_cp_trainer.model.parts import ModelParts, config_size
from hf_cp_trainer.plan.layout import Layout, Zigzag


@dataclass(frozen=True)
class Job:
    """The ranks, the options and the precision.

    Args:
        mesh: The groups of ranks.
        config: The user's options.
        dtype: That of mixed precision, if it is on.
        fp8: Which linear layers run in FP8, if that is on. All else then runs in `dtype`.
        autocast: Makes the context that the model's `forward` runs in.
        context_parallel: Takes the place of torch's `context_parallel` on the CP axis, as Accelerate's does.
        fsdp: FSDP2 is to shard the weights, in the units of `ShardedModel.sharding_weights`.
        gather_keys: The ring all-gathers keys and values.
        layout: Which rank holds each token.
        tokenwise: Other libraries' autograd functions that may run on a rank's own tokens; see `loss.logits.functions`.
    """

    mesh: Mesh
    config: ContextParallelConfig = field(default_factory=ContextParallelConfig)
    dtype: torch.dtype | None = None
    fp8: Fp8Recipe | None = None
    autocast: Callable[[], AbstractContextManager] = nullcontext
    context_parallel: Callable[..., AbstractContextManager] | None = None
    fsdp: bool = False
    gather_keys: bool = False
    layout: type[Layout] = Zigzag
    tokenwise: dict[type, Sequence[int]] = field(default_factory=dict)
    _attention_groups: dict[tuple[int, int], tuple[Group, Group]] = field(default_factory=dict)

    def strategy(self, parts: ModelParts) -> str:
        """Describe how this model's attention communicates."""
        mesh = self.mesh.in_tp_blocks or self.mesh
        if self.config.strategy == "transformer_engine":
            return f"Transformer Engine's ring of {mesh.cp.size}"
        inner = self._ulysses_size(parts, mesh)
        return f"Ulysses (all-to-all) among {inner}, ring of {mesh.cp.size // inner}"

    def attention_groups(self, parts: ModelParts, mesh: Mesh | None = None) -> tuple[Group, Group]:
        """Return the Ulysses group and the ring, of the job's mesh or of another. All ranks must ask together."""
        mesh = mesh or self.mesh
        sizes = (mesh.cp.size, self._ulysses_size(parts, mesh))
        if sizes not in self._attention_groups:
            self._attention_groups[sizes] = mesh.split_cp(sizes[1])
            if self.config.strategy == "auto" and mesh.cp.size > 1 and not mesh.is_sequence_parallel:
                announce(f"Context parallelism over {mesh.cp.size} ranks: {self.strategy(parts)}.")
        return self._attention_groups[sizes]

    def _ulysses_size(self, parts: ModelParts, mesh: Mesh) -> int:
        """Return how many ranks exchange tokens for this model's attention heads. The rest of CP is a ring."""
        heads = config_size(parts.config, "num_attention_heads") or mesh.peers.size
        local_heads = max(1, heads // mesh.ranks_per_shard)
        return ulysses_size(self.config.strategy, mesh.cp.size, mesh.cp_ranks_per_node, local_heads)

    def buffers_sharded(self, buffers: list[Tensor], dims: list[int]) -> AbstractContextManager:
        """Return a context in which `context_parallel` has sharded the buffers in place."""
        assert self.mesh.device_mesh is not None
        shard = self.context_parallel or partial(context_parallel, self.mesh.device_mesh["cp"])
        return buffers_sharded(shard, buffers, dims)
