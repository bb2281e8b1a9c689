"""A resumed run is the run that was stopped: it has the same settings, and goes on from the same place in the data."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerState

from hf_cp_trainer.compat.trainer import METRIC_SCHEDULES, intervals_not_compared
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.randomness import share_random_state
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.integrations.trainer import run_record
from hf_cp_trainer.integrations.trainer.loaders import ReplicaLoaders
from hf_cp_trainer.integrations.trainer.run_record import Place, RunRecord, Settings, differences
from hf_cp_trainer.weights.checkpoint_files import OPTIMIZER_STATE, newest

STEP_SIZE = "batch size of an optimizer step"
# The optimizer's saved state would silently overrule new values of these.
OPTIMIZER_SETTINGS = ("optim", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
LORA_SETTINGS = ("r", "lora_alpha", "use_rslora")


class ExactResume(ReplicaLoaders):
    """Puts a `RunRecord` into each checkpoint, and holds a resumed run to it."""

    _cp_resumed: RunRecord | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`resume_from_checkpoint` is a whole checkpoint's path, or empty."""
        mesh = self.accelerator.mesh
        self._cp_resumed, self._cp_pack_group = None, None
        if resume_from_checkpoint:
            with together(mesh.world):
                self._cp_resumed = RunRecord.read(Path(resume_from_checkpoint))
                if self._cp_resumed and mesh.world.rank == 0:
                    self._cp_check_settings(resume_from_checkpoint, self._cp_resumed)
            # A run that kept no record dealt its packs in groups of one for each replica.
            self._cp_pack_group = self._cp_resumed.pack_group if self._cp_resumed else mesh.replicas.size
        return super().train(resume_from_checkpoint, *args, **kwargs)

    # The settings

    def _cp_data_settings(self) -> Settings:
        """Return what decides which examples each step gets."""
        args, packs = self.args, self._cp_packs
        settings: dict[str, Any] = {}
        if hasattr(self.train_dataset, "__len__"):
            settings["len(train_dataset)"] = len(self.train_dataset)
        if packs is not None:
            return settings | {STEP_SIZE: self._cp_batches_per_step(), "packs": packs.describe()}
        replicas = self.accelerator.mesh.replicas.size
        sharing_a_batch = replicas if self.accelerator.split_batches else 1
        return settings | {
            STEP_SIZE: self._cp_batches_per_step() * args.per_device_train_batch_size // sharing_a_batch,
            "train_sampling_strategy": args.train_sampling_strategy,
            "dataloader_drop_last": args.dataloader_drop_last,
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }

    def _cp_training_settings(self) -> Settings:
        """Return the other settings that a resumed run must share."""
        settings = {name: getattr(self.args, name) for name in OPTIMIZER_SETTINGS}
        for adapter, config in getattr(self.model, "peft_config", {}).items():
            prefix = "" if adapter == "default" else f"{adapter}."
            settings |= {prefix + name: getattr(config, name, None) for name in LORA_SETTINGS}
        return settings

    def _cp_check_settings(self, checkpoint: str, record: RunRecord) -> None:
        data = {} if self.args.ignore_data_skip else self._cp_data_settings()
        changes = differences(record.data, data) + differences(record.training, self._cp_training_settings())
        if not changes:
            return
        remedy = "Restore that to resume, or start a new run from the checkpoint's weights."
        if data and data[STEP_SIZE] != record.data[STEP_SIZE]:
            remedy += (
                f" The batch size of an optimizer step is the replicas (now {self.accelerator.mesh.replicas.size}) "
                "times `gradient_accumulation_steps` times `per_device_train_batch_size`."
            )
        raise ValueError(f"{checkpoint} is from a run with other settings: {'; '.join(changes)}. {remedy}")

    # The place in the data

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """Return the epoch to begin with, and the number of its micro-batches to skip."""
        checkpoint = resume_from_checkpoint
        with intervals_not_compared():
            epoch, skipped = super()._init_training_state(
                max_steps, num_update_steps_per_epoch, num_train_epochs, checkpoint, trial
            )
        self._cp_steps_per_epoch = num_update_steps_per_epoch
        self._cp_epoch_start = Place.at_start_of(epoch), self.state.global_step
        if checkpoint is None:
            return epoch, skipped
        self.state.compute_steps(self.args, max_steps)  # or the checkpoint's intervals of logging and saving would hold
        if self.state.global_step > max_steps:
            raise ValueError(
                f"{checkpoint} is at step {self.state.global_step}, and this run ends at step {max_steps}. Raise "
                "`max_steps` or `num_train_epochs`, or resume from an earlier checkpoint."
            )
        if self.state.global_step == max_steps:
            return num_train_epochs, 0
        if self.args.ignore_data_skip:
            return epoch, skipped
        if self._cp_resumed is None:
            if hasattr(self.train_dataset, "__len__"):
                _check_same_epochs(checkpoint, self.state, num_update_steps_per_epoch)
            return epoch, skipped
        place = self._cp_resumed.place
        return place.epoch, place.steps * self.args.gradient_accumulation_steps

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(run_record.KEY, None)
        super()._load_callback_state()

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> None:
        is_first = epoch == kwargs["epochs_trained"]
        if is_first and self._cp_resumed:
            torch.set_rng_state(self._cp_resumed.place.generator_state)
        skipped_steps = kwargs["steps_trained_in_current_epoch"] // self.args.gradient_accumulation_steps
        first_step = self.state.global_step - (skipped_steps if is_first else 0)
        self._cp_epoch_start = Place.at_start_of(epoch), first_step
        if hasattr(train_dataloader, "set_epoch"):  # once the loader skips, this no longer reaches its sampler
            train_dataloader.set_epoch(epoch)
        super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        world = self.accelerator.mesh.world
        if self._cp_resumed and self._cp_resumed.world_size != world.size:  # some ranks found no state of their own
            share_random_state(world)

    def _cp_place(self) -> Place:
        """Return where the next optimizer step begins."""
        start, first_step = self._cp_epoch_start
        steps = self.state.global_step - first_step
        has_ended = steps == self._cp_steps_per_epoch and hasattr(self.train_dataset, "__len__")
        return Place.at_start_of(start.epoch + 1) if has_ended else replace(start, steps=steps)

    def _cp_record(self) -> RunRecord:
        return RunRecord(
            global_step=self.state.global_step,
            data=self._cp_data_settings(),
            training=self._cp_training_settings(),
            place=self._cp_place(),
            world_size=self.accelerator.mesh.world.size,
            pack_group=self._cp_pack_group or self._cp_batches_per_step(),
        )

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if hasattr(self, "_cp_epoch_start"):  # a script may save before it trains
            self._cp_record().put_into(self.state)
        super()._save_checkpoint(model, trial)

    # The schedule

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        checkpoint = resume_from_checkpoint
        prepared = super()._prepare_for_training(max_steps, train_dataloader, checkpoint)
        if checkpoint is None or self.state.global_step == max_steps:
            return prepared
        if newest(Path(checkpoint), OPTIMIZER_STATE) is None:
            warn_once(
                f"{checkpoint} holds no optimizer state, so that starts anew. The learning rate's schedule goes on "
                f"from step {self.state.global_step}."
            )
            _advance(self.lr_scheduler, self.state.global_step)
        elif isinstance(self.lr_scheduler, LambdaLR):
            _refresh_rates(self.lr_scheduler)
        return prepared


