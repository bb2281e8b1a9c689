"""Packed rows, and masks other than the causal one."""

import pytest
import torch
import transformers
from harness import (
    assert_same_step,
    check,
    gradients,
    labelled,
    make_trainer,
    on_ranks,
    pack,
    plain_step,
    text,
    train_step,
)
from zoo import FAMILIES, IMAGE

from hf_cp_trainer import PackingCollator

SIZES = [1, 2, 7, 33]


@pytest.mark.parametrize("name", ["llama", "mistral", "llama4_text", "nemotron_h"])
@on_ranks(4)
def test_tiny_documents_on_four_ranks(name):
    row, documents = pack(SIZES)
    check(name, [row], documents)


def forms():
    row, documents = pack(SIZES)
    tokens, edges = {key: row[key] for key in ("input_ids", "labels")}, torch.tensor([0, *SIZES]).cumsum(0).int()
    slots = [4, 4, 8, 36]
    spaced = torch.cat(
        [
            torch.nn.functional.pad(d["input_ids"], (0, n - size))
            for d, n, size in zip(documents, slots, SIZES, strict=True)
        ],
        1,
    )
    examples = [{"input_ids": document["input_ids"][0].tolist()} for document in documents]
    flatten = transformers.DataCollatorWithFlattening
    return {
        "cu_seq_lens": tokens | {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges},
        "cu_seqlens_padded": {
            "input_ids": spaced,
            "labels": spaced,
            "cu_seqlens": edges,
            "cu_seqlens_padded": torch.tensor([0, *slots]).cumsum(0),
        },
        "all-ones mask": row | {"attention_mask": torch.ones_like(row["input_ids"])},
        "flattening collator": flatten(return_flash_attn_kwargs=True, return_seq_idx=True)(examples),
        "our collator": PackingCollator()(examples),
    }


@pytest.mark.parametrize("name", ["gpt2", "bamba"])
@on_ranks(2)
def test_ways_to_mark_documents(name):
    for form, batch in forms().items():
        print(form)
        check(name, [batch], pack(SIZES)[1])


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@on_ranks(2)
def test_changing_one_document_changes_no_others_loss(name):
    row, _ = pack([9, 14, 20])
    other = row | {"input_ids": row["input_ids"].index_fill(1, torch.arange(9, 23), 5)}
    trainer = make_trainer(FAMILIES[name].build(), [row, other], args={"per_device_eval_batch_size": 1})
    logits = torch.as_tensor(trainer.predict([0, 1]).predictions)
    a, b = (torch.nn.functional.cross_entropy(x[:-1], row["labels"][0, 1:], reduction="none") for x in logits)
    assert a[:9].equal(b[:9]) and a[23:].equal(b[23:]) and (a[9:23] != b[9:23]).all()


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
@on_ranks(4)
def test_image_block_across_a_shard_edge(name):
    batch = FAMILIES[name].batch(0, 63)
    assert (batch["input_ids"][0, 31:33] == IMAGE).all() and (batch["input_ids"][:, 23:25] != 0).all()
    batch = {key: x.roll(-8, 1) if x.shape == (2, 63) and key != "attention_mask" else x for key, x in batch.items()}
    batch["attention_mask"] = torch.ones(2, 63, dtype=torch.long)  # 24 is where rank 2's tokens end and rank 3's begin
    check(name, [batch])


@pytest.mark.parametrize("strategy", ["all_to_all", "ring"])
@on_ranks(4)
def test_a_shard_that_is_all_padding(strategy):
    batch = text(64) | {"attention_mask": (torch.arange(64) < 10).long()[None]}
    batch["labels"][:, 10:] = -100
    check("gpt_oss", [batch], options={"strategy": strategy})


@pytest.mark.parametrize("window", [3, 45])
@on_ranks(2)
def test_windows_smaller_and_larger_than_a_shard(window):
    check(lambda attention: FAMILIES["mistral"].build(attention, sliding_window=window), [text(61)])


@on_ranks(2)
def test_dynamic_rope_sees_the_whole_row():
    rope = {
        "max_position_embeddings": 48,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
    }
    check(lambda attention: FAMILIES["llama"].build(attention, **rope), [text(61)])


