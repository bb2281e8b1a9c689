"""Measuring a step's memory, and bounding that of another batch by it."""

import traceback
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.layers.context import Budget
from hf_cp_trainer.layers.recurrent import scan_functions
from hf_cp_trainer.memory.allocator import Allocator
from hf_cp_trainer.memory.estimate import UNLIMITED
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.batch import MEDIA_STATES
from hf_cp_trainer.plan.shard_plan import ShardPlan

SCAN_CHUNK = 256  # a scan that runs on each document alone pads it by up to this many tokens


@dataclass(frozen=True)
class Workload:
    """What the memory of one call of the decoder depends on.

    Batches of one `kind` run the same code. Among them, memory grows no faster than the fastest of the sizes does.
    """

    kind: Hashable
    tokens: int  # on this rank, in all sequences, with their padding
    scanned_tokens: int  # the same, with what scans add for each document
    media_states: int  # the values that cross-attention reads

    @classmethod
    def of(
        cls,
        parts: ModelParts,
        config: ContextParallelConfig,
        plan: ShardPlan,
        inputs: Mapping[str, Any],
        has_media: bool,
    ) -> "Workload":
        """`inputs` are the decoder's."""
        tokens = plan.layout.num_local_tokens
        scanned_tokens = tokens
        if parts.find(scan_functions):
            scanned_tokens += (len(plan.segments.cu_seqlens) - 1) * SCAN_CHUNK // plan.cp.size
        states = inputs.get(MEDIA_STATES)
        is_fused = tokens > config.thresholds.fused_tokens
        is_chunked = tokens > config.mlp_chunk_tokens
        return cls((is_fused, is_chunked, has_media), tokens, scanned_tokens, 0 if states is None else states.numel())

    def relative_to(self, other: "Workload") -> float:
        return max(
            self.tokens / other.tokens,
            self.scanned_tokens / other.scanned_tokens,
            self.media_states / max(1, other.media_states),
        )


@dataclass(frozen=True)
class Sample:
    """Bytes that were measured for one workload."""

    workload: Workload
    nbytes: int

    def bound(self, workload: Workload, constant: int = UNLIMITED) -> float:
        """Return the most that another workload takes. Up to `constant` of the bytes may not shrink with the batch."""
        ratio = workload.relative_to(self.workload)
        constant = min(constant, self.nbytes)
        return max(ratio * self.nbytes, constant + min(ratio, 1) * (self.nbytes - constant))


class Profile:
    """What is known of one model on one kind of batch."""

    def __init__(self, parts: ModelParts) -> None:
        self.lean_rise: Sample | None = None  # from the decoder's start to the step's peak, if nothing is kept
        self._kinds = {layer: _layer_kind(number, layer) for number, layer in enumerate(parts.layers.children())}
        self._saved: dict[Hashable, Sample] = {}

    def saved_by(self, layer: nn.Module) -> Sample | None:
        """Return what the layer adds if it is not recomputed."""
        return self._saved.get(self._kinds.get(layer))

    def note_saved(self, samples: Mapping[nn.Module, Sample]) -> None:
        """The layers that were recomputed stand for all of their kind. Each kind gets the most that was seen."""
        for layer in sorted(samples.keys() & self._kinds.keys(), key=lambda layer: samples[layer].nbytes):
            self._saved[self._kinds[layer]] = samples[layer]


def _layer_kind(number: int, layer: nn.Module) -> Hashable:
    """The first layer is a kind of its own, because its input may need no gradient."""
    return number == 0, tuple((name, x.shape, x.requires_grad) for name, x in layer.named_parameters())


class Measurement:
    """Watches one step, from a call of the decoder to the end of backward. It costs the step no time."""

    def __init__(self, allocator: Allocator, profile: Profile, workload: Workload, held_gradients: int) -> None:
        self.allocator = allocator
        self.profile = profile
        self.workload = workload
        self.has_seen_backward = False
        self._start = allocator.allocated() - held_gradients  # those of earlier micro-batches count as this step's
        self._spent = 0  # on kept outputs, and on layers that are not recomputed
        self._saved: dict[nn.Module, int] = {}
        allocator.reset_peaks()

    def recomputed(self, layer: nn.Module, function: Callable, budget: Budget, offloaded: int) -> Callable:
        """Return `function` for a checkpoint. What its second run allocates is what the first did not keep."""
        runs = 0
        kept = 0

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal runs, kept
            runs += 1
            allocated = self.allocator.allocated()
            left = budget.left
            try:
                return function(*args, **kwargs)
            except Exception as stop:  # a recomputation ends early by raising, and those frames still name temporaries
                if runs == 2:
                    traceback.clear_frames(stop.__traceback__)
                raise
            finally:
                if runs == 1:
                    kept = left - budget.left
                    self._spent += kept
                elif runs == 2:
                    added = self.allocator.allocated() - allocated + kept + offloaded
                    self._saved[layer] = self._saved.get(layer, 0) + added
                    self.has_seen_backward = True
                else:  # a second backward needs the recomputation: Liger's kernels overwrite what they saved
                    self._saved[layer] = UNLIMITED

        return run

    def not_recomputed(self, function: Callable) -> Callable:
        """Return `function`, counting what it keeps beyond the hidden states that a checkpoint would."""

        def run(*args: Any, **kwargs: Any) -> Any:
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

    def record(self) -> None:
        """Write the results into the profile, after backward."""
        self.profile.lean_rise = Sample(self.workload, self.allocator.peak_allocated() - self._start - self._spent)
        self.profile.note_saved({layer: Sample(self.workload, max(0, n)) for layer, n in self._saved.items()})
