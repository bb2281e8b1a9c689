"""The command's trainer: it knows more of its run than a script's does."""

from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.integrations.trainer.checkpoints import STATE
from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.plan.scale import count_targets
from hf_cp_trainer.tuning.output import writing_to

MOST_ROWS_NAMED = 64
# Those of `TrainingArguments` that change the result, besides the ones that every trainer records.
RESULT_ARGUMENTS = (
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "max_grad_norm",
    "optim_args",
    "label_smoothing_factor",
    "neftune_noise_alpha",
)


class TuningTrainer(ContextParallelTrainer):
    """Holds a resumed run to its data and options too, names the rows of a bad step, and evaluates by token.

    Args:
        data_settings: What decides the examples: the data's fingerprint, and the options that read them.
        model_settings: What decides the model: its fingerprint, and LoRA's options.
        arguments: Those of `ContextParallelTrainer`.
    """

    train_dataset: Rows

    def __init__(self, data_settings: Settings, model_settings: Settings, **arguments: Any) -> None:
        self._data_settings = data_settings
        self._model_settings = model_settings
        self._evaluated: list[torch.Tensor] = []  # for each batch, its summed loss and its number of targets
        super().__init__(**arguments)

    # Resuming

    def _cp_data_settings(self) -> Settings:
        return {**self._data_settings, **super()._cp_data_settings()}

    def _cp_training_settings(self) -> Settings:
        arguments = {name: getattr(self.args, name) for name in RESULT_ARGUMENTS}
        return {**self._model_settings, **super()._cp_training_settings(), **arguments}

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        checkpoint = resume_from_checkpoint
        start = super()._init_training_state(max_steps, num_update_steps_per_epoch, num_train_epochs, checkpoint, trial)
        if checkpoint and max_steps < (planned := self.state.load_from_json(str(Path(checkpoint, STATE))).max_steps):
            raise ValueError(
                f"{checkpoint} is from a run of {planned} steps, and this one has {max_steps}. Give at least that "
                "run's `--max_steps` or `--num_train_epochs`."
            )
        return start

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with writing_to(Path(self.args.output_dir)):
            super()._save_checkpoint(model, trial)

    def save_result(self) -> None:
        """Save the final model. Its state comes last, and marks it as whole."""
        self.save_model()
        self._cp_record().put_into(self.state)
        self.save_state()

    # A step that fails

    def _cp_describe_step(self) -> str:
        loader, place, count = self.callback_handler.train_dataloader, self._cp_place(), self._cp_batches_per_step()
        if (sampler := getattr(loader, "batch_sampler", None)) is None:
            return ""
        loader.set_epoch(place.epoch)
        batches = getattr(sampler, "batch_sampler", sampler)  # of all replicas
        indices = [
            index for batch in islice(batches, place.steps * count, (place.steps + 1) * count) for index in batch
        ]
        names = list(dict.fromkeys(map(self.train_dataset.where, sorted(indices))))
        more = f", and {len(names) - MOST_ROWS_NAMED:,} more" if len(names) > MOST_ROWS_NAMED else ""
        return f"It held {', '.join(names[:MOST_ROWS_NAMED])}{more}. "

    # Evaluation

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        targets = count_targets(inputs["labels"][:, 1:])
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        own = torch.stack([loss.float() * targets, loss.new_tensor(targets, dtype=torch.float32)])
        self._evaluated.append(self.accelerator.gather_for_metrics(own[None]))
        return loss, logits, labels

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """The loss is the mean over all tokens, as in training. `Trainer`'s is a mean of the batches' means."""
        self._evaluated.clear()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._evaluated:
            total, targets = torch.cat(self._evaluated).cpu().double().sum(0).tolist()
            output.metrics[f"{metric_key_prefix}_loss"] = total / targets
        return output

    def _cp_head_is_called(self) -> bool:
        """`prediction_step` here reads no logits."""
        return self._cp_uses_models_loss()
