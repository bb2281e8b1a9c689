"""Saving `Trainer`'s checkpoints safely, and loading them at any `cp_size` from either kind of state dict."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import StateDictType

from hf_cp_trainer.compat.accelerate import adapters_saved_with
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.agreement import barrier, together
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.integrations.trainer.best_checkpoint import BestCheckpoint
from hf_cp_trainer.integrations.trainer.checkpoint_folder import (
    TRAINER_STATE,
    clear_for_saving,
    is_complete,
    last_complete_checkpoint,
    remove_backup,
)
from hf_cp_trainer.integrations.trainer.earlier_runs import SeparateRuns
from hf_cp_trainer.integrations.trainer.sharded_checkpoints import ShardedCheckpoints
from hf_cp_trainer.integrations.trainer.shared_folder import SharedFolder
from hf_cp_trainer.weights.checkpoint_files import (
    OPTIMIZER_STATE,
    load_optimizer,
    load_weights,
    newest_file,
    unsaved_trainable_weights,
)
from hf_cp_trainer.weights.optimizers import FACTORED


class PortableCheckpoints(SharedFolder, SeparateRuns, ShardedCheckpoints, BestCheckpoint):
    """Writes what `Trainer` writes, and reads checkpoints that were written with or without FSDP2."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._cp_check_output_folder()
        return super().train(self._cp_resolve_checkpoint(resume_from_checkpoint), *args, **kwargs)

    def _cp_resolve_checkpoint(self, requested: str | bool | None) -> str | None:
        """Return the path of the complete checkpoint that `resume_from_checkpoint` asks for, or `None`."""
        if not requested:
            return None
        world = self.accelerator.mesh.world
        if requested is True:
            checkpoint = world.broadcast_object(last_complete_checkpoint(Path(self.args.output_dir)))
            if checkpoint is None:
                raise ValueError(
                    f"No valid checkpoint found in output directory ({self.args.output_dir}). Train without "
                    "`resume_from_checkpoint`."
                )
        else:
            checkpoint = Path(requested)
        with together(world):
            if not is_complete(checkpoint):
                raise ValueError(
                    f"{checkpoint} is not a complete checkpoint: it has no finished `{TRAINER_STATE}`. Give an "
                    "earlier one, or `resume_from_checkpoint=True` for the last complete one."
                )
        return str(checkpoint)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the full model, also with sharded state dicts. An earlier model in the folder is moved aside."""
        is_for_checkpoint = _internal_call and output_dir is not None  # `push_to_hub` gives no folder
        if is_for_checkpoint:
            super().save_model(output_dir, _internal_call)
            return
        folder = Path(output_dir or self.args.output_dir)
        if not is_sharded(self.model):
            self._cp_claim_model_folder(folder)
            super().save_model(output_dir, _internal_call)
            return
        world = self.accelerator.mesh.world
        expect_all_for_weights(world, "`save_model()`")
        self._cp_on_each_disk(lambda: self._cp_claim_model_folder(folder))
        with ExitStack() as stack:
            if self.is_fsdp_enabled:  # with sharded state dicts, `Trainer` would write nothing
                plugin = self.accelerator.state.fsdp_plugin
                stack.enter_context(patched(plugin, "state_dict_type", StateDictType.FULL_STATE_DICT))
            super().save_model(output_dir, _internal_call)
        barrier(world)  # so that every rank can read the files

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        run_folder = Path(self._get_output_dir(trial))
        checkpoint = run_folder / f"checkpoint-{self.state.global_step}"
        self._cp_claim_run_folder(run_folder)
        self._cp_on_each_disk(lambda: clear_for_saving(checkpoint))
        self._cp_model_folders.add(checkpoint.resolve())  # a callback may call `save_model` for it
        with adapters_saved_with(unsaved_trainable_weights):
            super()._save_checkpoint(model, trial)
        if self.args.should_save:
            remove_backup(checkpoint)
        world = self.accelerator.mesh.world
        self.state.best_model_checkpoint = world.broadcast_object(self.state.best_model_checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        """Write each rank's last file, and wait for all ranks before the first marks the checkpoint as complete."""
        with together(self.accelerator.mesh.world):
            super()._save_rng_state(output_dir)

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        load_weights(Path(resume_from_checkpoint), self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        source = newest_file(Path(checkpoint), OPTIMIZER_STATE) if checkpoint else None
        if source is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        with self._cp_checking_optimizer_settings(source.parent):
            if self._cp_trainer_can_load_optimizer(source):
                super()._load_optimizer_and_scheduler(checkpoint)
            else:
                load_optimizer(source.parent, self.model, self.optimizer)
                self.lr_scheduler.load_state_dict(torch.load(source.parent / "scheduler.pt", weights_only=True))

    def _cp_trainer_can_load_optimizer(self, source: Path) -> bool:
        """Whether `Trainer`'s own code can load this optimizer state.

        It reads only the format that it would write, and under FSDP2 it fails on a parameter that has no state yet.
        """
        if not self.is_fsdp_enabled:
            return source.name == "optimizer.pt"
        if isinstance(self.optimizer.optimizer, (torch.optim.Adam, torch.optim.SGD, *FACTORED)):
            return False
        if self.accelerator.state.fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT:
            return source.name == "optimizer.bin"
        return source.name == "optimizer_0"