@pytest.mark.parametrize(("name", "cp", "dp"), [("qwen3_moe", 2, 2), ("gpt_oss", 2, 1), ("granitemoehybrid", 2, 1)])
@on_ranks()
def test_router_loss_accumulates_as_in_stock_trainer_and_is_averaged_over_replicas(name, cp, dp):
    family = FAMILIES[name]
    plain, model = (family.build(a, output_router_logits=True, router_aux_loss_coef=1.0) for a in ("eager", None))
    batches = [family.batch(seed, 61 + 9 * seed) for seed in range(2 * dp)]
    loss = sum(plain(**batch, num_items_in_batch=sum(map(labelled, batches)) / dp).loss for batch in batches) / dp
    loss.backward()
    assert_same_step(train_step(model, batches, dp=dp), (loss.item(), gradients(plain)))


@on_ranks(2)
def test_dropout_draws_the_same_masks_when_layers_are_recomputed():
    from scenarios import CHECKPOINTING

    def step(**args):
        return train_step(FAMILIES["gpt2"].build(attn_pdrop=0.3, resid_pdrop=0.2), [text(61)], args=args)

    want = step()
    assert want[0] != pytest.approx(plain_step(FAMILIES["gpt2"].build(), [text(61)])[0], rel=1e-4)
    for kind in ("transformers", "fsdp"):
        assert_same_step(step(**CHECKPOINTING[kind]), want)


class Tiled(transformers.LlamaForCausalLM):
    """Each placeholder becomes three tiles."""

    def __init__(self, config):
        super().__init__(config)
        self.projector, self.returns_labels = torch.nn.Linear(5, config.hidden_size), True

    def prepare_model_inputs_for_cp(self, input_ids, tiles, labels=None, **_):
        repeats = 1 + 2 * (input_ids[0] == IMAGE)
        ids = input_ids.repeat_interleave(repeats, 1)
        embeds = self.model.embed_tokens(ids).masked_scatter((ids == IMAGE)[..., None], self.projector(tiles))
        labels = labels.repeat_interleave(repeats, 1).masked_fill(ids == IMAGE, -100) if self.returns_labels else None
        return {"inputs_embeds": embeds, "labels": labels}


def tiled():
    config = FAMILIES["llama"].build().config
    torch.manual_seed(0)
    batch = text(30) | {"tiles": torch.randn(6, 5)}
    batch["input_ids"][0, [4, 15]], batch["labels"][0, [4, 15]] = IMAGE, -100
    return Tiled(config), batch


@on_ranks(2)
def test_a_merge_that_changes_the_length():
    (model, batch), (plain, _) = tiled(), tiled()
    assert_same_step(train_step(model, [batch]), plain_step(plain, [plain.prepare_model_inputs_for_cp(**batch)]))
    model, batch = tiled()
    model.returns_labels = False
    with pytest.raises(ValueError, match="must also return `labels`"):
        train_step(model, [batch])


@on_ranks(2)
def test_collator_packs_rows_with_and_without_media():
    family = FAMILIES["qwen3_5"]
    batch, plain = family.batch(0, 61), family.batch(1, 50, media=False)
    keys = ("input_ids", "labels", "attention_mask", "mm_token_type_ids")
    examples = [
        {key: batch[key][:1] for key in keys}
        | {"pixel_values": batch["pixel_values"][:32], "image_grid_thw": batch["image_grid_thw"][:2]},
        {key: plain[key][1:] for key in keys},
        {key: batch[key][1:] for key in keys}
        | {"pixel_values": batch["pixel_values"][32:], "image_grid_thw": batch["image_grid_thw"][2:]},
    ]
    check("qwen3_5", [PackingCollator()(examples)], examples)


@on_ranks(2)
def test_packed_media_are_refused_if_mrope_cannot_be_computed_by_document():
    model, batch = FAMILIES["qwen3_vl"].build(), FAMILIES["qwen3_vl"].batch(0, 61)
    del type(model.model).compute_3d_position_ids
    row = {key: x.view(1, -1) if x.shape == batch["input_ids"].shape else x for key, x in batch.items()}
    with pytest.raises(ValueError, match="Give 3-row `position_ids`"):
        train_step(model, [row | {"position_ids": torch.arange(61).repeat(1, 2)}])


@pytest.mark.parametrize("name", ["llama", "llama4_text"])
@on_ranks(2)
def test_left_padding_neither_scores_nor_shifts_a_packed_document(name):
    row, documents = pack([27, 20])
    row["attention_mask"] = torch.ones_like(row["input_ids"])
    padded = {key: torch.nn.functional.pad(x, (4, 0), value=-100 * (key == "labels")) for key, x in row.items()}
    check(name, [padded], documents)
