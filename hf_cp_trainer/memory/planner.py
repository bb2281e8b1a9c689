"""Using free GPU memory to recompute less, planned anew for each call of the decoder.

In this order: outputs of attention and of some MLPs are kept, the last layers skip recomputation, and weights stay
gathered until backward. Nothing is spent on an estimate. The first batch of each kind keeps nothing and is measured,
and what was measured then bounds the needs of later batches.
"""

import gc
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.fsdp import local_part
from hf_cp_trainer.compat.torch import is_checkpointed
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.errors import announce
from hf_cp_trainer.memory.allocator import Allocator
from hf_cp_trainer.memory.estimate import (
    NCCL_BYTES,
    SPENDABLE,
    UNLIMITED,
    attention_widths,
    checkpoint_width,
    layer_sizes,
    mlp_widths,
)
from hf_cp_trainer.memory.measurement import Measurement, Profile, Workload
from hf_cp_trainer.model.parts import ModelParts, decoder_modules

SPENDABLE_IN_FIXED_SEGMENTS = 0.7  # in place of `SPENDABLE`: batches of changing lengths fragment them
MEASURED_AGAIN_FROM = 1.1  # times the size of the batch that was measured


@dataclass(frozen=True)
class TrainableStats:
    """The weights that a step trains."""

    elements: int = 0
    gradient_bytes: int = 0  # that this rank's device holds from earlier micro-batches

    @classmethod
    def of(cls, weights: Sequence[Tensor]) -> "TrainableStats":
        grads = [local_part(grad) for x in weights if (grad := x.grad) is not None]
        return cls(sum(x.numel() for x in weights), sum(grad.nbytes for grad in grads if not grad.is_cpu))


class MemoryOffer(NamedTuple):
    """What one rank has room for. All ranks follow the least of each field."""

    kept_bytes: int = 0  # for outputs that are kept through checkpointing
    layers_not_recomputed: int = 0
    layers_kept_gathered: int = 0  # until backward; only once no layer is recomputed


@dataclass(frozen=True)
class MemoryPlan:
    """The choices for one call of the decoder. All ranks make the same."""

    kept_bytes: int = 0  # for outputs that outlive checkpointing
    keeps_mlps: bool = False  # those bytes also cover the outputs of `normed_mlps`
    not_recomputed: Sequence[nn.Module] = ()
    gathered: Sequence[nn.Module] = ()  # until backward
    offloaded: Sequence[nn.Module] = ()  # beyond those that the user offloads
    measurement: Measurement | None = None  # to be filled in


