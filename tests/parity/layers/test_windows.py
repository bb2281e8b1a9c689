"""Attention that looks a short way back, and so exchanges halos in place of an all-to-all."""

import random

import pytest
import torch
from harness import check, on_ranks, pack, repeat, text
from scenarios import CHECKPOINTING
from zoo import FAMILIES

from hf_cp_trainer.layers.attention.window import Window


def record_halo_sizes():
    """Return a list that gets the halo size of each attention that runs by halo exchange."""
    forward = Window.forward
    halo_sizes = []

    def recording(self, *args):
        halo_sizes.append(self.halo_size)
        return forward(self, *args)

    Window.forward = recording
    return halo_sizes


def padded_batch(length, rng):
    """Return a batch of sequences with padding on the left, on the right and inside. One is shorter than a chunk."""
    batch = text(length, rng.randrange(99), rows=3)
    mask = torch.ones(3, length, dtype=torch.long)
    hole = rng.randrange(1, length - 4)
    mask[0, : rng.randrange(length // 2)] = 0
    mask[1, rng.randrange(2, 9) :] = 0
    mask[2, hole : hole + 2] = 0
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

    halo_sizes = record_halo_sizes()
    rng = random.Random(cp)
    packed, documents = pack([3, 40 * cp, 1, 20, 9])
    check(build, [packed], documents, args=CHECKPOINTING["transformers"])
    check(build, [padded_batch(40 * cp + 7, rng)])
    assert set(halo_sizes) == {5}


@pytest.mark.parametrize(("cp", "seed"), [(2, 0), *(repeat(cp, seed) for cp in (2, 3) for seed in (1, 2, 3))])
@on_ranks()
def test_short_packed_documents_use_halos_unless_a_strategy_is_named(cp, seed):
    halo_sizes = record_halo_sizes()
    rng = random.Random(seed)
    packed, documents = pack([rng.randint(2, 6) for _ in range(16 * cp)])
    check("llama", [packed], documents, options={"strategy": "all_to_all"})
    assert not halo_sizes
    check("llama", [packed], documents, args=CHECKPOINTING["transformers"], options={"keep_attention": seed % 2 == 1})
    assert halo_sizes
