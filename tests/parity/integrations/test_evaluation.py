"""Evaluation and counters: one script gives the same numbers with `Trainer` on one process and with ours on several."""

import pytest
import torch
from harness import both_ways, examples_of, logs, make_trainer, on_ranks, pad_examples, repeat, text, weights
from zoo import FAMILIES

from hf_cp_trainer import PackingCollator


def without_timings(metrics):
    return {key: value for key, value in metrics.items() if not key.endswith(("runtime", "per_second", "_time"))}


def predict_seven_rows(job, trained):
    def metrics(output):
        return {"rows": len(output.label_ids), "sum": int(output.predictions[output.label_ids != -100].sum())}

    rows = examples_of(7)
    args = job.arguments(max_steps=2, per_device_eval_batch_size=2)
    trainer = job.kind()(FAMILIES["llama"].build(), args, pad_examples, examples_of(4))
    if trained:
        trainer.train()
    labelled = trainer.predict(rows)
    plain = trainer.predict([{"input_ids": row["input_ids"]} for row in rows])
    assert len(plain.predictions) == 7 and plain.label_ids is None
    trainer.compute_metrics = metrics
    trainer.preprocess_logits_for_metrics = lambda logits, _: logits.argmax(-1)
    return (
        labelled.predictions,
        labelled.label_ids,
        without_timings(labelled.metrics),
        plain.predictions,
        without_timings(trainer.evaluate(rows)),
    )


@pytest.mark.parametrize(("dp", "trained"), [(1, False), repeat(2, False), (2, True)])
def test_seven_rows_give_seven_predictions(dp, trained):
    assert both_ways(predict_seven_rows, dp=dp, trained=trained)[-1]["eval_rows"] == 7


def batch_metrics(job):
    seen = []

    def metrics(output, compute_result):
        seen.extend((output.label_ids != -100).sum(1).tolist())
        return {f"length_{row}": length for row, length in enumerate(seen)} if compute_result else {}

    args = job.arguments(batch_eval_metrics=True, per_device_eval_batch_size=2)
    return without_timings(
        job.kind()(FAMILIES["llama"].build(), args, pad_examples, compute_metrics=metrics).evaluate(examples_of(7))
    )


def test_batch_eval_metrics():
    assert "eval_length_6" in both_ways(batch_metrics, dp=2)


def one_epoch(job, name="llama", **args):
    settings = {"max_steps": -1, "num_train_epochs": 1, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    args = job.arguments(**settings, include_num_input_tokens_seen="non_padding", **args)
    trainer = job.kind()(FAMILIES[name].build(), args, pad_examples, examples_of(16, lambda row: 31))
    metrics = trainer.train().metrics
    throughput = metrics["train_samples_per_second"] / metrics["train_steps_per_second"]
    return trainer.state.global_step, round(throughput), logs(trainer), weights(trainer.model)


@pytest.mark.parametrize(("cp", "dp"), [(2, 2), repeat(3, 1)])
def test_steps_tokens_loss_norm_and_clipping(cp, dp):
    steps, examples_per_step, history, _ = both_ways(one_epoch, cp, dp)
    assert (steps, examples_per_step) == (4, 4) and history[0]["grad_norm"] > 0.5


@on_ranks(2)
def test_two_steps_of_31_tokens_are_62():
    trainer = make_trainer(
        FAMILIES["llama"].build(), [text(31)], args={"max_steps": 2, "include_num_input_tokens_seen": "all"}
    )
    trainer.train()
    assert trainer.state.num_input_tokens_seen == 62


@pytest.mark.parametrize("name", [repeat("llama"), "qwen3_vl", "qwen2_audio"])
@on_ranks(2)
def test_a_step_without_labelled_tokens_leaves_the_weights_finite(name):
    model = FAMILIES[name].build()
    batch = FAMILIES[name].batch(0, 61)
    batch["labels"][:] = -100
    make_trainer(model, [batch], args={"optim": "adamw_torch"}).train()
    assert all(torch.isfinite(x).all() for x in weights(model).values())


def predict_in_batches(job, packed):
    args = job.arguments(per_device_eval_batch_size=2, accelerator_config={"even_batches": packed})
    trainer = job.kind()(FAMILIES["llama"].build(), args, PackingCollator() if packed else pad_examples)
    return trainer.predict(examples_of(5)).label_ids[:, 1:20]


@pytest.mark.parametrize("packed", [False, True])
def test_packed_or_uneven_batches_are_predicted_once(packed):
    assert len(both_ways(predict_in_batches, dp=2, packed=packed)) == (3 if packed else 5)
