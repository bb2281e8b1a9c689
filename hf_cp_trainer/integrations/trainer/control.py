"""Callbacks on several ranks: all log, evaluate, save and stop together, whichever of them asks."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.weights.mixing import MixingShardedAndWhole

FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class AgreedControl(Trainer):
    """A flag of `TrainerControl` that is set on any rank is set on all, before `Trainer` next acts on it."""

    accelerator: ReplicaAccelerator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if stock := self.pop_callback(JITCheckpointCallback):
            self.add_callback(_SaveAndStopOnSigterm(stock.jit_manager))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        call_event, world = self.callback_handler.call_event, self.accelerator.mesh.world

        def call_callbacks(event: str, *args: Any, **kwargs: Any) -> Any:
            with MixingShardedAndWhole(world) if world.size > 1 else nullcontext():
                self.control = call_event(event, *args, **kwargs)
            return self._cp_agree() if event == "on_substep_end" else self.control

        with patched(self.callback_handler, "call_event", call_callbacks):
            return super().train(*args, **kwargs)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        if self.args.enable_jit_checkpoint and hasattr(signal, "sigwaitinfo"):
            plain = loader.base_dataloader
            plain.worker_init_fn = partial(_outlast_sigterm, plain.worker_init_fn)
        return loader

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self._cp_agree()
        is_busy = control.should_log or control.should_evaluate or control.should_save
        with ExitStack() as first_log:
            if control.should_log and self.state.global_step > self._globalstep_last_logged:
                first_log.enter_context(patched(self, "log", partial(self._cp_log_and_agree, first_log)))
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if is_busy:
            self._cp_agree()

    def _cp_log_and_agree(self, first_log: ExitStack, *args: Any, **kwargs: Any) -> None:
        first_log.close()  # a script may make the later calls of `log` on one rank only
        self.log(*args, **kwargs)
        self._cp_agree()

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        """`Trainer` calls this after each evaluation. The first rank's metrics decide."""
        self._cp_agree()
        return super()._determine_best_metric(self.accelerator.mesh.world.broadcast_object(metrics), trial)

    def _cp_agree(self) -> Any:
        unset = self.accelerator.mesh.world.all_reduce_min([not getattr(self.control, flag) for flag in FLAGS])
        for flag, is_unset in zip(FLAGS, unset, strict=True):
            setattr(self.control, flag, not is_unset)
        return self.control


class _SaveAndStopOnSigterm(JITCheckpointCallback):
    """Saves at the end of the optimizer step.

    `Trainer`'s own saves at once: in the middle of a step, and on the rank that has the signal alone.
    """

    on_step_begin = TrainerCallback.on_step_begin
    on_pre_optimizer_step = TrainerCallback.on_pre_optimizer_step
    on_epoch_end = TrainerCallback.on_epoch_end

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self.jit_manager = manager

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.jit_manager.is_checkpoint_requested:
            control.should_save = control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.jit_manager.is_checkpoint_requested = False
        super().on_train_end(args, state, control, **kwargs)


def _outlast_sigterm(initialize: Callable[[int], None] | None, worker: int) -> None:
    """Start a loader's worker. A scheduler signals every process of a job, and the rank still needs its batches."""

    def end_when_the_rank_asks() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=end_when_the_rank_asks, daemon=True).start()
    if initialize is not None:
        initialize(worker)
