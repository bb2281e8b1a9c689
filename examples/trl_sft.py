"""TRL's supervised fine-tuning, with LoRA, on batches without padding.

accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/trl_sft.py
"""

import datasets
import peft
import trl

from hf_cp_trainer import ContextParallelTrainer


class LongSFTTrainer(ContextParallelTrainer, trl.SFTTrainer):
    pass


def sums() -> datasets.Dataset:
    """Return a few conversations in which the assistant adds two numbers."""
    pairs = [(f"Add {a} and {b}.", f"{a} + {b} = {a + b}") for a in range(3, 7) for b in range(10, 14)]
    return datasets.Dataset.from_list(
        [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]
    )


if __name__ == "__main__":
    parser = trl.TrlParser(trl.SFTConfig)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", help="a name or folder for `datasets`; by default, a few sums")
    parser.set_defaults(
        output_dir="outputs/sft",
        max_length=None,  # TRL's default would cut each example to 1,024 tokens
        padding_free=True,
        per_device_train_batch_size=8,
        num_train_epochs=1,
        learning_rate=5e-4,
        logging_steps=1,
        bf16=False,
    )
    args, options = parser.parse_args_into_dataclasses()
    data = datasets.load_dataset(options.dataset, split="train") if options.dataset else sums()
    trainer = LongSFTTrainer(
        options.model, args, train_dataset=data, peft_config=peft.LoraConfig(task_type="CAUSAL_LM")
    )
    trainer.train()
    trainer.save_model()
    trainer.accelerator.end_training()
