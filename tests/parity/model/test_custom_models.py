"""The user's own code in a model: subclasses, wrappers, hooks and replaced parts."""

import copy

import pytest
import torch
import transformers
from harness import (
    assert_same_step,
    both_ways,
    check,
    examples_of,
    gradients,
    logs,
    make_trainer,
    on_ranks,
    pad_examples,
    plain_step,
    text,
    train_step,
    weights,
)
from torch import nn
from torch.nn import functional as F
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer

LLAMA = FAMILIES["llama"]


def build_as(model_class, attention=None):
    """Return a seeded model of this class, with the small Llama's config."""
    config = LLAMA.build(attention).config
    torch.manual_seed(0)
    return model_class(config)


class MasksLabels(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return super().forward(input_ids, attention_mask, labels=labels.masked_fill(labels % 2 == 0, -100))


class AddsATerm(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        output = super().forward(input_ids, attention_mask, labels=labels)
        output.loss = output.loss + self.lm_head.weight.square().mean()
        return output


class ReadsLossMask(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, loss_mask=None):
        logits = F.linear(self.model(input_ids, attention_mask)[0], self.lm_head.weight)
        losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
        return {"loss": (losses * loss_mask[:, 1:]).sum() / loss_mask.sum(), "logits": logits}


class Tagger(nn.Module):
    """A wrapper whose labels are `[batch, classes]`."""

    def __init__(self, config):
        super().__init__()
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.model(input_ids, attention_mask).logits[:, 9, :3]
        return {"loss": F.binary_cross_entropy_with_logits(logits, labels), "logits": logits}


def train_and_evaluate(job, model_class):
    def collate(rows):
        batch = pad_examples(rows)
        if model_class is Tagger:
            batch["labels"] = (batch["input_ids"][:, :3] % 2).float()
        if model_class is ReadsLossMask:
            batch["loss_mask"] = (batch["input_ids"] % 3 > 0).long()
        return batch

    model = build_as(model_class)
    rows = examples_of(8)
    trainer = job.kind()(model, job.arguments(max_steps=2, gradient_accumulation_steps=2), collate, rows)
    trainer.train()
    trainer.evaluate(rows)
    return logs(trainer), weights(model)


@pytest.mark.parametrize("model_class", [MasksLabels, AddsATerm, ReadsLossMask, Tagger])
def test_a_forward_with_its_own_loss_is_scaled_as_by_trainer(model_class):
    both_ways(train_and_evaluate, model_class=model_class)


class PassesThrough(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return super().forward(input_ids, attention_mask, labels=labels)


class MergesWithoutReadingGain(transformers.LlamaForCausalLM):
    def prepare_model_inputs_for_cp(self, input_ids, **_):
        return {"inputs_embeds": self.model.embed_tokens(input_ids)}

    def forward(self, inputs_embeds=None, labels=None, gain=None, input_ids=None):
        embeds = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        return super().forward(inputs_embeds=embeds if gain is None else embeds * gain, labels=labels)


@on_ranks(2)
def test_a_forward_that_keeps_the_standard_loss_gets_the_steps_mean():
    check(lambda attention: build_as(PassesThrough, attention), [text(9), text(40, 1)])


@on_ranks(2)
def test_a_tensor_that_the_merge_did_not_read_reaches_forward():
    check(
        lambda attention: build_as(MergesWithoutReadingGain, attention),
        [text(30) | {"gain": torch.linspace(0.5, 2, 64)}],
    )


@on_ranks(2)
def test_a_model_that_was_wrapped_by_torch_compile():
    got = train_step(torch.compile(LLAMA.build(), backend="eager"), [text(30)])
    assert_same_step(got, plain_step(LLAMA.build(), [text(30)]))


class MixesInTraining(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x - x.mean(1, keepdim=True) if self.training else x)


@on_ranks(2)
def test_mixing_in_a_hook_or_only_in_training_is_refused():
    def mix(module, args, output):
        return output + output.roll(1, 1)

    def mix_in_place(module, args, output):
        output += output.roll(1, 1)

    wrapped, hooked, hooked_in_place = (LLAMA.build() for _ in range(3))
    wrapped.model.layers[1].mlp = MixesInTraining(wrapped.model.layers[1].mlp)
    hooked.model.layers[1].mlp.register_forward_hook(mix)
    hooked_in_place.model.layers[1].mlp.register_forward_hook(mix_in_place)
    for model in (wrapped, hooked, hooked_in_place):
        with pytest.raises(ValueError, match="mixes tokens"):
            train_step(model, [text(20)])


@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks(2)
def test_a_hook_that_steers_each_token_alone(checkpointing):
    def build(attention):
        model = LLAMA.build(attention)
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: 2 * x + 0.1)
        return model

    check(build, [text(30)], args={"activation_checkpointing": checkpointing})


class MixesImages(MixesInTraining):
    def forward(self, x):
        return self.inner(x - x.mean(0))


@on_ranks(2)
def test_a_projector_that_mixes_images_runs_in_full():
    def build(attention):
        model = FAMILIES["llava"].build(attention)
        model.model.multi_modal_projector = MixesImages(model.model.multi_modal_projector)
        return model

    check(build, [FAMILIES["llava"].batch(0, 61)])


def step_with_loss(model, batch, loss_of):
    """Run one step of a trainer whose loss is `loss_of(model, inputs)`."""

    class CustomLossTrainer(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs)

    return train_step(model, [batch], kind=CustomLossTrainer)


@on_ranks(2)
def test_a_loss_that_calls_the_tower_and_the_embedding_first():
    def loss_of(model, batch):
        features = model.model.vision_tower(batch["pixel_values"]).last_hidden_state
        embeds = model.get_input_embeddings()(batch["input_ids"])
        return model(inputs_embeds=embeds, labels=batch["labels"]).loss + features[..., 0].square().mean()

    plain = FAMILIES["llava"].build("eager")
    batch = FAMILIES["llava"].batch(0, 61)
    loss = loss_of(plain, batch)
    loss.backward()
    assert_same_step(step_with_loss(FAMILIES["llava"].build(), batch, loss_of), (loss.item(), gradients(plain)))


@on_ranks(2)
def test_continuing_from_a_cache_is_refused():
    def loss_of(model, batch):
        cache = model(batch["input_ids"][:, :9], use_cache=True).past_key_values
        return model(batch["input_ids"][:, 9:], past_key_values=cache, labels=batch["labels"][:, 9:]).loss

    with pytest.raises(ValueError, match="got a cache"):
        step_with_loss(LLAMA.build(), text(20), loss_of)


@on_ranks(2)
def test_a_teacher_needs_its_own_config():
    def step(config_of):
        model = LLAMA.build()
        teacher = transformers.LlamaForCausalLM(config_of(model.config))
        return step_with_loss(model, text(20), lambda model, batch: model(**batch).loss + 0 * teacher(**batch).loss)

    with pytest.raises(ValueError, match="deepcopy"):
        step(lambda config: config)
    assert_same_step(step(copy.deepcopy), plain_step(LLAMA.build(), [text(20)]))


@on_ranks(2)
def test_training_step_before_train():
    model = LLAMA.build()
    batch = text(30)
    trainer = make_trainer(model, [batch])
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.training_step(model, batch)
    assert_same_step((loss.item(), gradients(model)), plain_step(LLAMA.build(), [batch]))


def evaluate_in_inference_mode(job, model_class):
    model = build_as(model_class) if model_class else LLAMA.build()
    trainer = job.kind()(model, job.arguments(), pad_examples)
    with torch.inference_mode():
        return trainer.evaluate(examples_of(4))["eval_loss"]


@pytest.mark.parametrize("model_class", [None, PassesThrough, MasksLabels])
def test_evaluation_in_inference_mode(model_class):
    both_ways(evaluate_in_inference_mode, model_class=model_class)
