"""Output folders that an earlier run has used. Its files are moved aside: never mixed in, and never deleted.

There are two rules. Whatever could be resumed in place of this run moves as training begins. A saved model moves
before this trainer first saves one to the same folder.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
from transformers import Trainer, TrainingArguments

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.errors import announce
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.integrations.trainer.checkpoint_folder import TRAINER_STATE, checkpoints_in, is_complete, step_of
from hf_cp_trainer.integrations.trainer.output_folder import (
    PROCESSOR_FILES,
    TRAINING_ARGS,
    adapter_files,
    existing_files,
    full_weight_files,
    has_users_readme,
    locked,
    move_aside,
    saved_model_files,
)


def saves_checkpoints(args: TrainingArguments) -> bool:
    """Whether these arguments ask for checkpoints. A callback can still ask for one."""
    return args.save_strategy != "no" or args.enable_jit_checkpoint


class SeparateRuns(Trainer):
    """Keeps the files of two runs apart, and two running jobs out of one output folder."""

    accelerator: ReplicaAccelerator
    _cp_saves_final_model = False  # known to end with `save_model()`, so an earlier model can move at the start

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._cp_started_at = psutil.Process().create_time()  # no file of this run is older
        self._cp_has_lock = False
        self._cp_resumed_folder: Path | None = None
        self._cp_run_folders: set[Path] = set()  # whose checkpoints are the current run's
        self._cp_model_folders: set[Path] = set()  # whose saved model this trainer may write over
        super().__init__(*args, **kwargs)

    # When folders are locked and claimed

    def train(self, resume_from_checkpoint: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self._cp_resumed_folder = Path(resume_from_checkpoint).resolve() if resume_from_checkpoint else None
        with ExitStack() as stack:
            is_trial = self.hp_search_backend is not None  # trials run side by side, each in a subfolder
            if saves_checkpoints(self.args) and not is_trial:
                stack.enter_context(self._cp_output_dir_locked())
            return super().train(resume_from_checkpoint, *args, **kwargs)

    @contextmanager
    def _cp_output_dir_locked(self) -> Iterator[None]:
        """Hold the lock on `output_dir`, or raise on every rank if another job has it. Blocks may be nested."""
        world = self.accelerator.mesh.world
        with ExitStack() as stack:
            with together(world):
                if world.rank == 0 and not self._cp_has_lock:
                    stack.enter_context(locked(Path(self.args.output_dir)))
            with patched(self, "_cp_has_lock", True):
                yield

    def _hp_search_setup(self, trial: object) -> None:
        """Note the folder of the run that begins. `Trainer` calls this in each `train()`, also outside a search."""
        super()._hp_search_setup(trial)
        self._cp_run_folder = Path(self._get_output_dir(trial))
        self._cp_run_folders.clear()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """Claim the run's folder once the checkpoint is loaded, so that a refused run moves nothing."""
        prepared = super()._prepare_for_training(*args, **kwargs)
        if saves_checkpoints(self.args) or self._cp_saves_final_model:
            self._cp_claim_run_folder(self._cp_run_folder)
        return prepared

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Claim `output_dir` before `Trainer` copies a checkpoint's model into it for the upload."""
        if self.args.hub_strategy != "end" and self.is_world_process_zero():
            self._cp_claim_model_folder(Path(self.args.output_dir))
        super()._push_from_checkpoint(checkpoint_folder)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        """Save the model, without letting PEFT turn the user's own `README.md` into a model card."""
        with ExitStack() as stack:
            if has_users_readme(Path(output_dir or self.args.output_dir)):
                stack.enter_context(patched(self.model, "create_or_update_model_card", lambda _: None))
            super()._save(output_dir, state_dict)

    # Claiming a folder

    def _cp_claim_run_folder(self, folder: Path) -> None:
        """Move aside what could be resumed in place of this run, once for each run. Every rank must call it."""

        def move_earlier_run() -> None:
            checkpoints = self._cp_earlier_checkpoints(folder)
            self._cp_check_base_model_stays(checkpoints)
            model = self._cp_earlier_model_files(folder) if self._cp_outdates_final_model(folder) else []
            self._cp_move_aside(folder, checkpoints + model)

        if folder.resolve() not in self._cp_run_folders:
            self._cp_on_each_disk(move_earlier_run)
            self._cp_run_folders.add(folder.resolve())

    def _cp_claim_model_folder(self, folder: Path) -> None:
        """Move aside the model in a folder, unless this trainer has saved it. This does not communicate.

        Otherwise `from_pretrained` could load the earlier weights, or an earlier adapter or chat template with ours.
        """
        if folder.resolve() in self._cp_model_folders or not self.args.should_save:
            return
        self._cp_model_folders.add(folder.resolve())
        if not self._cp_was_loaded_from(folder):
            self._cp_move_aside(folder, self._cp_earlier_model_files(folder))
        elif self._cp_adapter_bases():  # the folder's full model is our adapter's base
            self._cp_move_aside(folder, adapter_files(folder) + existing_files(folder, [TRAINER_STATE]))
        else:
            self._cp_move_source_model_aside(folder)

    def _cp_move_source_model_aside(self, folder: Path) -> None:
        """Move aside the model that this run started from. Both models need its processor, so that is copied."""
        processor_files = existing_files(folder, PROCESSOR_FILES)
        moved = [path for path in self._cp_earlier_model_files(folder) if path not in processor_files]
        destination = self._cp_move_aside(folder, moved)
        if destination is None:
            return
        for path in processor_files:
            copy = shutil.copytree if path.is_dir() else shutil.copy
            copy(path, destination / path.name)

    def _cp_move_aside(self, folder: Path, paths: list[Path]) -> Path | None:
        """Move these paths out of their folder, say so, and return where they are now."""
        if not paths:
            return None
        destination = move_aside(folder, paths)
        self._cp_report_move(f"The files of an earlier run in {folder} are now in {destination}.")
        return destination

    def _cp_report_move(self, message: str) -> None:
        announce(message)

    def _cp_on_each_disk(self, action: Callable[[], None]) -> None:
        """Run an action on each rank that saves. The first goes before the others, since nodes may share a disk."""
        world = self.accelerator.mesh.world
        for has_turn in (world.rank == 0, world.rank > 0):
            with together(world):
                if has_turn and self.args.should_save:
                    action()

    # What belongs to an earlier run

    def _cp_resumed_step_in(self, folder: Path) -> int | None:
        """Return the step that this run was resumed at, if it was resumed from this folder or a checkpoint in it."""
        resumed = self._cp_resumed_folder
        if resumed is None or folder.resolve() not in (resumed, resumed.parent):
            return None
        return step_of(resumed)

    def _cp_earlier_checkpoints(self, folder: Path) -> list[Path]:
        """Return the checkpoints in a folder that do not lead up to this run: all, or those after the resumed one."""
        resumed_step = self._cp_resumed_step_in(folder)
        checkpoints = [
            path for path, step in checkpoints_in(folder).items() if resumed_step is None or step > resumed_step
        ]
        if best := self.state.best_model_checkpoint:
            return [path for path in checkpoints if path.resolve() != Path(best).resolve()]
        return checkpoints

    def _cp_outdates_final_model(self, folder: Path) -> bool:
        """Whether the model in the run's folder moves as the run begins, and not only when another is saved."""
        is_in_use = folder.resolve() in (self._cp_resumed_folder, *self._cp_model_folders)
        is_finished = self._cp_resumed_step_in(folder) == self.state.max_steps
        if is_in_use or is_finished or self._cp_was_loaded_from(folder):
            return False
        return self._cp_saves_final_model or is_complete(folder)

    def _cp_earlier_model_files(self, folder: Path) -> list[Path]:
        """Return the files of the model in a folder, without those that the script has just saved for its own model.

        Scripts often save their processor themselves, before `save_model()`. Such a file is newer than this process,
        and than the earlier model's `training_args.bin`, which `Trainer` writes last.
        """
        earlier_saves = existing_files(folder, [TRAINING_ARGS])
        cutoff = max([self._cp_started_at, *(path.stat().st_mtime for path in earlier_saves)])
        always_earlier = {*full_weight_files(folder), *adapter_files(folder), folder / TRAINER_STATE}
        return [path for path in saved_model_files(folder) if path in always_earlier or path.stat().st_mtime <= cutoff]

    def _cp_adapter_bases(self) -> list[Path]:
        """Return the base models that this model's adapters name, as paths."""
        names = [config.base_model_name_or_path for config in getattr(self.model, "peft_config", {}).values()]
        return [Path(name).resolve() for name in names if name]

    def _cp_was_loaded_from(self, folder: Path) -> bool:
        """Whether the model, or the base of its adapter, was loaded from this folder."""
        name = getattr(self.model, "name_or_path", None)
        return bool(name) and Path(str(name)).resolve() == folder.resolve()

    def _cp_check_base_model_stays(self, moved: list[Path]) -> None:
        """Refuse to move the checkpoint that an adapter names as its base. This run's own could take its name."""
        for path in moved:
            if path.resolve() in self._cp_adapter_bases():
                raise ValueError(f"The run would replace its base model, {path}. Give another `output_dir`.")
