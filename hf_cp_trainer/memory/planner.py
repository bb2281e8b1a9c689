"""Using free GPU memory to recompute less, planned again for each call of the decoder.

Free memory is spent in this order:

1. The outputs of attention, and of some MLPs, are kept through activation checkpointing.
2. The last layers are not recomputed at all.
3. Their weights stay gathered until backward.

Nothing is spent on an estimate. The first batch of each kind keeps nothing and is measured, and what was measured then
bounds the needs of later batches. A rank that has nothing to spend asks `shortage` whether it must offload.
"""

import gc
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.fsdp import local_part
from hf_cp_trainer.compat.torch import is_checkpointed
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.distributed.mesh import Mesh, is_sharded
from hf_cp_trainer.errors import announce
from hf_cp_trainer.layers.context import Budget, ExpertRows
from hf_cp_trainer.memory import sizes
from hf_cp_trainer.memory.allocator import NCCL_BYTES, SPENDABLE, SPENDABLE_IN_FIXED_SEGMENTS, UNLIMITED, Allocator
from hf_cp_trainer.memory.demand import first_movable_layer
from hf_cp_trainer.memory.measurement import Measurement, Profile, Workload
from hf_cp_trainer.memory.pinned import POOL
from hf_cp_trainer.memory.shortage import LeanCall, OffloadPlanner, Room, Shortage
from hf_cp_trainer.model.parts import ModelParts, decoder_modules

REMEASURE_RATIO = 1.1  # a batch that is this many times as large as the measured one is measured too


@dataclass(frozen=True)
class TrainableStats:
    """The size of the trainable weights.

    Args:
        elements: Their number of values, over all ranks.
        gradient_bytes: The gradients that this rank's device holds from earlier micro-batches.
        new_gradient_bytes: Those that backward adds to them.
    """

    elements: int = 0
    gradient_bytes: int = 0
    new_gradient_bytes: int = 0

    @classmethod
    def of(cls, weights: Sequence[Tensor]) -> "TrainableStats":
        grads = [weight.grad for weight in weights]
        local_grads = [local_part(grad) for grad in grads if grad is not None]
        gradient_bytes = sum(grad.nbytes for grad in local_grads if not grad.is_cpu)
        without_grads = [local_part(weight) for weight in weights if weight.grad is None]
        return cls(sum(weight.numel() for weight in weights), gradient_bytes, sum(x.nbytes for x in without_grads))


class MemoryOffer(NamedTuple):
    """What one rank has room for. All ranks follow the minimum of each field."""

    kept_bytes: int = 0  # for outputs that are kept through checkpointing
    layers_not_recomputed: int = 0
    layers_kept_gathered: int = 0  # until backward; only once no layer is recomputed


@dataclass(frozen=True)
class MemoryPlan:
    """What one call of the decoder keeps, recomputes and offloads. All ranks keep and recompute the same.

    Args:
        kept_bytes: The memory for outputs that are kept through checkpointing.
        keeps_mlps: Those bytes also cover the outputs of `normed_mlps`.
        not_recomputed: The layers that run without a checkpoint.
        expert_load: Under expert parallelism, the `ExpertRows.allowed_load` of those layers on this rank.
        gathered: The layers whose weights stay gathered until backward.
        offloaded: The layers whose inputs go to the host, beyond those that the user offloads. It is this rank's own.
        host_limit: No such input is offloaded if all offloaded tensors would then take more bytes.
        has_small_chunks: The dense MLPs run in smaller chunks. This too is the rank's own choice.
        measurement: What the layers report to, if this call is measured.
    """

    kept_bytes: int = 0
    keeps_mlps: bool = False
    not_recomputed: Sequence[nn.Module] = ()
    expert_load: float | None = None
    gathered: Sequence[nn.Module] = ()
    offloaded: Sequence[nn.Module] = ()
    host_limit: float = UNLIMITED
    has_small_chunks: bool = False
    measurement: Measurement | None = None

    def offloads(self, layer: nn.Module, input_bytes: int) -> bool:
        """Whether that layer's input goes to the host now."""
        return layer in self.offloaded and POOL.lent_bytes + POOL.rounded(input_bytes) <= self.host_limit

    def budget(self) -> Budget:
        """Return what the call's layers may spend."""
        return Budget(self.kept_bytes, self.keeps_mlps, ExpertRows(self.expert_load), self.has_small_chunks)


