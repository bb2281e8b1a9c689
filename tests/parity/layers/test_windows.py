"""Attention that looks a short way back, and so borrows halos in place of an all-to-all."""

import random

import pytest
import torch
from harness import check, on_ranks, pack, repeat, text
from scenarios import CHECKPOINTING
from zoo import FAMILIES

from hf_cp_trainer.layers.attention.window import Window


def counting_windows():
    forward, calls = Window.forward, []
    Window.forward = lambda self, *args: calls.append(self.halo_size) or forward(self, *args)
    return calls


def padded(length, rng):
    """Rows with padding on the left, on the right and inside. One is shorter than a chunk."""
    batch = text(length, rng.randrange(99), rows=3)
    mask, hole = torch.ones(3, length, dtype=torch.long), rng.randrange(1, length - 4)
    mask[0, : rng.randrange(length // 2)] = mask[1, rng.randrange(2, 9) :] = mask[2, hole : hole + 2] = 0
    scored = mask.bool() & mask.roll(1, 1).bool()
    return batch | {"attention_mask": mask, "labels": batch["labels"].where(scored, -100)}


@pytest.mark.parametrize(
    ("name", "cp"), [("gpt_oss", 3), repeat("mistral", 2), repeat("gemma2", 4), repeat("gemma3", 2)]
)
@on_ranks()
def test_sliding_windows(name, cp):
    def build(attention):
        model = FAMILIES[name].build(attention)
        for owner in (model.config.get_text_config(), *model.get_decoder().modules()):
            if getattr(owner, "sliding_window", None):
                owner.sliding_window = 5
        return model

    calls, rng = counting_windows(), random.Random(cp)
    row, documents = pack([3, 40 * cp, 1, 20, 9])
    check(build, [row], documents, args=CHECKPOINTING["transformers"])
    check(build, [padded(40 * cp + 7, rng)])
    assert set(calls) == {5}


@pytest.mark.parametrize(("cp", "seed"), [(2, 0), *(repeat(cp, seed) for cp in (2, 3) for seed in (1, 2, 3))])
@on_ranks()
def test_short_packed_documents_unless_a_strategy_is_named(cp, seed):
    calls, rng = counting_windows(), random.Random(seed)
    row, documents = pack([rng.randint(2, 6) for _ in range(16 * cp)])
    check("llama", [row], documents, options={"strategy": "all_to_all"})
    assert not calls
    check("llama", [row], documents, args=CHECKPOINTING["transformers"], options={"keep_attention": seed % 2 == 1})
    assert calls
