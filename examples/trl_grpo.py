"""TRL's GRPO with LoRA. The reward is the share of digits in the answer.

accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/trl_grpo.py
"""

import datasets
import peft
import trl

from hf_cp_trainer import ContextParallelTrainer


class LongGRPOTrainer(ContextParallelTrainer, trl.GRPOTrainer):
    pass


def share_of_digits(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """Reward each completion with the share of its characters that are digits."""
    answers = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, answer)) / max(1, len(answer)) for answer in answers]


def questions() -> datasets.Dataset:
    """Return a few prompts that ask for a sum."""
    asked = [f"What is {a} plus {b}?" for a in range(3, 7) for b in range(10, 14)]
    return datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in asked])


if __name__ == "__main__":
    parser = trl.TrlParser(trl.GRPOConfig)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.set_defaults(
        output_dir="outputs/grpo",
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=8,
        max_steps=12,
        learning_rate=3e-3,
        logging_steps=4,
        bf16=False,
        gradient_checkpointing=False,
    )
    args, options = parser.parse_args_into_dataclasses()
    lora = peft.LoraConfig(task_type="CAUSAL_LM")
    trainer = LongGRPOTrainer(options.model, share_of_digits, args, train_dataset=questions(), peft_config=lora)
    trainer.train()
    rewards = [log["reward"] for log in trainer.state.log_history if "reward" in log]
    trainer.accelerator.print(f"Reward: {rewards[0]:.3f} at first, {rewards[-1]:.3f} at last")
    trainer.save_model()
    trainer.accelerator.end_training()
