"""Distillation with a loss of your own: a model with half of its teacher's layers learns the teacher's logits.

accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/distill.py

The loss is written as for `Trainer`. Both models' rows are split, and no rank holds either's whole logits.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional as F

from hf_cp_trainer import ContextParallelTrainer


@dataclass
class Options:
    teacher: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text: str = str(Path(__file__).parents[1] / "README.md")
    length: int = 256
    temperature: float = 2.0


class DistillingTrainer(ContextParallelTrainer):
    loss_is_scaled_for_ga = False  # the loss is a micro-batch's mean

    def __init__(self, *args: Any, teacher: torch.nn.Module, temperature: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.teacher, self.temperature = teacher.to(self.args.device).eval().requires_grad_(False), temperature

    def compute_loss(self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        output = model(input_ids=inputs["input_ids"])
        with torch.no_grad():
            taught = F.softmax(self.teacher(input_ids=inputs["input_ids"]).logits.float() / self.temperature, dim=-1)
        learned = F.log_softmax(output.logits.float() / self.temperature, dim=-1)
        loss = F.kl_div(learned, taught, reduction="none").sum(-1).mean() * self.temperature**2
        return (loss, output) if return_outputs else loss


if __name__ == "__main__":
    parser = transformers.HfArgumentParser((Options, transformers.TrainingArguments))
    parser.set_defaults(
        output_dir="outputs/distill", per_device_train_batch_size=1, per_device_eval_batch_size=1, num_train_epochs=2,
        learning_rate=3e-4, logging_steps=2, prediction_loss_only=True,
    )  # fmt: skip
    options, args = parser.parse_args_into_dataclasses()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.teacher)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32)
    student = transformers.AutoModelForCausalLM.from_pretrained(
        options.teacher, dtype=torch.float32, num_hidden_layers=teacher.config.num_hidden_layers // 2
    )
    tokens = torch.tensor(tokenizer(Path(options.text).read_text(encoding="utf-8-sig")).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.length, options.length)]
    trainer = DistillingTrainer(
        student, args, transformers.default_data_collator, rows, rows[:2], processing_class=tokenizer, teacher=teacher,
        temperature=options.temperature,
    )  # fmt: skip
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.accelerator.print(f"Evaluation loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
    trainer.save_model()
    trainer.accelerator.end_training()
