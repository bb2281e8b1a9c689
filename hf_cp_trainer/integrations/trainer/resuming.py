"""Resuming a run at the position in the data and in the learning rate schedule at which it stopped."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader
from transformers import TrainerState

from hf_cp_trainer.compat.trainer import METRIC_SCHEDULES, intervals_not_compared
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.randomness import share_random_state
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.integrations.trainer.checkpoint_folder import read_state
from hf_cp_trainer.integrations.trainer.earlier_runs import saves_checkpoints
from hf_cp_trainer.integrations.trainer.run_record import RECORD_KEY, DataPosition, RunRecord
from hf_cp_trainer.integrations.trainer.run_settings import PACKS_SHARE, RunSettings
from hf_cp_trainer.weights.checkpoint_files import OPTIMIZER_STATE, newest_file


class ExactResume(RunSettings):
    """Stores a `RunRecord` in each checkpoint, and continues a resumed run from it."""

    _cp_may_shorten_run = True  # a resumed run may end before the step that it was planned to end at
    _cp_epoch_start: DataPosition | None = None  # `None` before the first `train()`
    _cp_epoch_first_step = 0  # the `global_step` at which the current epoch began
    _cp_best_weights_step: int | None = None  # set while the model holds the weights of its best checkpoint

    def train(self, resume_from_checkpoint: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train, after checking the settings. `resume_from_checkpoint` is a complete checkpoint's path, or `None`."""
        mesh = self.accelerator.mesh
        self._cp_resumed_record = None
        self._cp_fingerprint = None
        self._cp_best_weights_step = None
        self._cp_pack_group = None
        self._cp_packs_share = mesh.world.all_true(self._cp_can_count_on_sharing())
        with together(mesh.world):
            if resume_from_checkpoint:
                record = self._cp_resumed_record = RunRecord.read(Path(resume_from_checkpoint))
                # A run without a record grouped its packs by the number of replicas.
                self._cp_pack_group = record.pack_group if record else mesh.replicas.size
                # A run that began with packs that charged every token keeps those.
                self._cp_packs_share &= bool(record and record.data.get(PACKS_SHARE))
                if mesh.world.rank == 0:
                    self._cp_check_settings(Path(resume_from_checkpoint))
            if self.args.should_save and saves_checkpoints(self.args):
                self._cp_data_settings()  # take the fingerprint now, since a save on SIGTERM has no time for it
        return super().train(resume_from_checkpoint, *args, **kwargs)

    # The position in the data

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: object,
    ) -> tuple[int, int]:
        """Return the epoch to begin with, and the number of its micro-batches to skip."""
        with intervals_not_compared():
            epoch, skipped_batches = super()._init_training_state(
                max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
            )
        accumulation = self.args.gradient_accumulation_steps
        self._cp_steps_per_epoch = num_update_steps_per_epoch
        position = replace(DataPosition.at_start_of(epoch), steps=skipped_batches // accumulation)
        if resume_from_checkpoint is not None:
            # Without this, the checkpoint's logging and saving intervals would hold.
            self.state.compute_steps(self.args, max_steps)
            self._cp_check_last_step(Path(resume_from_checkpoint))
            position = self._cp_resumed_position(Path(resume_from_checkpoint)) or position
        self._cp_epoch_start = replace(position, steps=0)
        self._cp_epoch_first_step = self.state.global_step - position.steps
        if resume_from_checkpoint is not None and self.state.global_step == max_steps:
            return num_train_epochs, 0
        return position.epoch, position.steps * accumulation

    def _cp_check_last_step(self, checkpoint: Path) -> None:
        """Raise if the resumed run cannot end at its `max_steps`."""
        step = self.state.global_step
        last_step = self.state.max_steps
        planned_steps = read_state(checkpoint)["max_steps"]
        earliest_end = step if self._cp_may_shorten_run else planned_steps
        if last_step < earliest_end:
            raise ValueError(
                f"{checkpoint} is at step {step} of {planned_steps}, and this run ends at step {last_step}. Raise "
                f"`max_steps` or `num_train_epochs`, so that it has at least {earliest_end} steps."
            )
        record = self._cp_resumed_record
        if record and record.weights_step != step:
            if step < last_step:
                raise ValueError(
                    f"{checkpoint} holds the best weights, of step {record.weights_step}, and not those of its last "
                    f"step, {step}. To make the run longer, give one of its checkpoints as `resume_from_checkpoint`."
                )
            self._cp_best_weights_step = record.weights_step

    def _cp_resumed_position(self, checkpoint: Path) -> DataPosition | None:
        """Return the recorded position, or `None` if the one that `Trainer` derives from the step holds."""
        if self.args.ignore_data_skip:
            return None
        if self._cp_resumed_record:
            return self._cp_resumed_record.position
        if hasattr(self.train_dataset, "__len__") and self.state.global_step < self.state.max_steps:
            _check_same_epoch_length(checkpoint, self.state, self._cp_steps_per_epoch)
        return None

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(RECORD_KEY, None)  # it is no callback's state
        super()._load_callback_state()

    def _run_epoch(self, *, epoch: int, train_dataloader: DataLoader, **kwargs: Any) -> None:
        if epoch != kwargs["epochs_trained"]:
            self._cp_epoch_first_step = self.state.global_step
        elif self._cp_resumed_record:
            torch.set_rng_state(self._cp_resumed_record.position.decoded_rng_state())
        self._cp_epoch_start = DataPosition.at_start_of(epoch)
        if epoch > 0:
            _seed_persistent_workers_privately(train_dataloader, self.args.seed + epoch)
        if hasattr(train_dataloader, "set_epoch"):  # on a loader that skips batches, this no longer gets to the sampler
            train_dataloader.set_epoch(epoch)
        super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        world = self.accelerator.mesh.world
        record = self._cp_resumed_record
        if record and record.world_size != world.size:  # some ranks found no state of their own
            share_random_state(world)

    def _cp_data_position(self) -> DataPosition:
        """Return where the next optimizer step begins."""
        assert self._cp_epoch_start is not None
        steps = self.state.global_step - self._cp_epoch_first_step
        if steps == self._cp_steps_per_epoch and hasattr(self.train_dataset, "__len__"):
            return DataPosition.at_start_of(self._cp_epoch_start.epoch + 1)
        return replace(self._cp_epoch_start, steps=steps)

    # The record

    def _cp_weights_step(self) -> int:
        """Return the step whose weights the model holds."""
        return self._cp_best_weights_step or self.state.global_step

    def _cp_store_record(self) -> None:
        """Put the run's record into the state, on the ranks that save it."""
        has_trained = self._cp_epoch_start is not None  # a script may save before it trains
        if not (has_trained and self.args.should_save):
            return
        record = RunRecord(
            global_step=self.state.global_step,
            weights_step=self._cp_weights_step(),
            data=self._cp_data_settings(),
            training=self._cp_training_settings(),
            position=self._cp_data_position(),
            world_size=self.accelerator.mesh.world.size,
            pack_group=self._cp_pack_group or self._cp_batches_per_step(),
        )
        record.store_in(self.state)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self._cp_store_record()
        super()._save_checkpoint(model, trial)

    def save_state(self) -> None:
        """Save the trainer's state, with the run's record, to `output_dir`."""
        self._cp_store_record()
        super().save_state()

    # The learning rate schedule

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader]:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if resume_from_checkpoint is None or self.state.global_step == max_steps:
            return prepared
        if newest_file(Path(resume_from_checkpoint), OPTIMIZER_STATE) is None:
            warn_once(
                f"{resume_from_checkpoint} holds no optimizer state, so the optimizer starts again. The learning rate "
                f"schedule continues from step {self.state.global_step}."
            )
            _advance_schedule(self.lr_scheduler, self.state.global_step)
        elif isinstance(self.lr_scheduler, LambdaLR):
            _recompute_learning_rates(self.lr_scheduler)
        return prepared


