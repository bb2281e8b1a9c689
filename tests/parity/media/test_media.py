"""Sharing the towers' work, and batches whose media differ."""

import functools
import importlib
from unittest import mock

import pytest
import torch
from harness import (
    LOSS_TOLERANCE,
    assert_same_step,
    assert_same_tensors,
    check,
    make_trainer,
    on_ranks,
    plain_step,
    rank,
    repeat,
    text,
    train_step,
    weights,
    with_lora,
)
from zoo import END, FAMILIES, IMAGE, START, VIDEO

from hf_cp_trainer import ContextParallelTrainer, Family, Items, register_family
from hf_cp_trainer.media import towers
from hf_cp_trainer.media.rotary import ROTARY_FUNCTION


def record_work(model, tower):
    """Return a list that collects the input size of each call of a linear layer in the named tower."""
    sizes = []
    for name, module in model.named_modules():
        if tower in name.split(".") and type(module) is torch.nn.Linear:
            module.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    return sizes


def check_shared(name, tower, batch, max_fraction):
    """Assert that a step is exact, and that this rank does at most a fraction of the tower's work."""
    plain = FAMILIES[name].build("eager")
    model = FAMILIES[name].build()
    total_work = record_work(plain, tower)
    local_work = record_work(model, tower)
    assert_same_step(train_step(model, [batch]), plain_step(plain, [batch]))
    assert sum(local_work) <= max_fraction * sum(total_work)


@pytest.mark.parametrize("name", ["nemotron_h_omni", repeat("nemotron_h_omni_video")])
@on_ranks(2)
def test_nemotron_omni_shares_its_vision_tower(name):
    check_shared(name, "vision_model", FAMILIES[name].batch(0, 61), 0.6)


@on_ranks(3)
def test_an_audio_projector_is_shared_with_its_tower():
    with mock.patch.object(towers, "warn_once") as warn:
        check_shared("qwen2_audio", "multi_modal_projector", FAMILIES["qwen2_audio"].batch(0, 61), 0.34)
    warn.assert_not_called()


def mix_items(x):
    return x - x.mean(0)


@pytest.mark.parametrize(("name", "layer"), [("llava", "linear_1"), ("qwen2_audio", "linear")])
@on_ranks(2)
def test_a_hook_or_an_assigned_forward_may_mix_the_items(name, layer):
    def hooked(attention):
        model = FAMILIES[name].build(attention)
        getattr(model.model.multi_modal_projector, layer).register_forward_pre_hook(lambda _, args: mix_items(*args))
        return model

    def assigned(attention):
        model = FAMILIES[name].build(attention)
        original = model.model.multi_modal_projector.forward
        model.model.multi_modal_projector.forward = functools.wraps(original)(lambda x: original(mix_items(x)))
        return model

    for build in (hooked, assigned):
        check(build, [FAMILIES[name].batch(seed, 61) for seed in range(2)])


@on_ranks(2)
def test_features_of_different_shapes_raise_on_every_rank():
    def by_image(arguments):
        return Items([1] * 3, lambda start, stop: {"pixel_values": arguments["pixel_values"][start:stop]})

    register_family("gemma3", Family(towers={"get_image_features": by_image}))
    model = FAMILIES["gemma3"].build()
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, out: out[:, : len(out)])
    with pytest.raises(ValueError, match="differ in shape"):
        train_step(model, [FAMILIES["gemma3"].batch(0, 61)])


@on_ranks(2)
def test_one_video_is_split_by_frames():
    ids = torch.tensor([[*[START, VIDEO, VIDEO, END] * 6, *range(10, 20)]])
    batch = {
        "input_ids": ids, "labels": ids.masked_fill(ids > 240, -100), "mm_token_type_ids": 2 * (ids == VIDEO),
        "pixel_values_videos": torch.randn(48, 96, generator=torch.Generator().manual_seed(0)),
        "video_grid_thw": torch.tensor([[6, 2, 4]]),
    }  # fmt: skip
    check_shared("qwen3_vl", "visual", batch, 0.5)


