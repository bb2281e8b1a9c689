"""Measuring the memory of one step, and bounding the memory of other batches by that."""

import traceback
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.layers.context import Budget
from hf_cp_trainer.layers.patch import Function
from hf_cp_trainer.layers.recurrent import scan_functions, scans_take_state
from hf_cp_trainer.layers.recurrent.tree import count_scanned_tokens
from hf_cp_trainer.memory.allocator import UNLIMITED, Allocator
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.batch import MEDIA_STATES
from hf_cp_trainer.plan.shard_plan import ShardPlan

SCAN_PADDING = 256  # a scan that runs on each document alone pads it by up to this many tokens


class BatchKind(NamedTuple):
    """What decides which code a batch runs."""

    is_fused: bool
    is_chunked: bool  # in the MLPs
    has_media: bool
    is_tree: bool


@dataclass(frozen=True)
class Workload:
    """What the memory of one call of the decoder depends on.

    Among batches of one kind, memory grows no faster than the fastest-growing of the three sizes.

    Args:
        kind: Which code the batch runs.
        tokens: This rank's tokens in all sequences, with their padding.
        scanned_tokens: Those, and the padding that scans add for each document.
        media_states: The number of values that cross-attention reads.
    """

    kind: BatchKind
    tokens: int
    scanned_tokens: int
    media_states: int

    @classmethod
    def of(
        cls,
        parts: ModelParts,
        config: ContextParallelConfig,
        plan: ShardPlan,
        inputs: Mapping[str, Any],
        has_media: bool,
    ) -> "Workload":
        """Return the workload of a call in which the decoder gets `inputs`."""
        tokens = plan.layout.num_local_tokens
        scanned_tokens = tokens
        if parts.find(scan_functions):
            if plan.tree is not None:
                scanned_tokens = count_scanned_tokens(plan, parts.find(scans_take_state)) // plan.cp.size
            num_documents = len(plan.segments.cu_seqlens) - 1
            scanned_tokens += num_documents * SCAN_PADDING // plan.cp.size
        states = inputs.get(MEDIA_STATES)
        kind = BatchKind(
            is_fused=tokens > config.thresholds.fused_tokens,
            is_chunked=tokens > config.mlp_chunk_tokens,
            has_media=has_media,
            is_tree=plan.tree is not None,
        )
        return cls(kind, tokens, scanned_tokens, 0 if states is None else states.numel())

    def relative_to(self, other: "Workload") -> float:
        """Return the largest ratio between one of its sizes and the other's."""
        return max(
            self.tokens / other.tokens,
            self.scanned_tokens / other.scanned_tokens,
            self.media_states / max(1, other.media_states),
        )


@dataclass(frozen=True)
class Sample:
    """Bytes that were measured for one workload.

    Args:
        workload: That one.
        nbytes: The bytes.
        expert_load: In a layer with expert parallelism, the rows that those bytes hold for each row that was sent.
    """

    workload: Workload
    nbytes: int
    expert_load: float | None = None

    def bound(self, workload: Workload, constant_bytes: int = UNLIMITED) -> float:
        """Return an upper bound on the bytes for another workload.

        Args:
            workload: One of the same kind.
            constant_bytes: The most of the measured bytes that may not shrink with the batch. By default that is all.
        """
        ratio = workload.relative_to(self.workload)
        constant_bytes = min(constant_bytes, self.nbytes)
        if_larger = ratio * self.nbytes
        if_smaller = constant_bytes + min(ratio, 1) * (self.nbytes - constant_bytes)
        return max(if_larger, if_smaller)


