"""The best checkpoint of a run, for `load_best_model_at_end`, also after the run was moved or resumed."""

import math
from pathlib import Path
from typing import Any

from hf_cp_trainer.compat.trainer import last_checkpoint_kept
from hf_cp_trainer.distributed.agreement import barrier, together
from hf_cp_trainer.integrations.trainer.checkpoint_folder import checkpoints_in, is_complete, read_state, step_in_name
from hf_cp_trainer.integrations.trainer.resuming import ExactResume
from hf_cp_trainer.integrations.trainer.run_record import weights_step_of
from hf_cp_trainer.weights.checkpoint_files import load_weights


class BestCheckpoint(ExactResume):
    """Finds a resumed run's best checkpoint, loads it in any format, and keeps the last checkpoint beside it."""

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: object,
    ) -> tuple[int, int]:
        start = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        if resume_from_checkpoint:
            with together(self.accelerator.mesh.world):
                self._cp_find_best_checkpoint(Path(resume_from_checkpoint))
        return start

    def _cp_find_best_checkpoint(self, resumed: Path) -> None:
        """Point the state at the run's own best checkpoint. The stored path may now be gone, or another run's."""
        stored = read_state(resumed).get("best_model_checkpoint")
        if stored is None:
            if self.args.load_best_model_at_end:
                self._cp_choose_best_from_logs(resumed)
            return
        best_step = step_in_name(Path(stored)) or self.state.best_global_step
        best = _find_weights(resumed, best_step, Path(stored))
        if best is None and self.args.load_best_model_at_end:
            raise ValueError(
                f"The best checkpoint of the run, {Path(stored).name}, is missing. Put it beside {resumed}, or resume "
                "without `load_best_model_at_end`."
            )
        self.state.best_model_checkpoint = None if best is None else str(best)

    def _cp_choose_best_from_logs(self, resumed: Path) -> None:
        """Choose among the checkpoints so far, for a run that tracked no best one before it was resumed."""
        metric = "eval_" + self.args.metric_for_best_model.removeprefix("eval_")
        values = {
            log["step"]: log[metric] for log in self.state.log_history if math.isfinite(log.get(metric, math.nan))
        }
        for step in sorted(values, key=values.__getitem__, reverse=self.args.greater_is_better):
            if best := _find_weights(resumed, step):
                self.state.best_metric = values[step]
                self.state.best_global_step = step
                self.state.best_model_checkpoint = str(best)
                return

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        self._cp_best_weights_step = weights_step_of(best)
        load_weights(best, self.model)
        barrier(self.accelerator.mesh.world)  # no rank may move or delete the files while another reads them

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with last_checkpoint_kept():
            return super()._finalize_training(*args, **kwargs)


def _find_weights(resumed: Path, step: int, *other_places: Path) -> Path | None:
    """Return a folder that holds the resumed run's weights of an earlier step, if there is one.

    Args:
        resumed: The checkpoint that the run is resumed from, or the folder of its final model.
        step: The step of the weights.
        other_places: Where to look if they are neither beside `resumed` nor in it.
    """
    nearby = checkpoints_in(resumed.parent) | checkpoints_in(resumed)
    candidates = [path for path, its_step in nearby.items() if its_step == step]
    history = read_state(resumed)["log_history"]
    for candidate in filter(is_complete, [*candidates, *other_places, resumed]):
        its_history = read_state(candidate)["log_history"]
        is_same_run = bool(its_history) and its_history == history[: len(its_history)]
        if is_same_run and weights_step_of(candidate) == step:
            return candidate
    return None