def _check_same_epochs(checkpoint: str, state: TrainerState, steps_per_epoch: int) -> None:
    """For a checkpoint with no record. Its fractional epoch must fall into the step that its count of steps says."""
    whole_epochs, steps = divmod(state.global_step, steps_per_epoch)
    # The last step of an epoch may be short, so that the others each take a little more of it.
    least, most = steps / steps_per_epoch, steps / max(1, steps_per_epoch - 1)
    fraction = (state.epoch or 0) - whole_epochs
    if not (least <= fraction <= most or math.isclose(fraction, least, abs_tol=1e-9)):
        raise ValueError(
            f"{checkpoint} is at epoch {state.epoch:.3f} after {state.global_step} steps, but an epoch now has "
            f"{steps_per_epoch} steps. Give the same data, and the same product of the replicas, "
            "`gradient_accumulation_steps` and `per_device_train_batch_size`."
        )


def _advance(schedule: Any, steps: int) -> None:
    if isinstance(schedule, METRIC_SCHEDULES):
        return
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
        for _ in range(steps):
            schedule.step()


def _refresh_rates(schedule: LambdaLR) -> None:
    """The optimizer's state holds the old schedule's rates, which are zero at its end. The run may be longer now."""
    groups = schedule.optimizer.param_groups
    for group, base, factor in zip(groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
        group["lr"] = base * factor(schedule.last_epoch)
    schedule._last_lr = [group["lr"] for group in groups]
