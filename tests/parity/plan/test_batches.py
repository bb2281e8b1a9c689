"""Every way to write a batch, and what a step leaves behind."""

import copy

import pytest
import torch
from harness import (
    assert_same_step,
    check,
    gradients,
    make_trainer,
    on_ranks,
    pack,
    plain_step,
    rank,
    repeat,
    text,
    train_step,
    with_lora,
)
from scenarios import CHECKPOINTING
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.compat.torch import cpu_forward

LLAMA = FAMILIES["llama"]


def variants():
    """Each batch, and the plain batch that means the same."""
    plain = LLAMA.batch(0, 61)
    ids, mask, labels = plain["input_ids"], plain["attention_mask"], plain["labels"]
    shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    chosen = torch.arange(61).expand(2, -1) % 3 == 0
    stretched = plain | {"position_ids": 2 * torch.arange(61).expand(2, -1)}
    embedded = {"inputs_embeds": torch.randn(2, 61, 64, generator=torch.Generator().manual_seed(0))}
    embedded |= {"attention_mask": mask, "labels": labels}
    left = {key: x.flip(1) for key, x in plain.items()}
    left["labels"][1, 11] = -100
    return {
        "inputs_embeds": (embedded, embedded),
        "position_ids": (stretched, stretched),
        "one row of position_ids": (plain | {"position_ids": torch.arange(61)[None]}, plain),
        "shift_labels": ({"input_ids": ids, "attention_mask": mask, "shift_labels": shifted}, plain),
        "shift_labels beside labels": (plain | {"labels": ids, "shift_labels": shifted}, plain),
        "loss_mask": (plain | {"loss_mask": chosen.float()}, plain | {"labels": labels.where(chosen, -100)}),
        "padding_mask": ({"input_ids": ids, "labels": labels.where(mask == 1, 7), "padding_mask": mask == 0}, plain),
        "padding_mask on the left": (
            {"input_ids": left["input_ids"], "labels": left["labels"], "padding_mask": left["attention_mask"] == 0},
            left,
        ),
        "one number with a stride": (plain | {"row": torch.arange(4)[::2][:1]}, plain),
        "labels on padding": (plain | {"labels": ids}, plain | {"labels": ids}),
    }


@pytest.mark.parametrize("name", variants())
@on_ranks(2)
def test_batch_keys(name):
    batch, plain = variants()[name]
    check("llama", [batch], [plain])


