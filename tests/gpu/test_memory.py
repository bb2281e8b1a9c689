"""The memory plan, on one GPU."""

import random

import pytest
import torch
import transformers
from harness import assert_same_tensors, gradients, make_trainer, on, on_gpu, run, text
from scenarios import random_batch

from hf_cp_trainer.memory.offload import Offload
from hf_cp_trainer.memory.pinned import POOL
from hf_cp_trainer.memory.planner import MemoryPlanner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAYERS = 16
GIB = 2**30


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=512, intermediate_size=4096, num_hidden_layers=LAYERS, num_attention_heads=4
    )
    return transformers.LlamaForCausalLM(config)


def limit_memory(gib):
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(gib * GIB / total_bytes)


@on_gpu
def train(lengths, gib, **options):
    """Return how many layers each step did not recompute, how many it offloaded, and the last gradients."""
    limit_memory(gib)
    make_plan = MemoryPlanner.plan
    not_recomputed = []
    offloaded = []
    all_gradients = []

    def recording(*args):
        plan = make_plan(*args)
        not_recomputed.append(len(plan.not_recomputed))
        offloaded.append(len(plan.offloaded))
        return plan

    MemoryPlanner.plan = recording
    args = {"bf16": True, "activation_checkpointing": True, "gradient_accumulation_steps": 1, "max_steps": len(lengths)}
    keep = on(pre_optimizer_step=lambda _, __, model: all_gradients.append(gradients(model)))
    batches = [text(length, seed) for seed, length in enumerate(lengths)]
    make_trainer(llama(), batches, args=args | {"learning_rate": 0.0}, options=options, callbacks=[keep]).train()
    return not_recomputed, offloaded, all_gradients[-1]


def test_it_follows_the_length_and_the_memory_that_is_free():
    lengths = [4096, 4096, 32768, 4096, 32768]
    not_recomputed, _, got = run(1, train, lengths, 10)[0]
    lean_not_recomputed, _, want = run(1, train, lengths, 10, keep_attention=False)[0]
    assert not_recomputed[0] == 0  # the first step is measured
    assert not_recomputed[1] == not_recomputed[3] == LAYERS
    assert 0 < not_recomputed[4] < LAYERS
    assert not any(lean_not_recomputed)
    assert_same_tensors(got, want, 2e-2)


def test_a_batch_that_does_not_fit_offloads_some_layers():
    """A layer's input of 200,000 tokens takes 0.4 GiB in fp32. All of them and one layer need over 9 GiB."""
    lengths = [200_000, 40_000, 190_001]
    _, offloaded, got = run(1, train, lengths, 8, mlp_chunk_tokens=8192)[0]
    _, offloaded_with_room, want = run(1, train, lengths, 20, mlp_chunk_tokens=8192, keep_attention=False)[0]
    assert offloaded[1] == 0 < offloaded[2] <= offloaded[0] < LAYERS
    assert not any(offloaded_with_room)
    assert_same_tensors(got, want, 2e-2)


@on_gpu
def round_trips(lengths):
    """Return whether inputs of these lengths come back from the host unchanged, and the bytes that were pinned."""
    are_equal = []
    for length in lengths:
        x = torch.randn(1, length, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        with Offload(x.device).layer():
            y = x.sin()
        y.backward(torch.ones_like(y))
        are_equal.append(x.grad.equal(x.cos()))
    return all(are_equal), POOL.held_bytes


def test_inputs_of_any_length_share_their_pinned_memory():
    """The first has over 2**31 elements."""
    ((are_equal, pinned),) = run(1, round_trips, [2**19 + 1, 300_000, 70_001])
    assert are_equal
    assert pinned == 4 * GIB + POOL.block_bytes


@on_gpu
def peak_of(seed, gib, **options):
    """Train on batches of random shapes with at most `gib` of memory. Return the peak in GiB."""
    limit_memory(gib)
    rng = random.Random(seed)
    peaks = []
    batches = [random_batch(rng, 32768) for _ in range(24)]
    args = {"bf16": True, "activation_checkpointing": True, "gradient_accumulation_steps": 1, "max_steps": len(batches)}
    watch = on(step_end=lambda *_: peaks.append(torch.cuda.max_memory_allocated() / GIB))
    make_trainer(llama(), batches, args=args, options=options, callbacks=[watch]).train()
    return max(peaks)


@pytest.mark.parametrize("seed", [0, 1])
def test_batches_of_any_shape_fit_where_they_do_with_the_lean_plan(seed):
    (lean,) = run(1, peak_of, seed, 20, keep_attention=False)
    (peak,) = run(1, peak_of, seed, 2.5 * lean)
    assert peak > 1.5 * lean