def _check_same_epoch_length(checkpoint: Path, state: TrainerState, steps_per_epoch: int) -> None:
    """Raise if a checkpoint without a record had epochs of another length, judging by its step and fractional epoch."""
    epochs, steps = divmod(state.global_step, steps_per_epoch)
    fraction = (state.epoch or 0) - epochs
    # The last step of an epoch may be short, and then each of the others is a larger fraction of it.
    min_fraction = steps / steps_per_epoch
    max_fraction = steps / max(1, steps_per_epoch - 1)
    if not (min_fraction <= fraction <= max_fraction or math.isclose(fraction, min_fraction, abs_tol=1e-9)):
        raise ValueError(
            f"{checkpoint} is at epoch {state.epoch:.3f} after {state.global_step} steps, but an epoch now has "
            f"{steps_per_epoch} steps. Give the same data, and the same product of the replicas, "
            "`gradient_accumulation_steps` and `per_device_train_batch_size`."
        )


def _seed_persistent_workers_privately(loader: DataLoader, seed: int) -> None:
    """Keep a loader from drawing its persistent workers' seed from the global generator.

    An uninterrupted run draws it only in its first epoch. A resumed run starts workers in a later one, and the extra
    draw would change the order of a sampler that shuffles with that generator, and dropout's masks.
    """
    loader = getattr(loader, "base_dataloader", loader)
    if getattr(loader, "persistent_workers", False) and loader.generator is None:
        loader.generator = torch.Generator().manual_seed(seed)


def _advance_schedule(schedule: LRScheduler, steps: int) -> None:
    """Step a new schedule forward, unless it follows a metric."""
    if isinstance(schedule, METRIC_SCHEDULES):
        return
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
        for _ in range(steps):
            schedule.step()


def _recompute_learning_rates(schedule: LambdaLR) -> None:
    """Set the optimizer's rates from this run's schedule.

    The loaded state holds the old schedule's rates, which are zero at its end. The run may be longer now.
    """
    groups = schedule.optimizer.param_groups
    for group, base_rate, factor_at in zip(groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
        group["lr"] = base_rate * factor_at(schedule.last_epoch)
    schedule._last_lr = [group["lr"] for group in groups]