@pytest.mark.parametrize("rows", [3, 4])
@on_ranks(2)
def test_given_mrope_positions_are_used(rows):
    batch = FAMILIES["qwen3_vl"].batch(0, 61)
    positions = torch.stack([torch.arange(61), torch.arange(61) // 2 + 1, torch.arange(61) % 7, torch.arange(61) // 3])
    check("qwen3_vl", [batch | {"position_ids": positions[-rows:, None].expand(-1, 2, -1)}])


@on_ranks(2)
def test_any_length():
    """1 has no label to score, 2 to 5 leave shards of padding, and 8 and 64 need no padding."""
    check("llama", [text(length, length) for length in (1, 2, 3, 4, 5, 8, 64)])


@on_ranks(2)
def test_layers_see_masked_padding_and_compute_loss_sees_none():
    model, seen = LLAMA.build(), {}

    class Watching(ContextParallelTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen["labels"] = inputs["labels"].shape
            return super().compute_loss(model, inputs, *args, **kwargs)

    def watch(_, args, kwargs):
        seen.update(positions=kwargs["position_ids"].tolist(), mask=kwargs["attention_mask"].padding.tolist())

    model.model.layers[0].register_forward_pre_hook(watch, with_kwargs=True)
    make_trainer(model, [text(5)], kind=Watching).train()
    assert seen["labels"] == (1, 5)
    assert seen["mask"] == [[[True, True, False, False]], [[True, True, True, False]]][rank()], seen
    assert seen["positions"][0][:2] == [[0, 1], [2, 3]][rank()]


@on_ranks(2)
def test_columns_survive_remove_unused_columns():
    import datasets
    import transformers
    from harness import Recorder, arguments

    batch, plain = variants()["loss_mask"]
    batch = batch | {"padding_mask": batch["attention_mask"] == 0, "unused": torch.zeros(2)}
    recorder, args = Recorder(), arguments(remove_unused_columns=True, per_device_train_batch_size=2)
    data = datasets.Dataset.from_dict({key: x.tolist() for key, x in batch.items() if key != "attention_mask"})
    trainer = ContextParallelTrainer(
        LLAMA.build(), args, transformers.default_data_collator, data, callbacks=[recorder]
    )
    assert_same_step((trainer.train().training_loss, recorder.gradients[0]), plain_step(LLAMA.build(), [plain]))


@pytest.mark.parametrize("fails", [False, True])
@on_ranks(2)
def test_a_step_leaves_the_batch_and_the_model_as_they_were(fails):
    family = FAMILIES["qwen3_5"]
    model, batch = family.build(), family.batch(0, 61) | {"loss_mask": torch.ones(2, 61)}
    before, sdpa, scatter = (
        copy.deepcopy(batch),
        torch.nn.functional.scaled_dot_product_attention,
        torch.Tensor.masked_scatter,
    )
    trainer = make_trainer(model, [batch], args={"learning_rate": 0.0})
    if fails:

        def fail(*_):
            if model.training and torch.is_grad_enabled():
                raise KeyError("in a layer")

        with model.model.language_model.layers[1].mlp.register_forward_hook(fail), pytest.raises(KeyError):
            trainer.train()
    else:
        trainer.train()
    torch.testing.assert_close(batch, before, rtol=0, atol=0)
    assert torch.nn.functional.scaled_dot_product_attention is sdpa and torch.Tensor.masked_scatter is scatter
    assert model.config.text_config._attn_implementation == "sdpa"
    plain = family.batch(1, 55)
    with torch.no_grad():
        torch.testing.assert_close(model(**plain).logits, family.build()(**plain).logits)


@pytest.mark.parametrize("kind", ["transformers", "reentrant", "fsdp"])
@pytest.mark.parametrize("name", [repeat("llama"), "qwen3_next"])
@on_ranks(2)
def test_two_calls_of_different_lengths_under_checkpointing(name, kind):
    def loss_of(model, batch):
        short = {key: x[:, :23] for key, x in batch.items()}
        return (
            model(**batch).loss
            + model.base_model(input_ids=short["input_ids"])[0].square().mean()
            + model(**short).loss
        )

    class Twice(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs)

    plain, batch = FAMILIES[name].build("eager"), FAMILIES[name].batch(0, 61)
    (loss := loss_of(plain, batch)).backward()
    got = train_step(FAMILIES[name].build(), [batch], kind=Twice, args=CHECKPOINTING[kind])
    assert_same_step(got, (loss.item(), gradients(plain)))


@pytest.mark.parametrize("kind", ["transformers", "fsdp"])
@pytest.mark.parametrize(("keep", "calls"), [(None, 2), (False, 4)])
@on_ranks(2)
def test_kept_attention_runs_its_forward_once(kind, keep, calls):
    from unittest.mock import patch

    with patch("hf_cp_trainer.layers.attention.kernels.cpu.cpu_forward", wraps=cpu_forward) as kernel:
        check("llama", [text(61)], args=CHECKPOINTING[kind], options={"keep_attention": keep})
    assert kernel.call_count == calls, kernel.call_count


@pytest.mark.parametrize(
    "frozen", ["visual", "visual.blocks merger", "language_model lm_head", "visual.blocks language_model"]
)
@on_ranks(2)
def test_frozen_parts(frozen):
    def build(attention):
        model = FAMILIES["qwen3_vl"].build(attention)
        for name, parameter in model.named_parameters():
            parameter.requires_grad = not any(part in name for part in frozen.split())
        return model

    check(build, [FAMILIES["qwen3_vl"].batch(0, 61)], args={"activation_checkpointing": True})


@pytest.mark.parametrize(
    ("name", "lora", "kind"),
    [("gemma2", False, "transformers"), ("falcon_h1", False, "fsdp"), ("llama", True, "reentrant")],
)
@on_ranks(2)
def test_small_chunks_of_loss_and_mlp(name, lora, kind):
    def build(attention):
        model = FAMILIES[name].build(attention)
        return with_lora(model, modules_to_save=["lm_head"]) if lora else model

    options = {"loss_chunk_tokens": 5, "mlp_chunk_tokens": 7, "head_groups": 2}
    check(build, [FAMILIES[name].batch(0, 61)], options=options, args=CHECKPOINTING[kind])


@on_ranks(2)
def test_the_standard_loss_never_holds_the_logits():
    model, most = LLAMA.build(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: most.append(logits.shape[:-1].numel()))
    train_step(model, [text(200)], options={"loss_chunk_tokens": 16})
    assert max(most) == 16 and sum(most) <= 100, most


BAD = {
    "exactly one": {"inputs_embeds": torch.zeros(1, 9, 64)},
    "4-D mask": {"attention_mask": torch.ones(1, 1, 9, 9)},
    "other than 0 and 1": {"loss_mask": torch.full((1, 9), 0.5)},
    "one value for each token": {"labels": torch.zeros(1, 8, dtype=torch.long)},
    "contradict each other": {"position_ids": torch.arange(9)[None] % 3, "cu_seq_lens_q": torch.tensor([0, 4, 9])},
    "contradict the batch": {"cu_seq_lens_q": torch.tensor([0, 4, 12])},
    "`input_ids` holds 999": {"input_ids": torch.full((1, 9), 999)},
    "`labels` holds -1": {"labels": torch.full((1, 9), -1)},
}


@on_ranks(4)
def test_one_replicas_bad_batch_raises_on_every_rank():
    for message, change in BAD.items():
        with pytest.raises(ValueError, match=message):
            make_trainer(LLAMA.build(), [text(9), text(9) | change], dp=2).train()


@pytest.mark.parametrize("kind", ["transformers", repeat("fsdp")])
@on_ranks(2)
def test_compiled_layers(kind):
    """The layers' products land in compiled graphs, and later steps compile nothing more."""
    products, counts = [], []

    def counting(graph, inputs):
        products.extend(node for node in graph.graph.nodes if "linear" in str(node.target))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile_module = torch.nn.Module.compile
    torch.nn.Module.compile = lambda module, **_: compile_module(module, backend=counting)
    args = {"torch_compile": True, "torch_compile_backend": "aot_eager", "learning_rate": 0.0, "max_steps": 3}
    model, batch = LLAMA.build(), LLAMA.batch(0, 61)
    model.register_forward_pre_hook(lambda *_: counts.append(len(products)))
    got = train_step(model, [batch], args=args | CHECKPOINTING[kind])
    assert_same_step(got, plain_step(LLAMA.build(), [batch]))
    assert counts[1] == len(products) >= 7, (counts, len(products))


POSITIONS = {
    "fractional": torch.arange(52) / 2,
    "strided": torch.arange(52) * 3,
    "shared by neighbours": torch.arange(52) // 2,
}


@on_ranks(2)
def test_positions_that_do_not_count_tokens_are_one_document():
    for positions in POSITIONS.values():
        batch = text(52) | {"position_ids": positions[None]}
        masked = batch | {"attention_mask": torch.ones(1, 52, dtype=torch.long)}
        check("llama", [batch, masked], [masked, masked])


@on_ranks(2)
def test_float_positions_are_not_rounded_in_bf16():
    def step(positions):
        return train_step(LLAMA.build(), [text(600) | {"position_ids": positions[None]}], args={"bf16": True})

    assert_same_step(step(torch.arange(600.0)), step(torch.arange(600)))


@on_ranks(2)
def test_flat_labels():
    row, documents = pack([9, 20])
    check(
        "llama",
        [text(30) | {"labels": text(30)["labels"][0]}, row | {"labels": row["labels"][0]}],
        [text(30), *documents],
    )


@on_ranks(2)
def test_keys_that_layers_share_keep_their_gradient_under_reentrant_checkpointing():
    check("gemma4", [FAMILIES["gemma4"].batch(0, 61)], args=CHECKPOINTING["reentrant"])
