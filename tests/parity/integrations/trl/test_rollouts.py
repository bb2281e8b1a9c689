"""TRL's trainers that generate, against TRL's own on one process."""

import datasets
import peft
import PIL.Image
import pytest
import tiny
import torch
import transformers
import trl
import vllm_server
from accelerate import ParallelismConfig
from harness import Job, both_ways, metrics, on_ranks, rank, repeat, run, thresholds, weights, world_size
from tiny import turn
from zoo import FAMILIES, IMAGE

from hf_cp_trainer import ContextParallelConfig

LLAMA = FAMILIES["llama"]
NO_ROOM_TO_GATHER = ContextParallelConfig(**thresholds(gathered_policy_share=0))


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def trl_config(job, name, batch_size=4, **changes):
    """TRL's config refuses `cp_size`, so it is set afterwards, as a launcher would."""
    groups = {} if name == "Distillation" else {"num_generations": 2}
    defaults = {"max_steps": 2, "max_completion_length": 6, "learning_rate": 0.002, "parallelism_config": None}
    args = job.arguments(batch_size, kind=getattr(trl, f"{name}Config"), **defaults | groups | changes)
    args.parallelism_config = ParallelismConfig(cp_size=world_size() // job.dp) if job.ours else None
    return args


def build_trainer(job, name, args, model=None, processor=None, images=False, **kwargs):
    rows = [{"prompt": turn("user", i, 5 + i)} for i in range(8)]
    if images:
        rows = [row | {"image": PIL.Image.new("RGB", (12, 12), (30 * i, 0, 99))} for i, row in enumerate(rows)]
    data = datasets.Dataset.from_list(rows)
    kwargs = kwargs if name == "Distillation" else {"reward_funcs": reward} | kwargs
    return job.kind(getattr(trl, f"{name}Trainer"))(
        model or LLAMA.build(), args=args, train_dataset=data, eval_dataset=data.select(range(4)),
        processing_class=processor or tiny.tokenizer(), **kwargs,
    )  # fmt: skip


def lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_alpha=1)


def fixed_rollouts(job, folder, adapters):
    calls = []

    def rollout(prompts, trainer):
        calls.append(len(prompts))
        ids = [trainer.processing_class.encode(prompt[0]["content"]) for prompt in prompts]
        completions = [vllm_server.completion(prompt, number % 2) for number, prompt in enumerate(ids)]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)  # TRL loads the reference from there
    args = trl_config(job, "GRPO", beta=0.1, num_iterations=2, max_steps=4, gradient_accumulation_steps=2)
    trainer = build_trainer(job, "GRPO", args, model, rollout_func=rollout, peft_config=lora() if adapters else None)
    trainer.train()
    trainer.evaluate()
    assert len(calls) == (4 if rank() % (world_size() // job.dp) == 0 else 0), calls
    rewards = [log[key] for log in metrics(trainer) for key in ("reward", "reward_std", "eval_reward") if key in log]
    comparable_logs = metrics(trainer) if job.dp == 1 else None
    return comparable_logs, rewards, weights(trainer.model)


@pytest.mark.parametrize(("cp", "dp", "adapters"), [repeat(3, 1, False), repeat(2, 2, False), (2, 1, True)])
def test_grpo_on_fixed_rollouts(tmp_path, cp, dp, adapters):
    LLAMA.build().save_pretrained(tmp_path)
    (want,) = run(1, fixed_rollouts, Job(), tmp_path, adapters)
    first_compared = 0 if dp == 1 else 1
    for got in run(cp * dp, fixed_rollouts, Job(dp, ours=True), tmp_path, adapters):
        torch.testing.assert_close(got[first_compared:], want[first_compared:], rtol=2e-4, atol=2e-5)


@torch.no_grad()
def certainty(model, ids):
    return model(torch.tensor([ids])).logits.softmax(-1).max().item()


def sampling(job, name, way, cp_config=None):
    kwargs = {}
    changes = {}
    if way == "images":
        kwargs = {"model": FAMILIES["llava"].build(), "processor": tiny.llava_processor(), "images": True}
        changes = {"generation_kwargs": {"suppress_tokens": [IMAGE]}}
    elif way == "teacher":
        kwargs = {"teacher_model": FAMILIES["qwen3"].build()}
    elif way == "reward model":
        torch.manual_seed(0)
        judge = transformers.LlamaForSequenceClassification(LLAMA.build(num_labels=1).config)
        kwargs = {"reward_funcs": judge, "reward_processing_classes": tiny.tokenizer(), "peft_config": lora()}
    elif way == "too large to gather":
        cp_config = NO_ROOM_TO_GATHER
    elif way == "the policy judges":
        kwargs = {"reward_funcs": lambda completion_ids, **_: [certainty(trainer.model, x) for x in completion_ids]}
    if job.ours:
        kwargs["cp_config"] = cp_config
    trainer = build_trainer(job, name, trl_config(job, name, **changes), **kwargs)
    trainer.train()
    return metrics(trainer), weights(trainer.model)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("GRPO", "images"),
        ("GRPO", "the policy judges"),
        ("GRPO", "too large to gather"),
        ("RLOO", "reward model"),
        ("Distillation", "teacher"),
    ],
)
def test_with_real_sampling_a_group_draws_what_one_process_draws(name, way):
    both_ways(sampling, name=name, way=way)


@on_ranks(4)
def test_replicas_that_sample_agree_within_their_groups():
    job = Job(2, ours=True)
    trainer = build_trainer(job, "RLOO", trl_config(job, "RLOO", beta=0.0, max_completion_length=30))
    trainer.train()
    by_rank = trainer.accelerator.mesh.world.all_gather_object((metrics(trainer), list(trainer._logs["advantages"])))
    assert all(other == by_rank[0] for other in by_rank) and len(by_rank[0][1]) == 4


def with_a_server(job):
    server = vllm_server.start()
    args = trl_config(
        job, "GRPO", use_vllm=True, vllm_mode="server", vllm_server_base_url=f"http://127.0.0.1:{server.server_port}"
    )
    trainer = build_trainer(job, "GRPO", args, peft_config=lora())
    trainer.train()
    return server.requests, server.weights, weights(trainer.model)


def test_a_vllm_server_gets_one_processs_requests_and_weights():
    (want,) = run(1, with_a_server, Job())
    got, *others = run(4, with_a_server, Job(2, ours=True))
    assert got[0] == want[0] and [path for path, _ in want[0]].count("/v1/completions") == len(want[1]) == 2
    torch.testing.assert_close(got[1:], want[1:], rtol=2e-4, atol=2e-5)
    assert not any(requests for requests, *_ in others)


@on_ranks(2)
def test_what_is_not_supported_is_named_on_every_rank():
    job = Job(ours=True)
    mistakes = {
        "colocate": {"use_vllm": True, "vllm_mode": "colocate"},
        "continuous_batching": {"use_transformers_continuous_batching": True},
        "generation batch has 1 completions": {"batch_size": 1},
    }
    for message, changes in mistakes.items():
        with pytest.raises(ValueError, match=message):
            build_trainer(job, "GRPO", trl_config(job, "GRPO", **changes))
    with pytest.raises(ValueError, match="must return keys"):
        build_trainer(job, "GRPO", trl_config(job, "GRPO"), rollout_func=lambda *_: {}).train()


@on_ranks(2)
def test_a_reward_function_that_calls_a_policy_too_large_to_gather_is_refused():
    with pytest.raises(ValueError, match="too large to gather"):
        sampling(Job(ours=True), "GRPO", "the policy judges", NO_ROOM_TO_GATHER)
