"""Sequences that share prefixes give one process's loss and gradients, and the prefixes are computed once."""

import random
from unittest import mock

import pytest
import torch
from harness import FUSED, check, on_ranks, repeat, run, text, thresholds, with_lora, world_size
from long_context import LONG_CONTEXT, SPARSE
from scenarios import CHECKPOINTING, flatten, make_engine
from trees import LinearWork, asked_twice, packed, padded, random_documents, two_levels, watching
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.media import shares

ALL = FAMILIES | LONG_CONTEXT
CANNOT_SHARE = {*SPARSE, "inkling", "inkling2"}
SHARES_NO_MEDIA = {"phi4_multimodal"}  # its towers cannot be divided into items
MEDIA = [name for name, family in FAMILIES.items() if family.media]


def cases(names, kinds, quick):
    return [
        (name, kind) if f"{name}:{kind}" in quick.split() else repeat(name, kind) for name in names for kind in kinds
    ]


@pytest.mark.parametrize(
    ("name", "kind"),
    cases(
        ALL,
        ["padded", "left", "packed"],
        "qwen3_moe:padded gemma2:left gpt_oss:packed llama4_text:left phi3:packed nemotron_h:left qwen3_next:packed "
        "zaya:padded recurrent_gemma:packed deepseek_v32:padded",
    ),
)
@on_ranks(2)
def test_text(name, kind):
    documents = two_levels(random.Random(0))
    batch, apart = packed(documents) if kind == "packed" else (padded(documents, left=5 * (kind == "left")), None)
    with watching() as (trees, reasons):
        check(ALL[name].build, [batch], apart)
    if name in CANNOT_SHARE:
        assert not trees and "each runs in full, because the model has" in reasons[0], (trees, reasons)
    else:
        assert trees[0].saved_fraction > 0.3, reasons


@pytest.mark.parametrize(
    ("name", "kind"),
    cases(
        MEDIA,
        ["same", "packed", "other"],
        "qwen3_vl:packed qwen3_vl:other gemma3:same nemotron_h_omni:same",
    ),
)
@on_ranks(2)
def test_media(name, kind):
    batch = asked_twice(FAMILIES[name], other_media=kind == "other")
    with watching() as (trees, reasons):
        check(name, [flatten(batch) if kind == "packed" else batch], [batch])
    saved = trees[0].saved_fraction if trees else 0
    if kind == "other" or name in SHARES_NO_MEDIA:
        assert saved < 0.25
    else:
        assert saved > 0.35, reasons


@pytest.mark.parametrize("name", [repeat("qwen3_vl"), "gemma4"])
@on_ranks(1)
def test_media_on_one_rank(name):
    with watching() as (trees, reasons):
        check(name, [asked_twice(FAMILIES[name])])
    assert trees[0].saved_fraction > 0.35, reasons


@on_ranks(2)
def test_other_pixels_that_give_equal_features_are_not_shared():
    """LLaVA-OneVision merges values, and not ids."""

    def build(attention):
        model = FAMILIES["llava_onevision"].build(attention)
        torch.nn.init.zeros_(model.model.multi_modal_projector.linear_2.weight)
        return model

    check(build, [asked_twice(FAMILIES["llava_onevision"], other_media=True)])


@on_ranks(2)
def test_a_hook_on_one_sequence_changes_only_that_one():
    def steer(module, args, output):
        return torch.cat([output[:1] + 1, output[1:]])

    def build(attention):
        model = FAMILIES["llama"].build(attention)
        model.model.layers[0].mlp.register_forward_hook(steer)
        return model

    check(build, [padded(two_levels(random.Random(0)))])


@on_ranks(1)
def test_a_trainable_tower_recomputes_its_repeated_images_when_they_are_many():
    batch = {key: x[[0, 0, 1, 1]] for key, x in FAMILIES["llava"].batch(0, 61).items()}
    batch["pixel_values"] = FAMILIES["llava"].batch(0, 61)["pixel_values"][[0, 1, 0, 1, 2, 2]]
    with mock.patch.object(shares, "checkpoint", wraps=shares.checkpoint) as checkpoint:
        check("llava", [batch], options=thresholds(tower_chunk_values=2 * 3 * 12 * 12))
    assert checkpoint.call_count == 2


