"""`class X(ContextParallelTrainer, SomeTrlTrainer)` logs and learns what TRL's own trainer does on one process."""

import datasets
import peft
import PIL.Image
import pytest
import tiny
import torch
import transformers
import trl
from harness import HeadWork, Job, arguments, both_ways, metrics, on, on_ranks, repeat, run, weights
from tiny import turn
from trl.experimental.orpo import ORPOConfig, ORPOTrainer
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.loss.logits import evaluate as logits_evaluation


def sft(job, way, evaluate):
    rows = [{"messages": turn("user", i, 5 + i) + turn("assistant", -i, 9)} for i in range(8)]
    name = "llama"
    processor = tiny.tokenizer()
    args = {}
    if way == "images":
        name = "llava"
        processor = tiny.llava_processor()
        rows = [row | {"images": [PIL.Image.new("RGB", (12, 12), (30 * i, 0, 99))]} for i, row in enumerate(rows)]
    elif way == "packing":
        args = {"packing": True, "max_length": 48}
    accumulation = 1 if way == "packing" else 2
    args = job.arguments(kind=trl.SFTConfig, max_steps=2, gradient_accumulation_steps=accumulation, **args)
    data = datasets.Dataset.from_list(rows)
    trainer = job.kind(trl.SFTTrainer)(FAMILIES[name].build(), args, train_dataset=data, processing_class=processor)
    assert trainer.args.packing == (way == "packing")
    trainer.train()
    if evaluate:
        trainer.evaluate(trainer.train_dataset)
    ignored = ["num_tokens"] if way == "packing" and not evaluate else []
    return metrics(trainer, *ignored), weights(trainer.model)


@pytest.mark.parametrize(
    ("way", "cp", "dp"), [repeat("packing", 2, 1), ("packing", 2, 2), ("images", 3, 1), repeat("images", 2, 2)]
)
def test_sft(way, cp, dp):
    assert "mean_token_accuracy" in both_ways(sft, cp, dp, way=way, evaluate=dp == 1)[0][0]


def pairs():
    answers = [{"chosen": turn("assistant", -i, 9), "rejected": turn("assistant", 3 * i, 4 + i)} for i in range(6)]
    return datasets.Dataset.from_list([{"prompt": turn("user", i, 5 + i)} | x for i, x in enumerate(answers)])


def dpo(job, way):
    model = FAMILIES["llama"].build()
    kwargs = {}
    if "lora" in way:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    else:
        kwargs["ref_model"] = FAMILIES["llama"].build(rms_norm_eps=0.01)
    args = job.arguments(
        kind=trl.DPOConfig, max_steps=3, precompute_ref_log_probs="precompute" in way, learning_rate=0.002
    )
    data = pairs()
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


@pytest.mark.parametrize(
    ("way", "cp", "dp"), [("reference", 3, 1), ("precompute", 2, 2), ("lora", 2, 1), repeat("lora precompute", 2, 1)]
)
def test_dpo(way, cp, dp):
    assert "rewards/margins" in both_ways(dpo, cp, dp, way=way)[0][0]


def train_and_count_head_work(job, name):
    model = FAMILIES["llama"].build()
    data = pairs()
    kwargs = {"processing_class": tiny.tokenizer()}
    if name == "ORPO":
        kind = ORPOTrainer
        config = ORPOConfig
    else:
        kind = getattr(trl, f"{name}Trainer")
        config = getattr(trl, f"{name}Config")
    if name in ("KTO", "DPO"):
        kwargs["ref_model"] = FAMILIES["llama"].build(rms_norm_eps=0.01)
    elif name == "Reward":
        torch.manual_seed(0)
        model = transformers.LlamaForSequenceClassification(FAMILIES["llama"].build(num_labels=1).config)
    elif name == "SFT":
        data = datasets.Dataset.from_list([{"messages": row["prompt"] + row["chosen"]} for row in data])
    args = job.arguments(kind=config, max_steps=2, learning_rate=0.002)
    trainer = job.kind(kind)(model, args=args, train_dataset=data, eval_dataset=data.select(range(4)), **kwargs)
    flops_so_far = []
    trainer.add_callback(on(step_end=lambda *_: flops_so_far.append(work.flops)))
    with HeadWork() as work:
        trainer.train()
    trainer.evaluate()
    assert not logits_evaluation._ANNOUNCED
    return (metrics(trainer), weights(trainer.model)), flops_so_far[1] - flops_so_far[0]


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "ORPO", "Reward"])
def test_each_trainer_equals_one_process_and_shares_the_heads_work(name):
    ((want, one_process_flops),) = run(1, train_and_count_head_work, Job(), name)
    ranks = run(2, train_and_count_head_work, Job(ours=True), name)
    for got, _ in ranks:
        torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-5, check_dtype=False)
    if name != "Reward":  # The ranks run the head once more in backward. So does TRL's own head, which ORPO lacks.
        assert 0 < sum(flops for _, flops in ranks) <= one_process_flops * (4 / 3 if name == "ORPO" else 1)


@on_ranks(2)
def test_wrong_base_orders_and_rollout_workers_are_refused():
    with pytest.raises(TypeError, match="List `ContextParallelTrainer` first"):
        type("Long", (trl.SFTTrainer, ContextParallelTrainer), {})(FAMILIES["llama"].build())
    looping = {"_inner_training_loop": None, "__module__": "trl.trainer.async_grpo_trainer"}
    with pytest.raises(ValueError, match="AsyncTrainer takes its batches from rollout workers"):
        type("Long", (ContextParallelTrainer, type("AsyncTrainer", (transformers.Trainer,), looping)), {})()


@on_ranks(2)
def test_a_reference_that_trl_loads_gets_no_device_map():
    def create(path, **kwargs):
        seen.append(kwargs["device_map"])
        return FAMILIES["llama"].build()

    seen = []
    trl.trainer.dpo_trainer.create_model_from_path = create
    Job(ours=True).kind(trl.DPOTrainer)(
        FAMILIES["llama"].build(),
        args=arguments(kind=trl.DPOConfig),
        train_dataset=pairs(),
        processing_class=tiny.tokenizer(),
    )
    assert seen == [None]
