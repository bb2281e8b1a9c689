"""Saving a checkpoint and stopping on SIGTERM, for `enable_jit_checkpoint`."""

import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_jit_checkpoint import CheckpointManager, JITCheckpointCallback

from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator


class SaveOnSigterm(Trainer):
    """Finishes the optimizer step after a SIGTERM, and then saves and stops."""

    accelerator: ReplicaAccelerator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cp_sigterm_callback: _SaveAndStopOnSigterm | None = None
        if stock_callback := self.pop_callback(JITCheckpointCallback):
            self._cp_sigterm_callback = _SaveAndStopOnSigterm(stock_callback.jit_manager)
            self.add_callback(self._cp_sigterm_callback)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader:
        loader = super()._get_dataloader(*args, **kwargs)
        if self.args.enable_jit_checkpoint and hasattr(signal, "sigwaitinfo"):
            base_loader = loader.base_dataloader
            base_loader.worker_init_fn = partial(_start_worker, base_loader.worker_init_fn)
        return loader

    def _cp_was_stopped_by_sigterm(self) -> bool:
        """Whether a SIGTERM on any rank ended the last `train()` before its last step. Every rank must call it."""
        has_stopped = self._cp_sigterm_callback is not None and self._cp_sigterm_callback.has_stopped_run
        return not self.accelerator.mesh.world.all_true(not has_stopped)


class _SaveAndStopOnSigterm(JITCheckpointCallback):
    """Asks for a checkpoint and a stop at the end of the optimizer step.

    `Trainer`'s own callback saves at once: in the middle of a step, and only on the rank that got the signal.
    """

    on_step_begin = TrainerCallback.on_step_begin
    on_pre_optimizer_step = TrainerCallback.on_pre_optimizer_step
    on_epoch_end = TrainerCallback.on_epoch_end

    def __init__(self, manager: CheckpointManager) -> None:
        super().__init__()
        self.jit_manager = manager
        self.has_stopped_run = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        is_requested = self.jit_manager.is_checkpoint_requested
        self.has_stopped_run = is_requested and state.global_step < state.max_steps
        if is_requested:
            control.should_save = True
            control.should_training_stop = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.jit_manager.is_checkpoint_requested = False
        super().on_train_end(*args, **kwargs)


def _start_worker(initialize: Callable[[int], None] | None, worker_id: int) -> None:
    """Start a loader's worker so that it ignores SIGTERM from any process but its parent.

    A scheduler signals every process of a job, and the rank still needs the batches of its step.
    """

    def exit_on_parents_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_on_parents_signal, daemon=True).start()
    if initialize is not None:
        initialize(worker_id)