class Profile:
    """What has been measured of one model on one kind of batch.

    Attributes:
        lean_rise: How far memory rises from the decoder's start to the step's peak, if nothing is kept.
        early_rise: The same until backward has passed a quarter of the layers, if no input is offloaded either. That
            is the peak which offloading can lower. A later one is that of the gradients.
        layer_after_early_rise: The layer whose recomputation ends that time, unless the model has too few.
    """

    def __init__(self, parts: ModelParts) -> None:
        layers = list(parts.layers.children())
        self.lean_rise: Sample | None = None
        self.early_rise: Sample | None = None
        self.layer_after_early_rise = layers[len(layers) * 3 // 4 - 1] if len(layers) > 1 else None
        self._kinds = {layer: _layer_kind(number, layer) for number, layer in enumerate(layers)}
        self._saved: dict[Hashable, Sample] = {}

    def saved_by(self, layer: nn.Module) -> Sample | None:
        """Return the bytes that the layer saves for backward if it is not recomputed, beyond its input."""
        return self._saved.get(self._kinds.get(layer))

    def record_saved(self, samples: Mapping[nn.Module, Sample]) -> None:
        """Record what some layers save. Each stands for all layers of its kind, and the largest sample counts."""
        for layer in sorted(samples.keys() & self._kinds.keys(), key=lambda layer: samples[layer].nbytes):
            self._saved[self._kinds[layer]] = samples[layer]


def _layer_kind(number: int, layer: nn.Module) -> Hashable:
    """Return a key that is equal for layers with parameters of the same names and shapes, trainable alike.

    The first layer is a kind of its own, because its input may need no gradient.
    """
    return number == 0, tuple((name, x.shape, x.requires_grad) for name, x in layer.named_parameters())


class Measurement:
    """Measures one step, from a call of the decoder to the end of backward. It costs the step no time.

    Args:
        allocator: The device's counters.
        profile: Gets the results.
        workload: The call's.
        held_gradients: The bytes of earlier micro-batches' gradients. They count as a part of this step's rise.
    """

    def __init__(self, allocator: Allocator, profile: Profile, workload: Workload, held_gradients: int) -> None:
        self.allocator = allocator
        self.profile = profile
        self.workload = workload
        self.has_seen_backward = False
        self._held_gradients = held_gradients
        self._start = allocator.allocated()
        self._early_peak: int | None = None
        self._offloaded_by_user = 0
        self._relief = 0
        self._recomputes_all = True
        self._spent = 0  # on kept outputs, and on layers that are not recomputed
        self._saved: dict[nn.Module, int] = {}
        self._expert_loads: dict[nn.Module, float] = {}
        allocator.reset_peaks()

    def count_relief(self, nbytes: int) -> None:
        """Note what the plan saves by offloading an input, or by small chunks. Another call's plan may not do that."""
        self._relief += nbytes

    def recomputed(self, layer: nn.Module, function: Function, budget: Budget, offloaded: int) -> Function:
        """Wrap a checkpointed layer, to measure what it saves for backward. Its recomputation allocates just that.

        Args:
            layer: The layer.
            function: What the checkpoint calls.
            budget: What the first run spends on kept outputs, which the recomputation need not allocate.
            offloaded: The bytes of its input that the user has asked to keep on the host, if it is recomputed.
        """
        runs = 0
        kept = 0
        self._offloaded_by_user += offloaded

        def run(*args: Any, **kwargs: Any) -> object:
            nonlocal runs, kept
            runs += 1
            if runs == 2 and layer is self.profile.layer_after_early_rise and self._early_peak is None:
                self._early_peak = self.allocator.peak_allocated()
            allocated = self.allocator.allocated()
            budget_before = budget.left
            budget.expert_rows.last_load = None
            try:
                return function(*args, **kwargs)
            except Exception as stop:  # a recomputation stops early by raising, and those frames still hold temporaries
                if runs == 2:
                    traceback.clear_frames(stop.__traceback__)
                raise
            finally:
                if runs == 1:
                    kept = budget_before - budget.left
                    self._spent += kept
                    if budget.expert_rows.last_load is not None:
                        self._expert_loads[layer] = budget.expert_rows.last_load
                elif runs == 2:
                    added = self.allocator.allocated() - allocated + kept + offloaded
                    self._saved[layer] = self._saved.get(layer, 0) + added
                    self.has_seen_backward = True
                else:  # a second backward needs the recomputation: Liger's kernels overwrite what they saved
                    self._saved[layer] = UNLIMITED

        return run

    def not_recomputed(self, function: Function) -> Function:
        """Wrap a layer that runs without a checkpoint, to count what it saves beyond its input hidden states."""
        self._recomputes_all = False

        def run(*args: Any, **kwargs: Any) -> object:
            allocated = self.allocator.allocated()
            output = function(*args, **kwargs)
            hidden = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.requires_grad]
            self._spent += self.allocator.allocated() - allocated - sum(x.nbytes for x in hidden)
            if hidden:
                hidden[0].register_hook(self._note_backward)
            return output

        return run

    def _note_backward(self, _: Tensor) -> None:
        self.has_seen_backward = True

    def record(self, is_only_call: bool) -> None:
        """Write the results into the profile, after backward. `is_only_call` says that the step had no other."""
        peak = self.allocator.peak_allocated()
        rise = peak - self._start - self._spent
        early_rise = (self._early_peak or peak) - self._start - self._spent + self._relief
        self.profile.lean_rise = Sample(self.workload, max(rise, early_rise) + self._held_gradients)
        if self._recomputes_all and is_only_call:  # otherwise the peak does not show what one call needs
            self.profile.early_rise = Sample(self.workload, early_rise + self._offloaded_by_user)
        samples = {
            layer: Sample(self.workload, max(0, nbytes), self._expert_loads.get(layer))
            for layer, nbytes in self._saved.items()
        }
        self.profile.record_saved(samples)
