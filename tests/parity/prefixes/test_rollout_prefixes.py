"""TRL's trainers share their prompts: in the loss, and while transformers generates."""

import random

import datasets
import pytest
import tiny
import torch
import trl
from accelerate import ParallelismConfig
from harness import both_ways, on_ranks, repeat, weights, world_size
from trees import LinearWork, watching, words
from zoo import FAMILIES, IMAGE, VIDEO

from hf_cp_trainer.integrations.trl.prefill import prompts_prefilled_once


def grouped_rollouts(job, name, changes, num_trees):
    """Two prompts with four completions each, in the two micro-batches of a step."""
    defaults = {
        "max_steps": 2,
        "beta": 0,
        "num_generations": 4,
        "gradient_accumulation_steps": 2,
        "parallelism_config": None,
    }
    args = job.arguments(4, kind=getattr(trl, f"{name}Config"), max_completion_length=6, **defaults | changes)
    args.parallelism_config = ParallelismConfig(cp_size=world_size()) if job.ours else None
    rows = datasets.Dataset.from_list([{"prompt": tiny.turn("user", i, 70 + i)} for i in range(8)])
    trainer = job.kind(getattr(trl, f"{name}Trainer"))(
        FAMILIES["llama"].build(), args=args, train_dataset=rows, processing_class=tiny.tokenizer(),
        reward_funcs=lambda completion_ids, **_: [sum(ids) % 7 / 7 for ids in completion_ids],
    )  # fmt: skip
    with watching() as (trees, _):
        trainer.train()
    if job.ours and num_trees:
        assert sum(tree.saved_fraction > 0.6 for tree in trees) >= num_trees, [tree.saved_fraction for tree in trees]
    return weights(trainer.model)


@pytest.mark.parametrize(
    ("name", "changes", "num_trees"),
    [
        ("GRPO", {}, 4),
        repeat("RLOO", {}, 4),
        repeat("GRPO", {"loss_type": "bnpo"}, 0),
        repeat("GRPO", {"top_entropy_quantile": 0.5}, 0),
        repeat("GRPO", {"steps_per_generation": 4}, 0),
        repeat("GRPO", {"steps_per_generation": 3, "num_iterations": 2, "max_steps": 3}, 0),
    ],
)
def test_regrouping_leaves_the_update_as_it_is(name, changes, num_trees):
    both_ways(grouped_rollouts, name=name, changes=changes, num_trees=num_trees)


def prompts_of(name):
    """Two prompts, of which the first comes twice. With media, its tokens also come with other pixels."""
    family = FAMILIES[name]
    if not family.media:
        ids = torch.tensor([words(random.Random(seed), 30) for seed in (0, 1, 0, 0)])
        return {"input_ids": ids, "attention_mask": (torch.arange(30) >= torch.tensor([[0], [4], [0], [0]])).long()}
    batch = family.batch(0, 61)
    del batch["labels"]
    other = {key: x * 1.5 if "pixel_values" in key else x for key, x in batch.items()}
    return {key: torch.cat([x, other[key], x, x]) for key, x in batch.items()}


@pytest.mark.parametrize(
    "name", ["gemma2", "qwen3_5", *map(repeat, ["llama", "nemotron_h", "qwen3_next", "llava", "qwen3_vl", "gemma3"])]
)
@on_ranks(1)
def test_a_prompt_is_prefilled_once(name):
    model = FAMILIES[name].build().eval()
    options = {"max_new_tokens": 3, "use_cache": True, "do_sample": False, "suppress_tokens": [IMAGE, VIDEO]}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    with LinearWork() as plain_work:
        want = model.generate(**prompts_of(name), **options)
    with LinearWork() as work, prompts_prefilled_once(model):
        got = model.generate(**prompts_of(name), **options)
    torch.testing.assert_close(got.logits, want.logits, atol=1e-4, rtol=1e-4)
    assert work.total < 0.8 * plain_work.total
