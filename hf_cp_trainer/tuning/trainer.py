"""The command's trainer. It also records the command's options, names a failed step's rows, and evaluates by token."""

import shlex
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.integrations.trainer.checkpoint_folder import is_complete, step_of
from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.integrations.trainer.run_record import Settings, weights_step_of
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.plan.scale import count_targets
from hf_cp_trainer.tuning.output import explaining_write_errors
from hf_cp_trainer.tuning.progress import print_field

MAX_ROWS_NAMED = 64
# The `TrainingArguments` that change the result, besides the ones that every trainer records.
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
    """Records the command's options for resuming, names the rows of a failed step, and evaluates by token.

    Args:
        data_settings: What decides the examples: the data's fingerprint, and the options that read them.
        model_settings: What decides the model: its fingerprint, its config, and LoRA's options.
        arguments: Those of `ContextParallelTrainer`.
    """

    train_dataset: Rows
    _cp_saves_final_model = True
    _cp_may_shorten_run = False

    def __init__(self, data_settings: Settings, model_settings: Settings, **arguments: Any) -> None:
        self._data_settings = data_settings
        self._model_settings = model_settings
        self._eval_sums: list[torch.Tensor] = []  # for each batch, [replicas, 2]: its summed loss and its targets
        super().__init__(**arguments)
        self._cp_started_at = time.time()  # the command has written nothing yet

    # Resuming

    def _cp_fingerprint_data(self) -> Settings:
        return self._data_settings

    def _cp_training_settings(self) -> Settings:
        arguments = {name: getattr(self.args, name) for name in RESULT_ARGUMENTS}
        return {**self._model_settings, **super()._cp_training_settings(), **arguments}

    def _cp_describe_new_run(self, checkpoint: Path) -> str:
        path = shlex.quote(str(checkpoint))
        start = f"`--lora --lora_from {path}`" if (checkpoint / "adapter_config.json").exists() else f"{path} as MODEL"
        return f"{start} and another `--output_dir`"

    # Saving

    def _cp_report_move(self, message: str) -> None:
        print_field("Earlier", message)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        with explaining_write_errors(Path(self.args.output_dir)):
            super()._save_checkpoint(model, trial)

    def save_final_model(self) -> None:
        """Save the model to `output_dir`, unless a finished run was resumed and these weights are there already."""
        folder = Path(self.args.output_dir)
        # Any final model that this run would not reproduce was moved aside as training began.
        is_saved = (
            is_complete(folder)
            and step_of(folder) == self.state.global_step
            and weights_step_of(folder) == self._cp_weights_step()
        )
        if self.accelerator.mesh.world.broadcast_object(is_saved):
            return
        with explaining_write_errors(folder):
            self.save_model()
            self.save_state()  # it comes last, and marks the model as complete

    # A step that fails

    def _cp_describe_step(self) -> str:
        loader = self.callback_handler.train_dataloader
        sampler = getattr(loader, "batch_sampler", None)
        if sampler is None:
            return ""
        position = self._cp_data_position()
        loader.set_epoch(position.epoch)
        batches_of_all_replicas = getattr(sampler, "batch_sampler", sampler)
        first_batch = position.steps * self._cp_batches_per_step()
        batches = islice(batches_of_all_replicas, first_batch, first_batch + self._cp_batches_per_step())
        indices = sorted(index for batch in batches for index in batch)
        names = list(dict.fromkeys(map(self.train_dataset.where, indices)))
        more = f", and {len(names) - MAX_ROWS_NAMED:,} more" if len(names) > MAX_ROWS_NAMED else ""
        return f"It held {', '.join(names[:MAX_ROWS_NAMED])}{more}. "

    # Evaluation

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader:
        """Return a loader of all held-out examples. `--dataloader_drop_last` is only for training."""
        with patched(self.args, "dataloader_drop_last", False):
            return super().get_eval_dataloader(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> tuple:
        num_targets = count_targets(inputs["labels"][:, 1:])
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        sums = torch.stack([loss.float() * num_targets, loss.new_tensor(num_targets, dtype=torch.float32)])
        self._eval_sums.append(self.accelerator.gather_for_metrics(sums[None]))
        return loss, logits, labels

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        """Evaluate with the mean loss over all tokens, as in training. `Trainer`'s is a mean of the batches' means."""
        self._eval_sums.clear()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        total_loss, num_targets = torch.cat(self._eval_sums).cpu().double().sum(0).tolist()
        output.metrics[f"{metric_key_prefix}_loss"] = total_loss / num_targets
        return output

    def _cp_only_own_loss_reads_logits(self) -> bool:
        """Whether only the model's own loss reads the logits. This class's `prediction_step` does not read them."""
        return self._cp_uses_models_loss()
