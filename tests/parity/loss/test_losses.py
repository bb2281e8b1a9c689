"""Losses other than the standard one, each against the same script on one stock process."""

import pytest
import torch
import transformers
from harness import (
    HeadWork,
    assert_same_step,
    both_ways,
    check,
    examples_of,
    fit,
    gradients,
    logs,
    make_trainer,
    on_ranks,
    outcome,
    pad_examples,
    plain_step,
    rank,
    repeat,
    run,
    text,
    thresholds,
    train_step,
    weights,
    with_lora,
)
from torch.nn import functional as F
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.loss.logits import evaluate
from hf_cp_trainer.verification.ranks import RankError


def token_losses(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def train(job, way):
    kind = job.kind()
    args = {}
    kwargs = {}
    model = FAMILIES["llama"].build()
    if way == "compute_loss_func":
        kwargs["compute_loss_func"] = lambda out, labels, num_items_in_batch: (
            token_losses(out.logits, labels).square().sum() / num_items_in_batch
        )
    elif way == "label smoothing":
        args["label_smoothing_factor"] = 0.2
    elif way == "NEFTune":
        args["neftune_noise_alpha"] = 5.0
    elif way == "classification":
        torch.manual_seed(0)
        model = transformers.LlamaForSequenceClassification(model.config)
    else:

        class Own(kind):
            loss_is_scaled_for_ga = False if way == "hidden states" else None

            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                if way == "calls super":
                    loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
                    assert output.logits.shape[:2] == inputs["labels"].shape
                    return (2 * loss, output) if return_outputs else 2 * loss
                output = model(**inputs, output_hidden_states=True)
                loss = output.loss + sum(x.square().mean() for x in output.hidden_states)
                return (loss, output.logits) if return_outputs else loss

        kind = Own

    def collate(rows):
        batch = pad_examples(rows)
        return batch | {"labels": batch["input_ids"][:, 0] % 2} if way == "classification" else batch

    rows = examples_of(8, lambda row: 29)
    args = job.arguments(max_steps=2, gradient_accumulation_steps=2, per_device_eval_batch_size=2, **args)
    trainer = kind(model, args, collate, rows, **kwargs)
    trainer.train()
    trainer.evaluate(rows)
    return logs(trainer), weights(model)


@pytest.mark.parametrize(
    "way", ["compute_loss_func", "label smoothing", "calls super", "hidden states", "classification"]
)
@pytest.mark.parametrize(("cp", "dp"), [repeat(3, 1), (2, 2)])
def test_other_losses(way, cp, dp):
    both_ways(train, cp, dp, way=way)


def test_neftune():
    both_ways(train, way="NEFTune")


@on_ranks(2)
def test_liger_keeps_the_chunked_loss():
    """Liger's kernels need a GPU, so all are off here but the fused loss, which is the one that we must replace."""
    pytest.importorskip("liger_kernel")
    kernels = {"rope": False, "rms_norm": False, "swiglu": False, "fused_linear_cross_entropy": True}
    check("llama", [text(61)], args={"use_liger_kernel": True, "liger_kernel_config": kernels})


@pytest.mark.parametrize(("cp", "dp"), [(3, 1), (2, 2)])
@on_ranks()
def test_the_ranks_share_the_heads_work_on_an_answer_that_one_of_them_holds(cp, dp):
    """A second replica's labels are even already, so that it moves none."""
    batches = [text(96, seed) for seed in range(dp)]
    batches[0]["labels"][:, :-12] = -100
    with HeadWork() as work:
        got = train_step(FAMILIES["llama"].build(), batches, dp=dp, options=thresholds(head_imbalance_tokens=2))
    assert_same_step(got, plain_step(FAMILIES["llama"].build("eager"), batches))
    assert work.tokens == 12 // cp or rank() >= cp


@on_ranks(2)
def test_labels_that_a_loss_masks_differently_on_each_rank_are_the_first_ones():
    def masked(batch, position):
        return batch | {"labels": batch["labels"].index_fill(1, torch.tensor(position), -100)}

    class Masking(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**masked(inputs, 95 - 11 * rank())).loss

    batch = text(96)
    batch["labels"][:, :-12] = -100
    got = train_step(FAMILIES["llama"].build(), [batch], kind=Masking, options=thresholds(head_imbalance_tokens=2))
    assert_same_step(got, plain_step(FAMILIES["llama"].build("eager"), [masked(batch, 95)]))


@on_ranks(2)
def test_a_hook_on_the_head_on_the_first_rank_alone():
    def mean_loss(output, labels, **_):
        return token_losses(output.logits, labels).mean()

    model = FAMILIES["llama"].build()
    if rank() == 0:
        model.lm_head.register_forward_hook(lambda *_: None)
    got = train_step(model, [text(61)], compute_loss_func=mean_loss)
    assert_same_step(got, plain_step(FAMILIES["llama"].build("eager"), [text(61)]))


@pytest.mark.parametrize("name", ["llama", "qwen3_vl"])
@on_ranks(2)
def test_label_smoothing_teaches_the_next_token(name):
    batches = [text(61)]
    got = train_step(with_lora(FAMILIES[name].build()), batches, args={"label_smoothing_factor": 1e-9})
    assert_same_step(got, plain_step(with_lora(FAMILIES[name].build("eager")), batches))


def collected_by_a_hook(path):
    """Return a trainer class whose loss has a term from a temporary hook on that module, and that loss."""

    def loss_of(model, inputs):
        seen = []
        with model.get_submodule(path).register_forward_hook(lambda _, __, output: seen.append(output)):
            loss = model(**inputs).loss
        return loss + seen[0].square().mean()

    class Own(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, dict(inputs))

    return Own, loss_of


HOOKED = ("model.language_model.layers.0.mlp.up_proj", "model.multi_modal_projector.linear_1")


@on_ranks(2)
def test_a_loss_from_what_a_hook_collects_is_refused():
    for path in HOOKED:
        model = FAMILIES["llava"].build()
        before = weights(model)
        with pytest.raises(ValueError, match="sees only one rank's share"):
            train_step(model, [FAMILIES["llava"].batch(0, 61)], kind=collected_by_a_hook(path)[0])
        torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


@on_ranks(1)
def test_on_one_rank_that_loss_is_right_although_chunks_are_asked_for():
    options = thresholds(tower_chunk_values=1) | {"mlp_chunk_tokens": 8}
    for path in HOOKED:
        kind, loss_of = collected_by_a_hook(path)
        batch = FAMILIES["llava"].batch(0, 61)
        plain = FAMILIES["llava"].build("eager")
        loss = loss_of(plain, batch)
        loss.backward()
        got = train_step(FAMILIES["llava"].build(), [batch], kind=kind, options=options)
        assert_same_step(got, (loss.item(), gradients(plain)))


def failing_teacher():
    def fail(*_):
        if rank() == 1 and trainer.state.global_step == 1:
            raise ValueError("a fault on one rank")

    class Own(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **_):
            return F.mse_loss(model(**inputs).logits, self.teacher(inputs["input_ids"]).logits)

    trainer = make_trainer(FAMILIES["llama"].build(), [text(30)], kind=Own, args={"max_steps": 2})
    trainer.teacher = FAMILIES["llama"].build().requires_grad_(False)
    trainer.teacher.model.layers[0].register_forward_pre_hook(fail)
    trainer.teacher.model.layers[0].register_forward_pre_hook(
        lambda _, args: seen.append(args[0].shape[1]), prepend=True
    )
    seen = []
    try:
        trainer.train()
    finally:
        assert 30 not in seen, "it ran again unsplit"


def test_a_teachers_error_on_one_rank_ends_the_job():
    with pytest.raises(RankError, match=r"^ValueError: a fault on one rank"):
        run(2, failing_teacher)


def with_second_models(job, kind):
    class Own(job.kind()):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.helpers = {"teacher": teacher}

        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                cache = teacher(inputs["input_ids"], use_cache=True).past_key_values if kind == "continues" else None
                options = {"past_key_values": cache} if cache else {"output_attentions": kind == "asks for attention"}
                teacher_output = self.helpers["teacher"](inputs["input_ids"], **options)
            loss = F.mse_loss(model(**inputs).logits, teacher_output.logits)
            return loss + sum(x.mean() for x in teacher_output.attentions or ())

    teacher = FAMILIES["qwen3_next" if kind == "hybrid" else "llama"].build("eager")
    seen = []
    if kind == "mixes tokens":
        teacher.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + x.roll(1, 1))
    teacher.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    result = outcome(fit(job, FAMILIES["llama"].build(), kind=Own, rows=examples_of(8, lambda _: 24)))
    assert seen[-1] == (12 if job.ours and kind == "hybrid" else 24), seen
    return result


@pytest.mark.parametrize("kind", ["hybrid", "asks for attention", "mixes tokens", "continues"])
def test_a_second_model_is_split_if_it_can_be_and_else_runs_unsplit(kind):
    both_ways(with_second_models, kind=kind)


def predictions(job):
    """The replicas' batches differ in length, so `Trainer` pads the logits. The last ones differ in size too."""

    def best_tokens(logits, labels):
        return torch.stack([sequence.argmax(-1) for sequence in logits]).where(labels != -100, -100)

    trainer = job.kind()(FAMILIES["gemma2"].build(), job.arguments(per_device_eval_batch_size=2), pad_examples)
    trainer.preprocess_logits_for_metrics = best_tokens
    found = trainer.predict(examples_of(7)).predictions
    assert not evaluate._ANNOUNCED
    return found


def test_logits_stay_sharded_for_metrics():
    both_ways(predictions, dp=2)
