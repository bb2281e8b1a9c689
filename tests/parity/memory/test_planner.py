"""The planner on real ranks and real layers, with memory that is counted tensor by tensor."""

import random

import pytest
import torch
from accelerate.utils import gather_object
from allocator import train
from harness import assert_same_tensors, on_ranks, repeat, text, with_lora
from scenarios import random_batch
from splits import routed
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer

LAYERS = 6
UNLIMITED = 2**60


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
def test_a_job_that_fits_with_the_lean_plan_fits_by_default(name, cp, dp, seed):
    rng = random.Random(seed)
    batches = [random_batch(rng, 1200) for _ in range(8 * dp)]
    lean = train(MODELS[name](), batches, UNLIMITED, dp, keep_attention=False)
    capacity = int(lean.peak * rng.uniform(1.5, 3))
    default = train(MODELS[name](), batches, capacity, dp)
    assert default.peak <= capacity
    assert default.not_recomputed[0] == 0  # the first step is measured
    assert any(default.not_recomputed)
    assert_same_tensors(default.gradients, lean.gradients)


@on_ranks(1)
def test_a_new_length_needs_no_measuring_step_of_its_own():
    outcome = train(llama(), [text(length) for length in (100, 400, 30, 900)], 2**32)
    assert outcome.not_recomputed == [0, LAYERS, LAYERS, LAYERS]


@on_ranks(1)
def test_a_tiny_first_batch_does_not_hold_back_the_later_ones():
    batches = [text(600)] * 2
    capacity = int(2.5 * train(llama(), batches, UNLIMITED, keep_attention=False).peak)
    expected = train(llama(), batches, capacity).not_recomputed[-1]
    after_tiny_batch = train(llama(), [text(4), *batches], capacity).not_recomputed[-1]
    assert 0 < after_tiny_batch == expected < LAYERS


@pytest.mark.parametrize(("cp", "dp"), [repeat(4, 1), repeat(1, 2)])
@on_ranks()
def test_routing_that_turns_uneven_fits_where_it_does_with_the_lean_plan(cp, dp):
    """In the measured step, the router spreads the tokens. In the next, the first rank's experts get them all."""
    batches = [text(512 * cp, seed) for seed in range(2 * dp)]

    def outcome(capacity, **options):
        calls = []

        def choose(scores):
            return scores.topk(2).indices if len(calls) < 2 else torch.arange(2).expand(len(scores), 2)

        sizes = {"num_hidden_layers": 8, "num_experts": 8, "moe_intermediate_size": 64}
        model = routed(choose, **sizes)(None)
        model.register_forward_pre_hook(lambda *_: calls.append(None))
        return train(model, batches, capacity, dp, ep_size=cp * dp, mlp_chunk_tokens=512, **options)

    lean = outcome(UNLIMITED, keep_attention=False)
    capacity = 3 * max(gather_object([lean.peak]))
    default = outcome(capacity)
    assert default.not_recomputed[-1] > 0
    assert default.peak <= capacity
    assert_same_tensors(default.gradients, lean.gradients)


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
    assert not any(train(llama(), [text(61)] * 2, 2**32, kind=kind).not_recomputed)
