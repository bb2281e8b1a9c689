"""The memory plan, on one GPU."""

import pytest
import torch
import transformers
from harness import assert_same_tensors, gradients, make_trainer, on, on_gpu, run, text

from hf_cp_trainer.memory.planner import MemoryPlanner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAYERS, GIB = 16, 2**30


@on_gpu
def train(lengths, gib, **options):
    """Return how many layers each step did not recompute, and the last gradients."""
    torch.cuda.set_per_process_memory_fraction(gib * GIB / torch.cuda.mem_get_info()[1])
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=512, intermediate_size=4096, num_hidden_layers=LAYERS, num_attention_heads=4
    )
    plan, plans, found = MemoryPlanner.plan, [], []
    MemoryPlanner.plan = lambda *args: plans.append(plan(*args)) or plans[-1]
    args = {"bf16": True, "activation_checkpointing": True, "gradient_accumulation_steps": 1, "max_steps": len(lengths)}
    keep = on(pre_optimizer_step=lambda _, __, model: found.append(gradients(model)))
    batches = [text(length, seed) for seed, length in enumerate(lengths)]
    model = transformers.LlamaForCausalLM(config)
    make_trainer(model, batches, args=args | {"learning_rate": 0.0}, options=options, callbacks=[keep]).train()
    return [len(x.not_recomputed) for x in plans], found[-1]


def test_it_follows_the_length_and_the_memory_that_is_free():
    lengths = [4096, 4096, 32768, 4096, 32768]
    ((skipped, got),), ((lean, want),) = run(1, train, lengths, 10), run(1, train, lengths, 10, keep_attention=False)
    assert skipped[:4] == [0, LAYERS, 0, LAYERS] and 0 < skipped[4] < LAYERS and not any(lean), skipped
    assert_same_tensors(got, want, 2e-2)
