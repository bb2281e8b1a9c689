"""Spending free memory on time, anew in each call of the decoder.

In this order: outputs of attention and of some MLPs are kept, the last layers skip recomputation, and weights stay
gathered until backward. `estimate` decides on the outputs. The others wait for a measured step of about that length.
"""

import gc
import math
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.fsdp import local_part
from hf_cp_trainer.compat.torch import is_checkpointed
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.errors import announce
from hf_cp_trainer.memory.estimate import CLAIMABLE, SPENDABLE, UNLIMITED, USABLE, Footprint, layer_sizes
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tensors import free_bytes

MOST_WHOLE_GRADIENTS = 2**29  # elements that may wait, unsharded, for the end of an accumulation
Meet = Callable[[Sequence[int]], Sequence[int]]  # gives the least of the ranks' offers


@dataclass(frozen=True)
class Learning:
    """The weights that a step trains."""

    elements: int = 0
    gradient_bytes: int = 0  # that this rank's device holds from earlier micro-batches
    reserved_bytes: int = 0  # that gradients and Adam's two moments will add

    @classmethod
    def of(cls, weights: Sequence[Tensor], has_moments: bool) -> "Learning":
        grads = [local_part(grad) for x in weights if (grad := x.grad) is not None]
        held = sum(grad.nbytes for grad in grads if not grad.is_cpu)
        own = sum(local_part(x).nbytes for x in weights)
        return cls(sum(x.numel() for x in weights), held, own * (1 if has_moments else 3) - held)


@dataclass
class Measurement:
    """What one step took, in bytes, with every layer recomputed."""

    tokens: int
    device: torch.device
    start: int  # allocated as the decoder began, without gradients of earlier micro-batches
    rise: int | None = None  # from there to the step's peak
    claimed: int = 0  # from there to the most that the allocator reserved
    layers: Counter[nn.Module] = field(default_factory=Counter)  # what each would add if it were not recomputed

    def watching(self, layer: nn.Module, function: Callable[..., Any], offloaded: int) -> Callable[..., Any]:
        """Return `function` for a checkpoint. What its second run allocates is what the first did not keep."""
        runs = 0

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal runs
            runs, before = runs + 1, torch.cuda.memory_allocated(self.device)
            try:
                return function(*args, **kwargs)
            except Exception as stop:  # a recomputation ends early by raising, and those frames still name temporaries
                if runs == 2:
                    traceback.clear_frames(stop.__traceback__)
                raise
            finally:
                if runs == 2:
                    self.layers[layer] += torch.cuda.memory_allocated(self.device) - before + offloaded
                elif runs > 2:  # a second backward needs the recomputation: Liger's kernels overwrite what they saved
                    self.layers[layer] = UNLIMITED

        return run


@dataclass(frozen=True)
class MemoryPlan:
    """The choices for one call of the decoder. All ranks make the same."""

    kept_bytes: int = 0  # for outputs that outlive checkpointing
    keeps_mlps: bool = False  # those bytes also cover `Footprint.mlps`
    not_recomputed: Sequence[nn.Module] = ()
    gathered: Sequence[nn.Module] = ()  # until backward
    offloaded: Sequence[nn.Module] = ()  # beyond those that the user offloads
    measurement: Measurement | None = None  # to be filled in


