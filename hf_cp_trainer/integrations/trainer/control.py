"""Callbacks on several ranks: all ranks log, evaluate, save and stop together, whichever of them asks."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from transformers import TrainerControl

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.integrations.trainer.sigterm import SaveOnSigterm
from hf_cp_trainer.weights.mixing import MixingShardedAndFull

CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class AgreedControl(SaveOnSigterm):
    """Sets a flag of `TrainerControl` on all ranks if it is set on any, before `Trainer` next acts on it."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        call_event = self.callback_handler.call_event
        world = self.accelerator.mesh.world

        def call_callbacks(event: str, *args: Any, **kwargs: Any) -> TrainerControl:
            with MixingShardedAndFull(world) if world.size > 1 else nullcontext():
                self.control = call_event(event, *args, **kwargs)
            if event == "on_substep_end":
                self._cp_synchronize_control()
            return self.control

        with patched(self.callback_handler, "call_event", call_callbacks):
            return super().train(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._cp_synchronize_control()
        control = self.control
        runs_callbacks = control.should_log or control.should_evaluate or control.should_save
        with ExitStack() as log_patch:
            if control.should_log and self.state.global_step > self._globalstep_last_logged:
                log_patch.enter_context(patched(self, "log", partial(self._cp_log_and_synchronize, log_patch)))
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if runs_callbacks:
            self._cp_synchronize_control()

    def _cp_log_and_synchronize(self, log_patch: ExitStack, *args: Any, **kwargs: Any) -> None:
        """Stand in for the step's first call of `log`. A script may make the later calls on one rank only."""
        log_patch.close()
        self.log(*args, **kwargs)
        self._cp_synchronize_control()

    def _determine_best_metric(self, metrics: dict[str, float], trial: object) -> bool:
        """Judge an evaluation by the first rank's metrics. `Trainer` calls this after each one."""
        self._cp_synchronize_control()
        return super()._determine_best_metric(self.accelerator.mesh.world.broadcast_object(metrics), trial)

    def _cp_synchronize_control(self) -> None:
        """All-reduce the control's flags with OR."""
        unset_here = [not getattr(self.control, flag) for flag in CONTROL_FLAGS]
        unset_everywhere = self.accelerator.mesh.world.all_reduce_min(unset_here)
        for flag, is_unset in zip(CONTROL_FLAGS, unset_everywhere, strict=True):
            setattr(self.control, flag, not is_unset)