def random_case(seed):
    draw = random.Random(seed)
    name = draw.choice(["llama", "mistral", "gpt_oss", "gemma2", "bamba", "qwen3_next", "lfm2", "llama4_text", "zaya"])
    dp = 2 if world_size() == 4 and draw.random() < 0.5 else 1
    options = {"strategy": draw.choice(["auto", "all_to_all", "ring"]), "shard_logits": draw.random() < 0.8}
    is_packed = draw.random() < 0.5
    batches, apart = [], []
    for _ in range(dp):
        documents = random_documents(draw, draw.randint(2, 7))
        unlabelled = draw.choice([1, 25])
        if is_packed:
            batch, parts = packed(documents, unlabelled)
        else:
            batch = padded(documents, unlabelled, left=draw.choice([0, 4]))
            parts = [batch]
        batches.append(batch)
        apart += parts
    has_lora = draw.random() < 0.3
    args = draw.choice([{}, CHECKPOINTING["transformers"]])
    with watching() as (trees, _):
        build = ALL[name].build
        check(
            lambda x: with_lora(build(x)) if has_lora else build(x), batches, apart, dp=dp, options=options, args=args
        )
    return len(trees)


def random_cases(seeds):
    return sum(map(random_case, seeds))


@pytest.mark.parametrize(
    ("ranks", "first_seed"),
    [(1, 0), (3, 3), *(repeat(ranks, 100 * ranks + 3 * seed) for ranks in (1, 2, 3, 4) for seed in range(4))],
)
def test_random_trees(ranks, first_seed):
    assert any(run(ranks, random_cases, range(first_seed, first_seed + 3)))


@pytest.mark.parametrize("name", [repeat("llama"), "nemotron_h"])
@on_ranks(2)
def test_fused_layers(name):
    torch.compiler.set_stance("force_eager")
    with watching() as (trees, _):
        check(name, [padded(two_levels(random.Random(1)))], options=FUSED)
    assert trees


def work_of(name, batch, loss, share_prefixes):
    model = FAMILIES[name].build()
    engine = make_engine(config=ContextParallelConfig(share_prefixes=share_prefixes))
    for _ in range(2):  # the first call also probes
        with LinearWork() as work, engine.step(model):
            loss(model, batch).backward()
    return work.total


def own_loss(model, batch):
    return model(**batch).loss


def custom_loss(model, batch):
    logits = model(**{key: x for key, x in batch.items() if key != "labels"}).logits[:, :-1]
    return -logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None]).mean()


@pytest.mark.parametrize(("name", "loss"), [("llama", own_loss), ("llama", custom_loss), ("qwen3_vl", own_loss)])
@on_ranks(2)
def test_two_copies_take_half_the_work(name, loss):
    batch = asked_twice(FAMILIES[name])
    shared, unshared = (torch.tensor(work_of(name, batch, loss, shares)) for shares in (True, False))
    for work in (shared, unshared):
        torch.distributed.all_reduce(work)
    assert shared < 0.57 * unshared


@on_ranks(2)
def test_the_caller_sees_its_own_batch():
    batch = padded(two_levels(random.Random(2)))
    options = {"output_hidden_states": True, "output_router_logits": True}
    model = FAMILIES["qwen3_moe"].build()
    want = FAMILIES["qwen3_moe"].build("eager")(**batch, **options)
    with watching() as (trees, _), make_engine().step(model):
        got = model(**batch, **options)
        values = got.logits.topk(3).values, got.hidden_states[1], got.router_logits, got.aux_loss
    assert trees
    expected = want.logits.topk(3).values, want.hidden_states[1], want.router_logits, want.aux_loss
    torch.testing.assert_close(values, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["bidirectional", "embeddings", "neftune", "hidden states", "adapter names"])
@on_ranks(1)
def test_what_a_tree_would_change_runs_in_full(case):
    batch = padded(two_levels(random.Random(3)))
    model = FAMILIES["llama"].build(is_causal=case != "bidirectional")
    engine = make_engine()
    if case == "neftune":
        model.model.embed_tokens.neftune_noise_alpha = 0
    elif case == "embeddings":
        batch["inputs_embeds"] = model.model.embed_tokens(batch.pop("input_ids"))
    elif case == "hidden states":
        batch["output_hidden_states"] = True
    elif case == "adapter names":
        model = with_lora(model).eval()
        with engine.step(model):  # the probe runs without the names
            model(**text(9))
        batch["adapter_names"] = ["default", "default", "__base__", "default"]
    want = model(**batch).loss
    with watching() as (trees, reasons), engine.step(model):
        got = model(**batch).loss
    assert not trees and len(reasons) == (case != "embeddings")
    torch.testing.assert_close(got, want)


@on_ranks(1)
def test_two_copies_of_each_sequence_draw_their_own_dropout():
    model = FAMILIES["llama"].build(attention_dropout=0.3)
    with make_engine().step(model):
        first, second = model(text(40, rows=2)["input_ids"].repeat(2, 1)).logits.logsumexp(-1).chunk(2)
    assert not torch.allclose(first, second)
