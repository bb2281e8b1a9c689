import torch
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.memory import planner
from hf_cp_trainer.model.parts import ModelParts

GIB = 2**30


class Device:
    """Stands in for the allocator's counters."""

    def __init__(self, monkeypatch, free, reserved=5 * GIB):
        self.free, self.allocated = free, 0
        monkeypatch.setattr(planner, "free_bytes", lambda _: self.free)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: self.allocated)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 5 * GIB)
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: reserved)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
        model = FAMILIES["llama"].build(num_hidden_layers=6).train()
        model.activation_checkpointing_enable()
        self.parts = ModelParts.of(model)
        self.planner = planner.MemoryPlanner(ContextParallelConfig(), 2, torch.device("cuda"), None)

    def step(self, tokens, calls=1, runs=2):
        """Return how many layers skip recomputation. Each takes 1 GiB, and the step 5."""
        with self.planner.step(planner.Learning()):
            plans = [self.planner.plan(self.parts, tokens, lambda offers: offers) for _ in range(calls)]
            for layer in self.parts.layers if plans[0].measurement else ():
                run = plans[0].measurement.watching(layer, lambda: setattr(self, "allocated", GIB), 0)
                for _ in range(runs):
                    run()
                    self.allocated = 0
        return len(plans[0].not_recomputed)


def test_it_spends_only_what_a_step_of_that_length_has_shown_to_be_free(monkeypatch):
    device = Device(monkeypatch, free=10 * GIB)
    assert [device.step(tokens) for tokens in (800, 800, 1000, 4000, 4000, 730)] == [0, 4, 2, 0, 4, 4]
    device.free = 7 * GIB
    assert device.step(800) == 1


def test_it_leaves_room_for_what_the_allocator_holds_beyond_the_tensors(monkeypatch):
    device = Device(monkeypatch, free=10 * GIB, reserved=7 * GIB)
    assert [device.step(800) for _ in range(2)] == [0, 2]


def test_two_calls_or_two_backward_passes_in_a_step_keep_their_recomputation(monkeypatch):
    for way in ({"calls": 2}, {"runs": 3}):
        device = Device(monkeypatch, free=80 * GIB)
        assert [device.step(800, **way) for _ in range(2)] == [0, 0]
