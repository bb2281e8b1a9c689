"""`class X(ContextParallelTrainer, SomeTrlTrainer)` logs and learns what TRL's own trainer does on one process."""

import datasets
import peft
import PIL.Image
import pytest
import tiny
import torch
import trl
from harness import arguments, both_ways, logs, on_ranks, weights
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer


def turn(role, seed, length):
    return [{"role": role, "content": tiny.sentence(seed, length)}]


def metrics(trainer, *counts):
    """Leave out the counts that include padding, which differs when replicas pad their own rows."""
    return [{key: x for key, x in log.items() if key not in ("total_flos", *counts)} for log in logs(trainer)]


def sft(job, way, evaluate):
    rows = [{"messages": turn("user", i, 5 + i) + turn("assistant", -i, 9)} for i in range(8)]
    name, processor, args = "llama", tiny.tokenizer(), {}
    if way == "images":
        name, processor = "llava", tiny.llava_processor()
        rows = [row | {"images": [PIL.Image.new("RGB", (12, 12), (30 * i, 0, 99))]} for i, row in enumerate(rows)]
    elif way == "packing":
        args = {"packing": True, "max_length": 48}
    args = job.arguments(kind=trl.SFTConfig, max_steps=2, gradient_accumulation_steps=1 + (way != "packing"), **args)
    data = datasets.Dataset.from_list(rows)
    trainer = job.kind(trl.SFTTrainer)(FAMILIES[name].build(), args, train_dataset=data, processing_class=processor)
    assert trainer.args.packing == (way == "packing")
    trainer.train()
    if evaluate:
        trainer.evaluate(trainer.train_dataset)
    return metrics(trainer, *["num_tokens"] * (way == "packing" and not evaluate)), weights(trainer.model)


@pytest.mark.parametrize(
    ("way", "cp", "dp"), [("packing", 2, 1), ("packing", 2, 2), ("images", 3, 1), ("images", 2, 2)]
)
def test_sft(way, cp, dp):
    assert "mean_token_accuracy" in both_ways(sft, cp, dp, way=way, evaluate=dp == 1)[0][0]


def dpo(job, way):
    rows = [
        {
            "prompt": turn("user", i, 5 + i),
            "chosen": turn("assistant", -i, 9),
            "rejected": turn("assistant", 3 * i, 4 + i),
        }
        for i in range(6)
    ]
    model, kwargs = FAMILIES["llama"].build(), {}
    if way == "lora":
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    else:
        kwargs["ref_model"] = FAMILIES["llama"].build(rms_norm_eps=0.01)
    args = job.arguments(
        kind=trl.DPOConfig, max_steps=3, precompute_ref_log_probs=way == "precompute", learning_rate=0.002
    )
    data = datasets.Dataset.from_list(rows)
    trainer = job.kind(trl.DPOTrainer)(
        model,
        args=args,
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tiny.tokenizer(),
        **kwargs,
    )
    seen = []
    if way == "reference":
        trainer.ref_model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    trainer.train()
    trainer.evaluate()
    assert not (seen and job.ours) or max(seen) <= 14, "the reference model was not sharded"
    return metrics(trainer), weights(trainer.model)


@pytest.mark.parametrize(("way", "cp", "dp"), [("reference", 3, 1), ("precompute", 2, 2), ("lora", 2, 1)])
def test_dpo(way, cp, dp):
    assert "rewards/margins" in both_ways(dpo, cp, dp, way=way)[0][0]


@on_ranks(2)
def test_trainers_that_generate_and_wrong_base_orders_are_refused():
    with pytest.raises(ValueError, match="GRPOTrainer generates text"):
        type("Long", (ContextParallelTrainer, trl.GRPOTrainer), {})(FAMILIES["llama"].build(), args=arguments())
    with pytest.raises(TypeError, match="List `ContextParallelTrainer` first"):
        type("Long", (trl.SFTTrainer, ContextParallelTrainer), {})(
            FAMILIES["llama"].build(), arguments(kind=trl.SFTConfig), processing_class=tiny.tokenizer(),
            train_dataset=datasets.Dataset.from_list([{"text": "w10 w11"}]),
        )  # fmt: skip
