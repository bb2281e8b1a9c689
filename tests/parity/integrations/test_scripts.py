"""What users' scripts do around the model, each run with stock `Trainer` on one process and with ours."""

import random

import pytest
import torch
import transformers
from harness import Job, both_ways, examples_of, logs, on_ranks, pad_examples, rank, run, text, weights
from torch.nn import functional as F
from transformers.loss.loss_utils import ForCausalLMLoss
from zoo import FAMILIES

LLAMA = FAMILIES["llama"]


def train_and_summarize(job, model, kind=None, rows=None, collate=pad_examples, optimizers=(None, None), **args):
    """Train, and return the logged losses and gradient norms, and the weights."""
    rows = rows or examples_of(4, lambda row: 15 if row % 3 else 40)
    trainer = (kind or job.kind())(model, job.arguments(**args), collate, rows, optimizers=optimizers)
    if any(optimizers):
        trainer.evaluate(rows)
    trainer.train()
    return [(log["loss"], log["grad_norm"]) for log in logs(trainer) if "loss" in log], weights(model)


class Wrapper(torch.nn.Module):
    """Has a tower before its model and a deeper teacher after it, changes the labels, and calls the model twice."""

    def __init__(self):
        super().__init__()
        self.tower = FAMILIES["llava"].build().model.vision_tower.requires_grad_(False)
        self.student = LLAMA.build()
        self.teacher = LLAMA.build(num_hidden_layers=4).requires_grad_(False)

    def forward(self, input_ids, attention_mask, labels):
        answers = labels.masked_fill(torch.arange(labels.shape[1]) < 9, -100)
        loss = self.student(input_ids=input_ids, attention_mask=attention_mask, labels=answers).loss
        unpadded = text(input_ids.shape[1], rows=2)["input_ids"]
        return {"loss": loss + F.mse_loss(self.student(unpadded).logits, self.teacher(unpadded).logits)}


def wrapped_model(job):
    return train_and_summarize(job, Wrapper(), gradient_accumulation_steps=2)


def own_loss_function(job):
    def collate(rows):
        batch = pad_examples(rows)
        kept = (torch.arange(batch["labels"].shape[1]) > 8).expand_as(batch["labels"])
        if job.ours:
            return batch | {"loss_mask": kept}
        return batch | {"labels": batch["labels"].where(kept, -100)}

    model = LLAMA.build()
    model.loss_function = lambda *args, **kwargs: 2 * ForCausalLMLoss(*args, **kwargs)
    return train_and_summarize(job, model, collate=collate)


class Stream(torch.utils.data.IterableDataset):
    """Advances Python's generator on the rank that reads it."""

    def __iter__(self):
        return (row for row in examples_of(16, lambda row: 20) if random.random() < 2)


def own_loader_and_random_masking(job):
    class CustomTrainer(job.kind()):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=pad_examples))

        def compute_loss(self, model, inputs, **_):
            ids = inputs["input_ids"].index_fill(1, torch.tensor(random.sample(range(20), 8)), 3)
            return model(**inputs | {"input_ids": ids}).loss

    return train_and_summarize(job, LLAMA.build(), CustomTrainer, Stream(), max_steps=3)


def adversarial_embeddings(job):
    class CustomTrainer(job.kind()):
        def compute_loss(self, model, inputs, **_):
            embeds = model.get_input_embeddings()(inputs.input_ids)
            probe = embeds.detach().requires_grad_()
            model(inputs_embeds=probe, labels=inputs.labels).loss.backward()
            model.zero_grad()
            return model(inputs_embeds=embeds + probe.grad / probe.grad.norm(), labels=inputs.labels).loss

    return train_and_summarize(
        job, LLAMA.build(), CustomTrainer, collate=lambda rows: transformers.BatchEncoding(pad_examples(rows))
    )


def own_optimizer(job):
    model = LLAMA.build()
    return train_and_summarize(job, model, optimizers=(torch.optim.SGD(model.parameters(), 0.1), None), max_steps=2)


def generation_in_prediction_step(job):
    family = FAMILIES["qwen2_5_vl"]
    generated = []

    class CustomTrainer(job.kind()):
        def prediction_step(self, model, inputs, *_, **__):
            prompt = {key: value for key, value in inputs.items() if key != "labels"}
            generated.append(model.generate(**prompt, max_new_tokens=5, do_sample=False, use_cache=True))
            return None, None, None

    trainer = CustomTrainer(family.build(), job.arguments(), lambda _: family.batch(0, 61), [0, 1])
    trainer.evaluate([0, 1])
    trainer.train()
    trainer.evaluate([0, 1])
    return generated


@pytest.mark.parametrize(
    "script",
    [
        wrapped_model,
        own_loss_function,
        own_loader_and_random_masking,
        adversarial_embeddings,
        own_optimizer,
        generation_in_prediction_step,
    ],
)
def test_script(script):
    both_ways(script)


def without_a_mesh(job):
    return train_and_summarize(job, LLAMA.build(), parallelism_config=None, max_steps=2)


def test_plain_data_parallelism():
    torch.testing.assert_close(run(2, without_a_mesh, Job(2, ours=True))[1], run(1, without_a_mesh, Job())[0])


@on_ranks(2)
def test_ranks_that_call_the_model_with_different_tokens_are_stopped():
    class CustomTrainer(Job(ours=True).kind()):
        def compute_loss(self, model, inputs, **_):
            return model(**text(9, seed=rank())).loss

    with pytest.raises(ValueError, match="different `input_ids`"):
        train_and_summarize(Job(), LLAMA.build(), CustomTrainer)