class MemoryPlanner:
    """Makes a job's memory plans, and remembers its measurements.

    For each call of the decoder, every rank makes an `offer`. The ranks agree on the minimum, and make a `plan` of it.

    Args:
        config: The user's options.
        mesh: The job's ranks.
        dtype: The type of the activations, if it differs from the weights'.

    Attributes:
        is_lean: The user has asked for the least memory, so nothing is spent.
        allocator: `None` unless the device is a CUDA GPU. Memory then counts as unlimited, and only outputs are kept.
        nccl_bytes: The memory to leave free outside torch's cache.
        offloads: Decides for the calls that have nothing to spend.
    """

    def __init__(self, config: ContextParallelConfig, mesh: Mesh, dtype: torch.dtype | None) -> None:
        self.config = config
        self.dtype = dtype
        self.is_lean = config.keep_attention is False
        self.allocator = Allocator(mesh.device) if mesh.device.type == "cuda" else None
        self._mesh = mesh
        self.nccl_bytes = NCCL_BYTES if mesh.world.size > 1 else 0
        self.offloads = OffloadPlanner(config, mesh)

        # What earlier steps have shown
        self._profiles: dict[Hashable, Profile] = {}
        self._spendable = SPENDABLE
        self._cache_bytes: int | None = None  # what the allocator holds beyond the tensors, as in other streams' caches
        self._max_calls = 0  # of the decoder in one step
        self._has_logged = False

        # The current step
        self._trainable = TrainableStats()
        self._num_calls = 0  # of the decoder, with gradients
        self._first_offer = MemoryOffer()
        self._pending_measurement: Measurement | None = None  # it waits for its backward
        self._measurement_of_call: Measurement | None = None  # the last offer began it
        self._shortage = Shortage()  # that of the last offer
        self._lean_call: tuple[LeanCall, Room] | None = None  # the first that had nothing to spend

    @contextmanager
    def step(self, trainable: TrainableStats) -> Iterator[None]:
        """Wrap one micro-batch's forward and backward pass."""
        self._trainable = trainable
        self._num_calls = 0
        self._first_offer = MemoryOffer()
        self._lean_call = None
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self._lean_call:
                error.add_note(self.offloads.remedy(*self._lean_call))
            raise
        finally:
            self._lean_call = None
        self._max_calls = max(self._num_calls, self._max_calls)
        if self.allocator is not None:
            self._finish_measurement(self.allocator)
            self._keep_room_for_nccl(self.allocator)

    @property
    def holds_unsharded_gradients(self) -> bool:
        """Whether gradients may stay unsharded between micro-batches, which saves a reduce-scatter after each."""
        return not self.is_lean and self._trainable.elements <= self.config.thresholds.unsharded_gradient_values

    def offer(self, parts: ModelParts, workload: Workload) -> MemoryOffer:
        """Return what this rank has room for in one call of the decoder. `plan` must follow."""
        if torch.is_grad_enabled():
            self._num_calls += 1
        self._measurement_of_call = None
        self._shortage = Shortage()
        if not _is_recomputing(parts):
            return MemoryOffer()
        if self.allocator is None:
            return MemoryOffer(0 if self.is_lean else UNLIMITED)
        profile = self._profile(parts, workload)
        offer = self._spending_offer(self.allocator, parts, profile, workload)
        demanded = sum(self._output_bytes(parts, workload).values()) if self.config.keep_attention else 0
        if offer.kept_bytes <= demanded:
            self._shortage = self._find_shortage(self.allocator, parts, profile, workload)
        if self._num_calls == 1:
            self._measurement_of_call = self._begin_measurement(self.allocator, profile, workload)
        return offer

    def plan(self, parts: ModelParts, workload: Workload, agreed: MemoryOffer) -> MemoryPlan:
        """Return the plan for that call, from the minimum of the ranks' offers."""
        layers = list(parts.layers.children())
        last_first = layers[::-1]
        outputs = self._output_bytes(parts, workload)
        kept_bytes = agreed.kept_bytes
        if self.config.keep_attention:
            kept_bytes = UNLIMITED
        elif agreed.layers_not_recomputed:  # every rank has counted the outputs of the other layers
            kept_bytes = sum(outputs[layer] for layer in last_first[agreed.layers_not_recomputed :])
        keeps_all = agreed.layers_not_recomputed > 0 or kept_bytes >= sum(outputs.values())
        not_recomputed = last_first[: agreed.layers_not_recomputed]
        num_offloaded = max(self._shortage.offloaded_layers, self._count_displaced_by_gradients(parts, workload))
        plan = MemoryPlan(
            kept_bytes,
            keeps_mlps=keeps_all and self.config.keep_attention is None,
            not_recomputed=not_recomputed,
            expert_load=self._measured_expert_load(parts, workload, not_recomputed),
            gathered=last_first[: agreed.layers_kept_gathered],
            offloaded=layers[first_movable_layer(self._trains_weights(parts)) :][:num_offloaded],
            host_limit=self._shortage.host_limit,
            has_small_chunks=self._shortage.chunk_saving > 0,
            measurement=self._measurement_of_call,
        )
        if self.allocator is not None and agreed.kept_bytes:
            self._log(plan, len(layers), keeps_all)
        return plan

    def _spending_offer(
        self, allocator: Allocator, parts: ModelParts, profile: Profile, workload: Workload
    ) -> MemoryOffer:
        """Return what this call may spend. The step's first call decides for all."""
        if self.is_lean or self._num_calls > max(1, self._max_calls):  # the first offer left no room for this call
            return MemoryOffer()
        if self._num_calls > 1:
            return MemoryOffer(self._first_offer.kept_bytes)
        self._first_offer = self._measured_offer(allocator, parts, profile, workload)
        return self._first_offer

    def _find_shortage(self, allocator: Allocator, parts: ModelParts, profile: Profile, workload: Workload) -> Shortage:
        """Return what a call must offload if it keeps nothing but what the user demands."""
        call = LeanCall(
            parts, workload, self._itemsize(parts), self._residual_itemsize(parts), self._trains_weights(parts)
        )
        reserved = self.nccl_bytes + self._later_calls_bytes(parts, workload)
        room = Room(allocator.free(), allocator.allocated(), reserved)
        self._lean_call = self._lean_call or (call, room)
        return self.offloads.plan(call, profile.early_rise, room)

    def _later_calls_bytes(self, parts: ModelParts, workload: Workload) -> int:
        """Return the room to leave for the step's later calls. They see what is really left, and offload the rest.

        That is for their layers' inputs, and for the gradients of their backward, which runs before this call's.
        """
        later_calls = self._max_calls - self._num_calls
        if later_calls <= 0:
            return 0
        return later_calls * self._all_inputs_bytes(parts, workload) + self._trainable.new_gradient_bytes

    def _profile(self, parts: ModelParts, workload: Workload) -> Profile:
        """Return the measurements of this model, with these trainable weights, on this kind of batch."""
        key = (id(parts.model), self._trainable.elements, workload.kind)
        if key not in self._profiles:
            self._profiles[key] = Profile(parts)
        return self._profiles[key]

    def _measured_offer(
        self, allocator: Allocator, parts: ModelParts, profile: Profile, workload: Workload
    ) -> MemoryOffer:
        """Return how to spend the memory that is free beyond the measured needs of a step that keeps nothing."""
        if profile.lean_rise is None:
            return MemoryOffer()
        itemsize = self._itemsize(parts)
        last_first = list(parts.layers.children())[::-1]
        weights = {layer: itemsize * count for layer, count in parts.find(sizes.layer_parameter_counts).items()}
        saved = dict.fromkeys(last_first, 0.0)  # the bytes that each layer saves for backward if it is not recomputed
        for layer in filter(is_checkpointed, last_first):
            if sample := profile.saved_by(layer):
                # Autocast, some adapters and quantized layers save a copy of the weights, whatever the batch.
                saved[layer] = sample.bound(workload, constant_bytes=weights[layer])
                if sample.expert_load is not None:  # experts that are recomputed after all save their input
                    saved[layer] += itemsize * workload.tokens * parts.width

        free = allocator.free()
        # Attention's buffers depend on its path, on padding and on the documents. One layer's worth is left for that.
        margin = min(max(saved.values()), free / 8)
        tensor_limit = self._spendable * free - margin
        # Beyond this, the allocator would have to empty its cache in every step, which stalls the device.
        cache_limit = free - (self._cache_bytes or 0)
        needed = profile.lean_rise.bound(workload) + self._overload_bytes(parts, workload)
        spare = int(min(tensor_limit, cache_limit) - self.nccl_bytes - needed)
        if self._max_calls > 1:  # the first call cannot know how long the others' sequences are
            return MemoryOffer(max(0, spare) // self._max_calls)

        outputs = self._output_bytes(parts, workload)
        costs = [max(0, saved[layer] - outputs[layer]) for layer in last_first]
        costs += [weights[layer] for layer in last_first if isinstance(layer, FSDPModule)]
        count = _count_affordable(costs, spare - sum(outputs.values()))
        num_not_recomputed = min(count, len(last_first))
        return MemoryOffer(max(0, spare), num_not_recomputed, layers_kept_gathered=count - num_not_recomputed)

    def _overload_bytes(self, parts: ModelParts, workload: Workload) -> int:
        """Return the room for a layer whose experts get many more rows than they did in the measured step."""
        ep = self._mesh.ep
        if ep is None:
            return 0
        tokens = self.config.mlp_chunk_tokens
        if self._mesh.peers.size % ep.group.size == 0:  # no rank of the EP group has another, longer batch
            tokens = min(tokens, workload.tokens)
        return self._itemsize(parts) * tokens * parts.find(sizes.overload_width)

    def _measured_expert_load(self, parts: ModelParts, workload: Workload, layers: list[nn.Module]) -> float | None:
        """Return the experts' mean load in the measurements of these layers. The offer has left room for that."""
        samples = (self._profile(parts, workload).saved_by(layer) for layer in layers)
        loads = [sample.expert_load for sample in samples if sample and sample.expert_load is not None]
        return fmean(loads) if loads else None

    def _output_bytes(self, parts: ModelParts, workload: Workload) -> dict[nn.Module, int]:
        """Return, for each layer, the size of the outputs that may be kept through its checkpoint."""
        bytes_per_feature = self._itemsize(parts) * workload.tokens
        attention = parts.find(sizes.attention_widths)
        mlps = parts.find(sizes.mlp_widths)
        return {layer: bytes_per_feature * (attention[layer] + mlps[layer]) for layer in attention}

    def _itemsize(self, parts: ModelParts) -> int:
        """Return the bytes in one value of an activation."""
        return (self.dtype or next(parts.layers.parameters()).dtype).itemsize

    def _residual_itemsize(self, parts: ModelParts) -> int:
        """Return the bytes in one value of a layer's input. Without FSDP2's casts, it has the embedding's type."""
        embedding = getattr(parts.embedding, "weight", None)
        if embedding is None or is_sharded(parts.model):
            return self._itemsize(parts)
        return max(self._itemsize(parts), int(embedding.element_size()))

    def _trains_weights(self, parts: ModelParts) -> bool:
        """Whether most of the layers' weights are trainable, and not only adapters."""
        return 2 * self._trainable.elements > sum(parts.find(sizes.layer_parameter_counts).values())

    def _all_inputs_bytes(self, parts: ModelParts, workload: Workload) -> int:
        """Return the size of all layers' inputs."""
        return self._residual_itemsize(parts) * workload.tokens * parts.find(sizes.checkpoint_width)

    def _count_displaced_by_gradients(self, parts: ModelParts, workload: Workload) -> int:
        """Return how many layers' inputs make room for earlier micro-batches' gradients, in the lean plan."""
        if not self.is_lean or self.allocator is None:
            return 0
        input_bytes = self._all_inputs_bytes(parts, workload) // len(parts.find(sizes.layer_parameter_counts))
        count = self._trainable.gradient_bytes // max(1, input_bytes)
        return count if count and _is_recomputing(parts) else 0

    def _begin_measurement(self, allocator: Allocator, profile: Profile, workload: Workload) -> Measurement | None:
        """Begin to measure the first batch of a kind, and any so much larger that the bound would be loose.

        The lean plan is measured only if memory is tight.
        """
        self._pending_measurement = None
        needed = [] if self.is_lean else [profile.lean_rise]
        if self._shortage.is_tight and self._max_calls <= 1:
            needed.append(profile.early_rise)
        if all(sample and workload.relative_to(sample.workload) < REMEASURE_RATIO for sample in needed):
            return None
        if self._cache_bytes is None:  # this is the job's first measurement
            self._spendable = SPENDABLE if allocator.use_expandable_segments() else SPENDABLE_IN_FIXED_SEGMENTS
            allocator.empty_cache()
        self._pending_measurement = Measurement(allocator, profile, workload, self._trainable.gradient_bytes)
        self._pending_measurement.count_relief(int(self._shortage.chunk_saving))
        return self._pending_measurement

    def _finish_measurement(self, allocator: Allocator) -> None:
        """Record the pending measurement, if its backward has run."""
        if self._pending_measurement is None or not self._pending_measurement.has_seen_backward:
            return
        self._pending_measurement.record(is_only_call=self._num_calls == 1)
        self._pending_measurement = None
        if self._cache_bytes is None:
            self._cache_bytes = allocator.peak_reserved() - allocator.peak_allocated()
            gc.collect()  # what compiling left behind, which would otherwise stall one of the next steps

    def _keep_room_for_nccl(self, allocator: Allocator) -> None:
        """Empty torch's cache and spend less from now on, if a plan has left NCCL too little memory outside it."""
        if self._first_offer.kept_bytes and allocator.free_outside_cache() < self.nccl_bytes // 2:
            allocator.empty_cache()
            self._cache_bytes = (self._cache_bytes or 0) + self.nccl_bytes

    def _log(self, plan: MemoryPlan, num_layers: int, keeps_all: bool) -> None:
        """Describe the job's first plan that spends anything."""
        if self._has_logged:
            return
        self._has_logged = True
        announce(
            f"Memory: attention's output is kept for {'all' if keeps_all else 'some'} of the {num_layers} layers, "
            f"{len(plan.not_recomputed)} skip recomputation, and {len(plan.gathered)} keep their weights gathered. "
            "This follows each batch and the free memory. `keep_attention=False` uses the least."
        )


def _count_affordable(costs: Iterable[float], budget: float) -> int:
    """Return how many of the first costs fit the budget together. None of them is negative."""
    return bisect_right(list(accumulate(costs)), budget)


def _is_recomputing(parts: ModelParts) -> bool:
    """Whether this call has gradients, and activation checkpointing in its decoder."""
    return torch.is_grad_enabled() and any(map(is_checkpointed, parts.find(decoder_modules)))
