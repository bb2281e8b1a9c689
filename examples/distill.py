"""Distillation with a loss of your own: a model with half of its teacher's layers learns the teacher's logits.

accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/distill.py

The loss is written as for `Trainer`. Both models' sequences are split, and no rank holds their full logits.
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
    """The script's flags, besides those of `TrainingArguments`."""

    teacher: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text: str = str(Path(__file__).parents[1] / "README.md")
    length: int = 256
    temperature: float = 2.0


class DistillingTrainer(ContextParallelTrainer):
    """Minimizes the KL divergence from a frozen teacher's distribution at each token."""

    loss_is_scaled_for_ga = False  # the loss is a micro-batch's mean

    def __init__(self, *args: Any, teacher: torch.nn.Module, temperature: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.teacher = teacher.to(self.args.device).eval().requires_grad_(False)
        self.temperature = temperature

    def compute_loss(
        self, model: torch.nn.Module, inputs: dict[str, torch.Tensor], return_outputs: bool = False, **_: Any
    ) -> torch.Tensor | tuple:
        output = model(input_ids=inputs["input_ids"])
        with torch.no_grad():
            teacher_logits = self.teacher(input_ids=inputs["input_ids"]).logits
            teacher_probs = F.softmax(teacher_logits.float() / self.temperature, dim=-1)
        student_log_probs = F.log_softmax(output.logits.float() / self.temperature, dim=-1)
        divergences = F.kl_div(student_log_probs, teacher_probs, reduction="none").sum(-1)
        loss = divergences.mean() * self.temperature**2
        return (loss, output) if return_outputs else loss


if __name__ == "__main__":
    parser = transformers.HfArgumentParser((Options, transformers.TrainingArguments))
    parser.set_defaults(
        output_dir="outputs/distill",
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        num_train_epochs=2,
        learning_rate=3e-4,
        logging_steps=2,
        prediction_loss_only=True,
    )
    options, args = parser.parse_args_into_dataclasses()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.teacher)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32)
    student = transformers.AutoModelForCausalLM.from_pretrained(
        options.teacher, dtype=torch.float32, num_hidden_layers=teacher.config.num_hidden_layers // 2
    )
    tokens = torch.tensor(tokenizer(Path(options.text).read_text(encoding="utf-8-sig")).input_ids)
    sequences = tokens.unfold(0, options.length, options.length)
    examples = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
    trainer = DistillingTrainer(
        student,
        args,
        data_collator=transformers.default_data_collator,
        train_dataset=examples,
        eval_dataset=examples[:2],
        processing_class=tokenizer,
        teacher=teacher,
        temperature=options.temperature,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.accelerator.print(f"Evaluation loss: {before:.3f} before, {after:.3f} after")
    trainer.save_model()
    trainer.accelerator.end_training()