def images_at(*starts):
    """Return a batch for LLaVA whose first sequence has images at these offsets. The second has none."""
    batch = text(40, rows=2)
    for start in starts:
        batch["input_ids"][0, start : start + 9] = IMAGE
        batch["labels"][0, start : start + 9] = -100
    return batch | {"pixel_values": torch.randn(len(starts), 3, 12, 12, generator=torch.Generator().manual_seed(0))}


@on_ranks(4)
def test_media_anywhere_in_a_sequence_and_fewer_items_than_ranks():
    check("llava", [images_at(0), images_at(0, 15, 31), images_at(9, 31)])


@pytest.mark.parametrize("training", ["trainable", repeat("frozen"), repeat("lora")])
@on_ranks(4)
def test_a_replica_without_media(training):
    family = FAMILIES["qwen2_5_omni_thinker"]

    def build(attention):
        model = family.build(attention)
        for tower in family.towers:
            getattr(model.model, tower).requires_grad_(training != "frozen")
        return with_lora(model) if training == "lora" else model

    batches = [family.batch(seed, 61, media=seed in (0, 3)) for seed in range(4)]
    check(build, batches, dp=2, args={"activation_checkpointing": True})
    trainer = make_trainer(
        build(None), batches, dp=2, args={"per_device_eval_batch_size": 1, "label_names": ["labels"]}
    )
    with torch.no_grad():
        want = sum(build("eager").eval()(**batch).loss.item() for batch in batches) / 4
    assert trainer.evaluate([0, 1, 2, 3])["eval_loss"] == pytest.approx(want, rel=1e-5)