class MemoryPlanner:
    """Makes a job's plans, and remembers its measurements."""

    def __init__(self, config: ContextParallelConfig, cp: int, device: torch.device, dtype: torch.dtype | None) -> None:
        self.config, self.cp, self.device, self.dtype = config, cp, device, dtype
        self.is_lean = config.keep_attention is False
        self._measured: dict[Hashable, Measurement] = {}
        self._calls, self._most_calls = 0, 0  # with gradients, in this step and in any
        self._learning, self._has_logged = Learning(), False

    @contextmanager
    def step(self, learning: Learning) -> Iterator[None]:
        self._learning, self._calls = learning, 0
        yield
        self._most_calls = max(self._calls, self._most_calls)
        for measurement in self._measured.values():
            if measurement.rise is None and measurement.layers:
                measurement.rise = torch.cuda.max_memory_allocated(self.device) - measurement.start
                measurement.claimed = torch.cuda.max_memory_reserved(self.device) - measurement.start
                gc.collect()  # what compiling left behind, which would otherwise stall one of the next steps

    @property
    def holds_whole_gradients(self) -> bool:
        """Whether an accumulation may save itself the reduction after each micro-batch."""
        return not self.is_lean and self._learning.elements <= MOST_WHOLE_GRADIENTS

    def plan(self, parts: ModelParts, tokens: int, meet: Meet) -> MemoryPlan:
        """For `tokens` on this rank."""
        layers = list(parts.layers.children())
        dtype = self.dtype or next(parts.layers.parameters()).dtype
        need = Footprint.of(parts, tokens, self.cp, self.config, size=dtype.itemsize)
        attention = max(0, self._for_attention(need) - self._learning.reserved_bytes)
        is_recomputing = torch.is_grad_enabled() and any(map(is_checkpointed, layers))
        self._calls += torch.is_grad_enabled()
        measurement, extras, with_mlps = None, 0, need.attention + need.mlps
        if is_recomputing and self.device.type == "cuda" and not self.is_lean and attention >= need.attention:
            measurement, extras = self._from_measurement(parts, tokens, layers, attention >= with_mlps)
        attention, extras = meet([attention, extras])
        last_first = layers[::-1]
        return self._logged(
            MemoryPlan(
                attention,
                keeps_mlps=self.config.keep_attention is None and attention >= with_mlps,
                not_recomputed=last_first[:extras],
                gathered=last_first[: max(0, extras - len(layers))],
                offloaded=layers[: self._to_offload(need.checkpoints // len(layers))] if is_recomputing else (),
                measurement=measurement,
            ),
            len(layers),
            attention >= need.attention,
        )

    def _for_attention(self, need: Footprint) -> int:
        if self.config.keep_attention is not None or self.device.type != "cuda":
            return 0 if self.is_lean else UNLIMITED
        needed = need.checkpoints + need.choices + need.layer + need.head + need.loss
        return int(USABLE * free_bytes(self.device)) - needed

    def _from_measurement(
        self, parts: ModelParts, tokens: int, layers: list[nn.Module], keeps_mlps: bool
    ) -> tuple[Measurement | None, int]:
        """Begin a measurement, or count what fits: first layers that are not recomputed, then gathered ones."""
        if max(self._calls, self._most_calls) > 1:  # the first call cannot know how long the second's rows are
            return None, 0
        key = (
            id(parts.model),
            self._learning.elements,
            math.ceil(2 * math.log2(tokens)),
            tokens > self.config.mlp_chunk_tokens,
            keeps_mlps,
        )
        if (known := self._measured.get(key)) is None or known.rise is None:
            self._measured = {key: x for key, x in self._measured.items() if x.rise is not None}
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
            start = torch.cuda.memory_allocated(self.device) - self._learning.gradient_bytes
            return self._measured.setdefault(key, Measurement(tokens, self.device, start)), 0
        scale, size = max(1, tokens / known.tokens), (self.dtype or torch.float32).itemsize
        costs = [scale * known.layers[layer] for layer in layers[::-1]]
        costs += [size * parts.find(layer_sizes)[layer] for layer in layers[::-1] if isinstance(layer, FSDPModule)]
        # Beyond what it can claim, the allocator would have to empty its cache in every step, which stalls the device.
        free = free_bytes(self.device)
        spare = min(SPENDABLE * free - scale * known.rise, CLAIMABLE * free - scale * known.claimed)
        return None, affordable(costs, spare)

    def _to_offload(self, each: int) -> int:
        """In the lean mode, the layers' inputs make room for the gradients of earlier micro-batches."""
        return self._learning.gradient_bytes // max(1, each) if self.is_lean and self.device.type == "cuda" else 0

    def _logged(self, plan: MemoryPlan, layers: int, keeps_all: bool) -> MemoryPlan:
        if not self._has_logged and (plan.not_recomputed or not (keeps_all or self.is_lean)):
            self._has_logged = True
            announce(
                f"Memory: attention's output is kept for {'all' if keeps_all else 'some'} of the {layers} layers, "
                f"{len(plan.not_recomputed)} skip recomputation, and {len(plan.gathered)} keep their weights gathered. "
                "This follows each step's length and the free memory. `keep_attention=False` uses the least."
            )
        return plan


def affordable(costs: Iterable[float], spare: float) -> int:
    """How many of the first costs fit."""
    return sum(total <= spare for total in accumulate(max(0, cost) for cost in costs))