class MemoryPlanner:
    """Makes a job's plans, and remembers its measurements."""

    def __init__(self, config: ContextParallelConfig, mesh: Mesh, dtype: torch.dtype | None) -> None:
        self.config = config
        self.dtype = dtype
        self.is_lean = config.keep_attention is False
        self.allocator = Allocator(mesh.device) if mesh.device.type == "cuda" else None
        self._nccl_bytes = NCCL_BYTES if mesh.world.size > 1 else 0
        self._profiles: dict[Hashable, Profile] = {}
        self._measurement: Measurement | None = None  # that waits for its backward
        self._measurement_of_call: Measurement | None = None  # that the last offer began
        self._spendable = SPENDABLE
        self._cache_bytes: int | None = None  # that the allocator holds beyond the tensors, as in other streams' caches
        self._trainable = TrainableStats()
        self._calls = 0  # with gradients, in this step
        self._most_calls = 0  # in any step
        self._first_offer = MemoryOffer()  # of this step
        self._has_logged = False

    @contextmanager
    def step(self, trainable: TrainableStats) -> Iterator[None]:
        self._trainable = trainable
        self._calls = 0
        self._first_offer = MemoryOffer()
        yield
        self._most_calls = max(self._calls, self._most_calls)
        if self.allocator is not None:
            self._finish_measurement(self.allocator)
            self._keep_room_for_nccl(self.allocator)

    @property
    def holds_unsharded_gradients(self) -> bool:
        """Whether an accumulation may save itself the reduction after each micro-batch."""
        return not self.is_lean and self._trainable.elements <= self.config.thresholds.unsharded_gradient_values

    def offer(self, parts: ModelParts, workload: Workload) -> MemoryOffer:
        """Return what this rank has room for in one call of the decoder. `plan` must follow."""
        self._calls += torch.is_grad_enabled()
        self._measurement_of_call = None
        if self.is_lean or not _is_recomputing(parts):
            return MemoryOffer()
        if self.allocator is None:
            return MemoryOffer(UNLIMITED)
        if self._calls > 1:
            return MemoryOffer(self._first_offer.kept_bytes if self._calls <= self._most_calls else 0)
        profile = self._profile(parts, workload)
        self._measurement_of_call = self._begin_measurement(self.allocator, profile, workload)
        self._first_offer = self._measured_offer(self.allocator, parts, profile, workload)
        return self._first_offer

    def plan(self, parts: ModelParts, workload: Workload, agreed: MemoryOffer) -> MemoryPlan:
        """Return the plan for that call, from the least of the ranks' offers."""
        layers = list(parts.layers.children())
        last_first = layers[::-1]
        token_bytes = self._itemsize(parts) * workload.tokens
        outputs = self._output_bytes(parts, workload)
        kept_bytes = agreed.kept_bytes
        if self.config.keep_attention:
            kept_bytes = UNLIMITED
        elif agreed.layers_not_recomputed:  # every rank has counted the outputs of the other layers
            kept_bytes = sum(outputs[layer] for layer in last_first[agreed.layers_not_recomputed :])
        keeps_all = agreed.layers_not_recomputed > 0 or kept_bytes >= sum(outputs.values())
        offloaded = self._layers_to_offload(token_bytes * parts.find(checkpoint_width) // len(layers))
        plan = MemoryPlan(
            kept_bytes,
            keeps_mlps=keeps_all and self.config.keep_attention is None,
            not_recomputed=last_first[: agreed.layers_not_recomputed],
            gathered=last_first[: agreed.layers_kept_gathered],
            offloaded=layers[:offloaded] if offloaded and _is_recomputing(parts) else (),
            measurement=self._measurement_of_call,
        )
        if self.allocator is not None and agreed.kept_bytes:
            self._log(plan, len(layers), keeps_all)
        return plan

    def _profile(self, parts: ModelParts, workload: Workload) -> Profile:
        key = id(parts.model), self._trainable.elements, workload.kind
        if key not in self._profiles:
            self._profiles[key] = Profile(parts)
        return self._profiles[key]

    def _measured_offer(
        self, allocator: Allocator, parts: ModelParts, profile: Profile, workload: Workload
    ) -> MemoryOffer:
        if profile.lean_rise is None:
            return MemoryOffer()
        itemsize = self._itemsize(parts)
        last_first = list(parts.layers.children())[::-1]
        weights = {layer: itemsize * count for layer, count in parts.find(layer_sizes).items()}
        saved = dict.fromkeys(last_first, 0.0)
        for layer in filter(is_checkpointed, last_first):
            if sample := profile.saved_by(layer):
                # Autocast, some adapters and quantized layers save a copy of the weights, whatever the batch.
                saved[layer] = sample.bound(workload, constant=weights[layer])

        free = allocator.free()
        # Attention's buffers depend on its path, on padding and on the documents. One layer's worth is left for that.
        for_tensors = self._spendable * free - min(max(saved.values()), free / 8)
        # Beyond this, the allocator would have to empty its cache in every step, which stalls the device.
        for_cache = free - (self._cache_bytes or 0)
        spare = int(min(for_tensors, for_cache) - self._nccl_bytes - profile.lean_rise.bound(workload))
        if self._most_calls > 1:  # the first call cannot know how long the others' sequences are
            return MemoryOffer(max(0, spare) // self._most_calls)

        outputs = self._output_bytes(parts, workload)
        costs = [max(0, saved[layer] - outputs[layer]) for layer in last_first]
        costs += [weights[layer] for layer in last_first if isinstance(layer, FSDPModule)]
        count = affordable(costs, spare - sum(outputs.values()))
        return MemoryOffer(max(0, spare), min(count, len(last_first)), max(0, count - len(last_first)))

    def _output_bytes(self, parts: ModelParts, workload: Workload) -> dict[nn.Module, int]:
        """Return, for each layer, the outputs that may outlive its checkpoint."""
        token_bytes = self._itemsize(parts) * workload.tokens
        mlps = parts.find(mlp_widths)
        return {layer: token_bytes * (width + mlps[layer]) for layer, width in parts.find(attention_widths).items()}

    def _itemsize(self, parts: ModelParts) -> int:
        return (self.dtype or next(parts.layers.parameters()).dtype).itemsize

    def _layers_to_offload(self, input_bytes: int) -> int:
        """In the lean mode, the layers' inputs make room for the gradients of earlier micro-batches."""
        if not self.is_lean or self.allocator is None:
            return 0
        return self._trainable.gradient_bytes // max(1, input_bytes)

    def _begin_measurement(self, allocator: Allocator, profile: Profile, workload: Workload) -> Measurement | None:
        """Measure the first batch of a kind, and any that is well beyond the one measured, where the bound is loose."""
        self._measurement = None
        if profile.lean_rise and workload.relative_to(profile.lean_rise.workload) < MEASURED_AGAIN_FROM:
            return None
        if self._cache_bytes is None:
            self._spendable = SPENDABLE if allocator.use_expandable_segments() else SPENDABLE_IN_FIXED_SEGMENTS
            allocator.empty_cache()
        self._measurement = Measurement(allocator, profile, workload, self._trainable.gradient_bytes)
        return self._measurement

    def _finish_measurement(self, allocator: Allocator) -> None:
        if self._measurement is None or not self._measurement.has_seen_backward:
            return
        self._measurement.record()
        self._measurement = None
        if self._cache_bytes is None:
            self._cache_bytes = allocator.peak_reserved() - allocator.peak_allocated()
            gc.collect()  # what compiling left behind, which would otherwise stall one of the next steps

    def _keep_room_for_nccl(self, allocator: Allocator) -> None:
        """NCCL cannot take memory from torch's cache. If a plan made that grow too far, empty it and spend less."""
        if self._first_offer.kept_bytes and allocator.free_outside_cache() < self._nccl_bytes // 2:
            allocator.empty_cache()
            self._cache_bytes = (self._cache_bytes or 0) + self._nccl_bytes

    def _log(self, plan: MemoryPlan, layers: int, keeps_all: bool) -> None:
        if not self._has_logged:
            self._has_logged = True
            announce(
                f"Memory: attention's output is kept for {'all' if keeps_all else 'some'} of the {layers} layers, "
                f"{len(plan.not_recomputed)} skip recomputation, and {len(plan.gathered)} keep their weights gathered. "
                "This follows each batch and the free memory. `keep_attention=False` uses the least."
            )


def affordable(costs: Iterable[float], spare: float) -> int:
    """How many of the first costs fit."""
    return sum(total <= spare for total in accumulate(costs))


def _is_recomputing(parts: ModelParts) -> bool:
    return torch.is_grad_enabled() and any(map(is_checkpointed, parts.find(decoder_modules)))