@on_ranks(4)
def test_predictions_for_batches_with_and_without_media():
    family = FAMILIES["llava"]
    batches = [images_at(3), text(40, rows=2)]
    trainer = make_trainer(family.build(), batches, dp=2, args={"per_device_eval_batch_size": 2})
    trainer.data_collator = lambda ids: batches[ids[0] // 2]
    with torch.no_grad():
        want = torch.cat([family.build().eval()(**batch).logits for batch in batches])
    torch.testing.assert_close(torch.as_tensor(trainer.predict([0, 1, 2, 3]).predictions[0]), want)


@on_ranks(4)
def test_an_adamw_step_without_media_leaves_the_towers_alone():
    family = FAMILIES["nemotron_h_omni"]
    model = family.build()
    batches = [family.batch(seed, 61, media=False) for seed in range(2)]
    make_trainer(model, batches, dp=2, args={"optim": "adamw_torch", "weight_decay": 0.5}).train()
    before = weights(family.build("eager"))
    after = weights(model)
    changed = {name.split(".")[0] for name in after if not after[name].equal(before[name])}
    assert changed == {"language_model"}, changed


@pytest.mark.parametrize("cp", [repeat(2), 3])
@on_ranks()
def test_batch_norm_statistics_equal_those_of_one_process(cp):
    """There are two clips, so a third rank has none."""
    family = FAMILIES["nemotron_h_omni"]
    model = family.build()
    plain = family.build("eager")
    batch = family.batch(0, 61)
    total_work = record_work(plain, "audio_tower")
    local_work = record_work(model, "audio_tower")
    assert_same_step(train_step(model, [batch]), plain_step(plain, [batch]))
    assert_same_tensors(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert sum(local_work) <= 0.6 * sum(total_work)


@on_ranks(2)
def test_batch_norm_in_evaluation_mode_later_in_the_step():
    class AlsoEvaluates(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss = super().compute_loss(model, dict(inputs), **kwargs)
            with torch.no_grad():
                losses.append(model.eval()(**inputs).loss)
            model.train()
            return loss

    losses = []
    family = FAMILIES["nemotron_h_omni"]
    plain = family.build("eager")
    batch = family.batch(0, 61)
    assert_same_step(train_step(family.build(), [batch], kind=AlsoEvaluates), plain_step(plain, [batch]))
    assert losses[0].item() == pytest.approx(plain.eval()(**batch).loss.item(), rel=LOSS_TOLERANCE)


@on_ranks(2)
def test_a_batch_norm_tower_in_bf16_is_as_on_one_process_in_bf16():
    """Compare the tower's gradient as one vector, because a bias before BatchNorm gets only rounding error.

    One process in bf16 is itself about 0.4 from fp32. The fp32 tests check each parameter.
    """

    def tower_gradient(step):
        _, gradients = step
        return torch.cat([gradients[name].float().flatten() for name in sorted(gradients) if "audio_tower" in name])

    family = FAMILIES["nemotron_h_omni"]
    errors = []
    for seed in range(8):
        model = family.build()
        plain = family.build("eager")
        batch = family.batch(seed, 61)
        for module in plain.modules():  # as FSDP2 casts; BatchNorm must match its statistics
            for parameter in module.parameters(recurse=False):
                rounded = parameter.data.bfloat16()
                parameter.data = rounded.float() if isinstance(module, torch.nn.BatchNorm1d) else rounded
        with torch.autocast("cpu", torch.bfloat16):
            want = tower_gradient(plain_step(plain, [batch]))
        got = tower_gradient(train_step(model, [batch], args={"bf16": True}))
        errors.append((got - want).norm() / want.norm())
    assert torch.stack(errors).median() < 0.1, errors


@on_ranks(4)
def test_placeholders_that_do_not_match_raise_on_every_rank():
    bad = images_at(0, 15)
    bad["input_ids"][0, 0] = 7
    with pytest.raises(ValueError, match="do not match"):
        make_trainer(FAMILIES["llava"].build(), [images_at(3), bad], dp=2).train()


@pytest.mark.parametrize("kind", ["activation_checkpointing", "gradient_checkpointing"])
@on_ranks(2)
def test_a_frozen_tower_keeps_no_activations(kind):
    model = FAMILIES["llava"].build()
    requires_grad = []
    model.model.vision_tower.requires_grad_(False)
    model.model.vision_tower.register_forward_hook(lambda _, __, out: requires_grad.append(out[0].requires_grad))
    train_step(model, [images_at(0, 15)], args={kind: True})
    assert requires_grad == [False]


@on_ranks(2)
def test_a_tower_that_runs_in_full_draws_the_same_dropout_masks_on_every_rank():
    model = FAMILIES["qwen2_audio"].build()
    outputs = []
    model.model.audio_tower.dropout = 0.5
    model.model.audio_tower.register_forward_hook(lambda _, __, out: outputs.append(out[0].detach()))
    trainer = make_trainer(model, [FAMILIES["qwen2_audio"].batch(0, 61)], args={"max_steps": 2, "learning_rate": 0.0})
    torch.manual_seed(rank())
    with mock.patch.object(towers, "try_splitter", return_value=None):  # every trial fails
        trainer.train()
    outputs_by_rank = [None, None]
    torch.distributed.all_gather_object(outputs_by_rank, outputs)
    torch.testing.assert_close(*outputs_by_rank, rtol=0, atol=0)
    assert not outputs[0].equal(outputs[1])


@on_ranks(2)
def test_mrope_positions_are_computed_once_while_the_tower_runs():
    model = FAMILIES["qwen3_vl"].build()
    order = []
    original = model.model.get_rope_index

    @functools.wraps(original)
    def get_rope_index(**kwargs):
        order.append("rope")
        return original(**kwargs)

    model.model.get_rope_index = get_rope_index
    model.model.visual.register_forward_pre_hook(lambda *_: order.append("tower"))
    train_step(model, [FAMILIES["qwen3_vl"].batch(0, 61)])
    assert order == ["tower", "rope", "tower"], order


@on_ranks(2)
def test_a_step_uses_the_faster_rotary_embedding():
    model = FAMILIES["qwen3_vl"].build()
    file = importlib.import_module(type(model).__module__)
    original = getattr(file, ROTARY_FUNCTION)
    used = []
    model.model.visual.blocks[0].attn.register_forward_pre_hook(lambda *_: used.append(getattr(file, ROTARY_FUNCTION)))
    train_step(model, [FAMILIES["qwen3_vl"].batch(0, 61)])
    assert used and original not in used
    assert getattr(file, ROTARY_FUNCTION) is original
