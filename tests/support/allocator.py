"""A CPU device with a capacity, for the memory planner: it counts the bytes of the tensors that are alive."""

import time
import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from harness import gradients, make_trainer, on, world_size
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_cp_trainer import ContextParallelTrainer

PLAIN = (torch.Tensor, torch.nn.Parameter)


class CountingAllocator(TorchDispatchMode):
    """It has the methods of `Allocator`. `highest` is the peak that no reset touches."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.now, self.peak, self.highest = capacity, 0, 0, 0
        self.known = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if type(x) in PLAIN]
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and (storage := x.untyped_storage()) not in self.known and storage not in given:
                self.known.add(storage)
                if x.is_meta:
                    continue
                if self.now + storage.nbytes() > self.peak and world_size() > 1:
                    time.sleep(0.005)  # gloo's thread needs the GIL to free the tensors of a finished exchange
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.now += nbytes
        self.peak, self.highest = max(self.peak, self.now), max(self.highest, self.now)

    def free(self):
        return self.capacity - self.now

    free_outside_cache = free

    def allocated(self):
        return self.now

    def peak_allocated(self):
        return self.peak

    peak_reserved = peak_allocated

    def reset_peaks(self):
        self.peak = self.now

    def empty_cache(self):
        pass

    def use_expandable_segments(self):
        return True


@contextmanager
def count_memory(planner, capacity):
    """Give the planner a device of `capacity` bytes. Yield a list that gets each of its plans."""
    make_plan = planner.plan
    plans = []

    def recording(*args):
        plans.append(make_plan(*args))
        return plans[-1]

    planner.plan = recording
    planner.allocator = CountingAllocator(capacity)
    planner.nccl_bytes = 0
    with planner.allocator:
        yield plans


class Outcome(NamedTuple):
    peaks: list[int]  # of each step
    not_recomputed: list[int]  # the number of such layers in each call
    offloaded: list[int]
    gradients: dict  # of the last step

    @property
    def peak(self):
        return max(self.peaks)


def train(model, batches, capacity, dp=1, args=None, kind=ContextParallelTrainer, **options):
    """Train for one step on each batch, on a device of `capacity` bytes."""
    defaults = {"activation_checkpointing": True, "gradient_accumulation_steps": 1, "max_steps": len(batches) // dp}
    last_gradients, peaks = {}, []

    def keep_last(state, _, model):
        if state.global_step == state.max_steps - 1:
            last_gradients.update(gradients(model))

    def note_peak(*_):
        peaks.append(planner.allocator.highest)
        planner.allocator.highest = planner.allocator.now

    callbacks = [on(pre_optimizer_step=keep_last, step_end=note_peak)]
    trainer = make_trainer(model, batches, dp, kind, options, defaults | (args or {}), callbacks=callbacks)
    planner = trainer.accelerator.engine.memory
    with count_memory(planner, capacity) as plans:
        trainer.train()
    not_recomputed = [len(plan.not_recomputed) for plan in plans]
    return Outcome(peaks, not_recomputed, [len(plan.offloaded) for plan in plans], last_gradients)
