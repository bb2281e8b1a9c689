"""TRL's preference tuning with LoRA. The model without its adapter is the reference.

accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/trl_dpo.py
"""

import datasets
import peft
import trl

from hf_cp_trainer import ContextParallelTrainer


class LongDPOTrainer(ContextParallelTrainer, trl.DPOTrainer):
    pass


def sums() -> datasets.Dataset:
    """Return a few sums, each with a preferred answer and a rejected one."""
    return datasets.Dataset.from_list(
        [{"prompt": f"{a} + 12 =", "chosen": f" {a + 12}", "rejected": " I would rather not say."} for a in range(8)]
    )


if __name__ == "__main__":
    parser = trl.TrlParser(trl.DPOConfig)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", help="a name or folder for `datasets`; by default, a few sums")
    parser.set_defaults(
        output_dir="outputs/dpo",
        max_length=None,  # TRL's default would cut each example to 1,024 tokens
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=5e-4,
        logging_steps=1,
        bf16=False,
    )
    args, options = parser.parse_args_into_dataclasses()
    data = datasets.load_dataset(options.dataset, split="train") if options.dataset else sums()
    lora = peft.LoraConfig(task_type="CAUSAL_LM")
    trainer = LongDPOTrainer(options.model, args=args, train_dataset=data, peft_config=lora)
    trainer.train()
    trainer.save_model()
    trainer.accelerator.end_training()
