"""The planner on real ranks and real layers, with memory that is counted tensor by tensor."""

import random

import pytest
from allocator import CountingAllocator
from harness import assert_same_tensors, gradients, make_trainer, on, on_ranks, repeat, text, with_lora
from scenarios import random_batch
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.memory import planner

LAYERS = 6


def train(model, batches, capacity, dp=1, kind=ContextParallelTrainer, **options):
    """Return the peak, how many layers each call did not recompute, and the last gradients."""
    planner.NCCL_BYTES = 0
    args = {"activation_checkpointing": True, "gradient_accumulation_steps": 1, "max_steps": len(batches) // dp}
    found, plans, allocator = {}, [], CountingAllocator(capacity)

    def keep_last(state, _, model):
        if state.global_step == state.max_steps - 1:
            found.update(gradients(model))

    trainer = make_trainer(model, batches, dp, kind, options, args, callbacks=[on(pre_optimizer_step=keep_last)])
    memory = trainer.accelerator.engine.memory
    plan = memory.plan
    memory.allocator, memory.plan = allocator, lambda *args: plans.append(plan(*args)) or plans[-1]
    with allocator:
        trainer.train()
    return allocator.highest, [len(x.not_recomputed) for x in plans], found


def llama():
    return FAMILIES["llama"].build(num_hidden_layers=LAYERS)


MODELS = {"llama": llama, "lora": lambda: with_lora(llama())} | {
    name: FAMILIES[name].build for name in ("gemma3", "qwen3_moe", "nemotron_h", "qwen3_5")
}


@pytest.mark.parametrize(
    ("name", "cp", "dp", "seed"),
    [
        ("llama", 2, 1, 0),
        *(repeat(name, 2, 1, seed) for name in MODELS for seed in (1, 2)),
        repeat("llama", 3, 1, 3),
        repeat("lora", 2, 2, 4),
    ],
)
@on_ranks()
def test_a_job_that_fits_in_the_lean_mode_fits_by_default(name, cp, dp, seed):
    draw = random.Random(seed)
    batches = [random_batch(draw, 1200) for _ in range(8 * dp)]
    lean_peak, _, want = train(MODELS[name](), batches, 2**60, dp, keep_attention=False)
    capacity = int(lean_peak * draw.uniform(1.5, 3))
    peak, skipped, got = train(MODELS[name](), batches, capacity, dp)
    assert peak <= capacity and skipped[0] == 0 and any(skipped), (peak / capacity, skipped)
    assert_same_tensors(got, want)


@on_ranks(1)
def test_a_new_length_needs_no_step_of_its_own():
    _, skipped, _ = train(llama(), [text(length) for length in (100, 400, 30, 900)], 2**32)
    assert skipped == [0, LAYERS, LAYERS, LAYERS]


@on_ranks(1)
def test_a_tiny_first_batch_does_not_hold_back_the_later_ones():
    batches = [text(600)] * 2
    capacity = int(2.5 * train(llama(), batches, 2**60, keep_attention=False)[0])
    wanted = train(llama(), batches, capacity)[1][-1]
    skipped = train(llama(), [text(4), *batches], capacity)[1]
    assert 0 < skipped[-1] == wanted < LAYERS, (skipped, wanted)


class TwoCalls(ContextParallelTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + super().compute_loss(*args, **kwargs)


class TwoBackwardPasses(ContextParallelTrainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.accelerator.backward(loss, retain_graph=True)
        return loss


@pytest.mark.parametrize("kind", [TwoCalls, TwoBackwardPasses])
@on_ranks(1)
def test_two_calls_or_two_backward_passes_in_a_step_keep_their_recomputation(kind):
    assert not any(train(llama(), [text(61)] * 2, 2**32, kind=kind)[1])
