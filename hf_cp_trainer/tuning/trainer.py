"""What the command adds to the trainer of any method."""

import shlex
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.integrations.trainer.checkpoint_folder import is_complete, step_of
from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.integrations.trainer.run_record import Settings, weights_step_of
from hf_cp_trainer.tuning.description import RunDescription
from hf_cp_trainer.tuning.output import explaining_write_errors
from hf_cp_trainer.tuning.progress import print_field
from hf_cp_trainer.tuning.towers import split_off_towers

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


@dataclass(frozen=True)
class TrainerSetup:
    """What a trainer needs to know of the command's run.

    Args:
        rows: The training examples, in the order of `train_dataset`.
        data_settings: What decides the examples: the data's fingerprint, and the options that read them.
        training_settings: What decides the model and its updates: its fingerprint, its config, and further options.
        description: Writes the files that go with the weights.
        tower_learning_rate: The towers' own, if they have one.
    """

    rows: Rows
    data_settings: Settings
    training_settings: Settings
    description: RunDescription
    tower_learning_rate: float | None


class TuningTrainer(ContextParallelTrainer):
    """Records the command's options for resuming, describes what it saves, and names the rows of a failed step.

    Args:
        setup: What the command has decided.
        arguments: Those of `ContextParallelTrainer`, and of the method's trainer.
    """

    _cp_saves_final_model = True
    _cp_may_shorten_run = False

    def __init__(self, setup: TrainerSetup, **arguments: Any) -> None:
        self._setup = setup
        super().__init__(**arguments)
        self._cp_started_at = time.time()  # the command has written nothing yet
        self.add_callback(setup.description)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self._setup.tower_learning_rate:
            split_off_towers(optimizer, self.sharded_model.parts, self._setup.tower_learning_rate)
        return optimizer

    # Resuming

    def _cp_fingerprint_data(self) -> Settings:
        return self._setup.data_settings

    def _cp_training_settings(self) -> Settings:
        arguments = {name: getattr(self.args, name) for name in RESULT_ARGUMENTS}
        return {**self._setup.training_settings, **super()._cp_training_settings(), **arguments}

    def _cp_describe_new_run(self, checkpoint: Path) -> str:
        return f"{shlex.quote(str(checkpoint))} as MODEL and another `--output_dir`"

    # Saving

    def _cp_report_move(self, message: str) -> None:
        print_field("Earlier", message)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        with explaining_write_errors(Path(self.args.output_dir)):
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with patched(self.args, "push_to_hub", False):  # the run uploads once it has its results
            super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            self._setup.description.write_beside_weights(Path(output_dir or self.args.output_dir))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Upload a checkpoint's weights with the files that they need. `Trainer` copies only its own."""
        if self.args.should_save:
            self._setup.description.write_beside_weights(Path(self.args.output_dir))
        super()._push_from_checkpoint(checkpoint_folder)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:
            self._setup.description.write_card(Path(self.args.output_dir), self.state)

    def save_final_model(self) -> bool:
        """Save the model to `output_dir`. Return `False` if a finished run was resumed, and it is there already."""
        folder = Path(self.args.output_dir)
        # Any final model that this run would not reproduce was moved aside as training began.
        is_saved = (
            is_complete(folder)
            and step_of(folder) == self.state.global_step
            and weights_step_of(folder) == self._cp_weights_step()
        )
        if self.accelerator.mesh.world.broadcast_object(is_saved):
            return False
        with explaining_write_errors(folder):
            self.save_model()
            self.save_state()  # it comes last, and marks the model as complete
        return True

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
        names = list(dict.fromkeys(map(self._setup.rows.where, indices)))
        more = f", and {len(names) - MAX_ROWS_NAMED:,} more" if len(names) > MAX_ROWS_NAMED else ""
        return f"It held {', '.join(names[:MAX_ROWS_NAMED])}{more}. "

    # Evaluation

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader:
        """Return a loader of all held-out examples. `--dataloader_drop_last` is only for training."""
        with patched(self.args, "dataloader_drop_last", False):
            return super().get_eval_dataloader(*args, **kwargs)
