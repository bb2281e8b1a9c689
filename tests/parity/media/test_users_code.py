"""The user's hooks, wrappers and losses, in and around the towers."""

import pytest
import torch
from harness import (
    assert_same_step,
    check,
    gradients,
    on_ranks,
    plain_step,
    rank,
    repeat,
    run,
    thresholds,
    train_step,
    with_lora,
)
from peft.helpers import rescale_adapter_scale
from videos import as_on_a_gpu, video
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer

QWEN = FAMILIES["qwen3_vl"]
LLAVA = FAMILIES["llava"]
PIXELS = "pixel_values_videos"
VALUES_PER_FRAME = 16 * 96  # of `video`


def check_loss(build, batch, loss_of, **kwargs):
    """Assert that a step with the loss `loss_of(model, batch)` equals one process's."""

    class CustomLossTrainer(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, dict(inputs))

    plain = build("eager")
    loss = loss_of(plain, batch)
    loss.backward()
    got = train_step(build(None), [batch], kind=CustomLossTrainer, **kwargs)
    assert_same_step(got, (loss.item(), gradients(plain)))


@pytest.mark.parametrize("ranks", [1, 3])
def test_features_have_an_entry_for_each_video(ranks):
    run(ranks, check_a_loss_that_pools_each_video)


def check_a_loss_that_pools_each_video():
    class Pooling(type(QWEN.build())):
        def forward(self, input_ids=None, labels=None, **kwargs):
            output = super().forward(input_ids=input_ids, labels=labels, **kwargs)
            videos = self.get_video_features(kwargs[PIXELS], kwargs["video_grid_thw"]).pooler_output
            assert list(map(len, videos)) == [24, 8]
            output.loss = output.loss + 100 * sum(x.mean(0).square().mean() for x in videos)
            return output

    def build(attention):
        model = QWEN.build(attention)
        model.__class__ = Pooling
        return model

    batch = video(8) | {"video_grid_thw": torch.tensor([[6, 4, 4], [2, 4, 4]])}
    check(build, [batch], options=thresholds(tower_chunk_values=2 * VALUES_PER_FRAME))


@pytest.mark.parametrize("reentrant", [True, repeat(False)])
@on_ranks(2)
def test_a_prompt_that_a_hook_adds_in_a_frozen_tower_gets_its_gradient(reentrant):
    def build(attention):
        model = LLAVA.build(attention)
        tower = model.model.vision_tower.requires_grad_(False)
        model.prompt = torch.nn.Parameter(torch.linspace(0, 1, tower.config.hidden_size))
        mlp = next(x for name, x in tower.named_modules() if name.endswith("layers.0.mlp"))
        mlp.register_forward_hook(lambda _, __, output: output + model.prompt)
        return model

    args = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    check(build, [LLAVA.batch(0, 61)], args=args)


@on_ranks(2)
def test_chunks_of_frames_and_of_tokens_are_recomputed_with_the_lora_scale_of_their_forward():
    def loss_of(model, batch):
        with rescale_adapter_scale(model, 4.0):
            return model(**batch).loss

    options = thresholds(tower_chunk_values=VALUES_PER_FRAME) | {"mlp_chunk_tokens": 8}
    check_loss(lambda attention: with_lora(QWEN.build(attention)), video(8), loss_of, options=options)


@pytest.mark.parametrize("on_host", [False, True])
@on_ranks(2)
def test_the_gradient_of_the_pixels_is_complete_on_every_rank(on_host):
    def adversarial(model, batch):
        pixels = batch[PIXELS].detach().requires_grad_()
        (grad,) = torch.autograd.grad(model(**batch | {PIXELS: pixels}).loss, pixels)
        return model(**batch | {PIXELS: batch[PIXELS] + 10 * grad / grad.norm()}).loss

    if on_host:
        as_on_a_gpu()
    check_loss(QWEN.build, video(4), adversarial)


@on_ranks(2)
def test_a_wrapper_in_a_tower_on_the_first_rank_alone():
    model = LLAVA.build()
    batches = [LLAVA.batch(0, 61)]
    if rank() == 0:
        linear = model.model.multi_modal_projector.linear_1
        linear.forward = lambda x, original=linear.forward: original(x)
    assert_same_step(train_step(model, batches), plain_step(LLAVA.build("eager"), batches))


@on_ranks(2)
def test_an_error_between_batch_norms_reaches_every_rank():
    def fail_on_second_rank(*_):
        if rank() == 1:
            raise ValueError("a bad clip")

    family = FAMILIES["nemotron_h_omni"]
    model = family.build()
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm1d)]
    norms[-1].register_forward_pre_hook(fail_on_second_rank)
    with pytest.raises(ValueError, match="a bad clip"):
        train_step(model, [family.batch(0, 61)])
